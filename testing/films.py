"""Small videos, written as cameras and editors write them."""

from fractions import Fraction

import av
import numpy as np

HEIGHT, WIDTH = 48, 64


def numbered(count):
    """Frame n is a grey that `numbers` reads back."""
    return [np.full((HEIGHT, WIDTH, 3), 20 + 4 * n, np.uint8) for n in range(count)]


def numbers(pictures):
    # Each way through YUV may round down.
    return [round((picture.mean() - 19) / 4) for picture in pictures]


def texture(height=HEIGHT, width=WIDTH, seed=0):
    """Smooth, and it wraps around, so that rolling it is a motion."""
    spectrum = np.fft.fft2(np.random.default_rng(seed).normal(size=(height, width)))
    rows, columns = np.meshgrid(np.fft.fftfreq(height), np.fft.fftfreq(width), indexing="ij")
    field = np.fft.ifft2(spectrum * np.exp(-150 * (rows**2 + columns**2))).real
    return np.dstack([(128 + 40 * field / field.std()).clip(0, 255).astype(np.uint8)] * 3)


def sliding(count, right=0, down=0, seed=0, size=(HEIGHT, WIDTH)):
    still = texture(*size, seed)
    return [np.roll(still, (n * down, n * right), (0, 1)) for n in range(count)]


def write_film(path, pictures, fps=25, times=None, codec="libx264", prepare=None, **options):
    """`times` are in milliseconds. `prepare` changes the stream. Frames may come encoded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    quality = {"crf": "5"} if codec.startswith("lib") else {}
    with (
        path.open("wb") as file,
        av.open(file, "w", container_options=options.pop("mux", {})) as out,
    ):
        stream = out.add_stream(codec, Fraction(fps), quality | {"threads": "1"} | options)
        frames = [
            p if isinstance(p, av.VideoFrame) else av.VideoFrame.from_ndarray(p, "rgb24")
            for p in pictures
        ]
        encoder = stream.codec_context
        encoder.width, encoder.height = frames[0].width, frames[0].height
        if times is not None:
            stream.time_base = encoder.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index, frame in enumerate(frames):
            frame.pts = index if times is None else times[index]
            frame.time_base = 1 / Fraction(fps) if times is None else Fraction(1, 1000)
            out.mux(stream.encode(frame))
        out.mux(stream.encode(None))
    return path


def write_cut(path, source, first):
    """Copies the packets from number `first` on without decoding them, as `-c copy` does."""
    with av.open(source) as whole, av.open(path, "w") as out:
        stream = out.add_stream_from_template(whole.streams.video[0])
        for packet in [p for p in whole.demux(video=0) if p.size][first:]:
            packet.stream = stream
            out.mux(packet)
    return path


def bare_h264(greys):
    """An H.264 stream with no timing, as a Raspberry Pi camera saves. x264 always writes timing."""

    def golomb(*values):
        return "".join(f"{n + 1:b}".zfill(2 * (n + 1).bit_length() - 1) for n in values)

    def whole_bytes(bits):
        bits += "0" * (-len(bits) % 8)
        return int(bits, 2).to_bytes(len(bits) // 8, "big")

    rows, columns = HEIGHT // 16, WIDTH // 16
    # A sequence parameter set of the baseline profile without its optional VUI, then a picture's.
    sequence = golomb(0, 0, 2, 1) + "0" + golomb(columns - 1, rows - 1) + "11001"
    units = [bytes([0x67, 66, 0, 30]) + whole_bytes(sequence), b"\x68\xce\x38\x80"]
    for index, grey in enumerate(greys):
        samples = bytes([round(16 + grey.mean() * 219 / 255)] * 256 + [128] * 128)
        # A key frame's slice, whose macroblocks are of type 25: uncompressed.
        first = golomb(0, 7, 0) + "0000" + golomb(index % 2) + "00" + golomb(0, 25)
        others = (whole_bytes(golomb(25)) + samples) * (rows * columns - 1)
        units.append(b"\x65" + whole_bytes(first) + samples + others + b"\x80")
    return b"".join(b"\0\0\0\1" + unit for unit in units)
