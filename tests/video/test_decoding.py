import io
import socket
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dass import DassError
from dass.data.video_files import find_videos
from dass.video import colours, decoding
from dass.video.clock import timed
from dass.video.decoding import open_video
from testing.films import HEIGHT, WIDTH, bare_h264, numbered, numbers, sliding, write_film
from testing.shared import shared


def pictures(path, fps=None):
    return [frame.item() for frame in open_video(path, fps).frames()]


def starts(path):
    return [frame.start for frame in open_video(path).frames()]


def test_a_tag_that_is_not_utf8_does_no_harm(tmp_path):
    path = write_film(
        tmp_path / "a.mkv",
        numbered(5),
        prepare=lambda stream: stream.metadata.update(title="Mous?"),
    )
    assert b"Mous?" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Mous?", b"Mous\xe9"))
    assert numbers(pictures(path)) == list(range(5))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ending", ["mp4", "MOV", "mkv", "avi", "ts", "h264", "flv"])
def test_every_frame_comes_once_and_in_order_though_the_decoder_holds_some_back(tmp_path, ending):
    path = write_film(tmp_path / f"a.{ending}", numbered(50), bf="3", g="12", b_strategy="0")
    assert numbers(pictures(path)) == list(range(50))
    np.testing.assert_allclose(starts(path), np.arange(50) / 25, atol=1e-6)
    assert open_video(path).extent == (50, pytest.approx(2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "frames", "fps"),
    [
        ("kth_person15_handwaving.avi", 581, 25),
        ("eye_makeup.avi", 164, 25),
        ("weightlifting.mp4", 355, 19.62),
    ],
)
def test_real_clips(name, frames, fps):
    times = starts(shared(f"data/clips/{name}"))
    np.testing.assert_allclose(times, np.arange(frames) / fps, atol=5e-3)


def test_stamps_out_of_order_leave_the_frames_in_the_decoders_order():
    stamped = zip("abcdefg", [1, 2, 4, 3, 7, 5, 6], strict=True)
    assert list(timed(stamped, 1)) == [(name, n, n + 1) for n, name in enumerate("abcdefg")]


@given(st.lists(st.none() | st.integers(-100, 100), min_size=1, max_size=60))
def test_any_stamps_give_times_that_start_at_zero_and_never_fall(stamps):
    items, first, last = zip(*timed(enumerate(stamps), 1), strict=True)
    assert items == tuple(range(len(stamps)))
    assert first[0] == 0 and first[1:] == last[:-1] and list(first) == sorted(first)


@pytest.mark.parametrize("ending", ["mp4", "mkv"])
def test_a_variable_rate_and_a_late_first_stamp(tmp_path, ending):
    times = [0, 40, 80, 500, 510, 520, 1500, 1540]
    path = write_film(tmp_path / f"a.{ending}", numbered(8), times=[5000 + t for t in times])
    assert numbers(pictures(path)) == list(range(8))
    np.testing.assert_allclose(starts(path), np.array(times) / 1000)


def test_ntsc_rate_is_not_rounded(tmp_path):
    path = write_film(tmp_path / "a.mp4", numbered(50) * 20, fps=Fraction(30000, 1001))
    assert starts(path)[-1] == pytest.approx(999 * 1001 / 30000, abs=1e-6)


def without_rate(path, count=10):
    """Writes a video of the kind that its ending names, which states no frame rate."""
    if path.suffix == ".gif":
        first, *others = map(Image.fromarray, numbered(count))
        first.save(path, save_all=True, append_images=others)
    elif path.suffix == ".y4m":
        planes = (bytes([20 + 4 * n]) * HEIGHT * WIDTH for n in range(count))
        header = f"YUV4MPEG2 W{WIDTH} H{HEIGHT} F0:0 Cmono XCOLORRANGE=FULL\n".encode()
        path.write_bytes(b"FRAME\n".join([header, *planes]))
    elif path.suffix == ".avi":
        content = bytearray(write_film(path, numbered(count), codec="ffv1").read_bytes())
        for chunk, offset in ((b"avih", 8), (b"strh", 32)):
            struct.pack_into("<I", content, content.index(chunk) + offset, 0)
        path.write_bytes(content)
    elif path.suffix == ".h265":
        options = {"x265-params": "vui-timing-info=0:log-level=none"}
        write_film(path, numbered(count), codec="libx265", **options)
    else:
        path.write_bytes(bare_h264(numbered(count)))
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ending", ["h264", "h265", "y4m", "avi", "gif"])
def test_a_rate_that_ffmpeg_would_guess_must_be_given(tmp_path, ending):
    path = without_rate(tmp_path / f"a.{ending}")
    with pytest.raises(DassError, match=r"has no timestamps and no frame rate; pass --fps"):
        open_video(path)
    video = open_video(path, 40)
    np.testing.assert_allclose([frame.start for frame in video.frames()], np.arange(10) / 40)
    assert video.extent == (10, pytest.approx(0.25))
    assert numbers(decoding.read_pictures(path)) == list(range(10))


@pytest.mark.parametrize("fps", [10, 25, Fraction(30000, 1001), 90])
@pytest.mark.parametrize("ending", ["h264", "h265", "avi", "y4m"])
def test_a_stream_that_states_its_rate_keeps_it(tmp_path, ending, fps):
    codec = {"h265": "libx265", "y4m": "rawvideo"}.get(ending, "libx264")
    path = write_film(tmp_path / f"a.{ending}", numbered(10), fps, codec=codec)
    for asked in (None, 7):
        times = [frame.start for frame in open_video(path, asked).frames()]
        np.testing.assert_allclose(times, np.arange(10) / float(fps), atol=1e-6)


def test_joined_recordings_whose_stamps_start_over(tmp_path):
    parts = [write_film(tmp_path / f"{n}.ts", numbered(50)[n : n + 25]) for n in (0, 25)]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert numbers(pictures(path)) == list(range(50))
    np.testing.assert_allclose(starts(path), np.arange(50) / 25, atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_times_count_from_the_sound_where_it_starts_first(tmp_path):
    def add_sound(video):
        sound = video.container.add_stream("pcm_s16le", 8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 32000), np.int16), "s16", "mono")
        samples.sample_rate, samples.pts = 8000, 0
        video.container.mux(sound.encode(samples))

    path = write_film(tmp_path / "a.mkv", numbered(3), times=[1000, 1040, 1080], prepare=add_sound)
    assert starts(path) == pytest.approx([1, 1.04, 1.08])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", [0, 1, 2, 3])
def test_rotation_is_applied_once(tmp_path, turns, mirrored):
    def turn(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)

    (stored,) = sliding(1)
    (shown,) = pictures(write_film(tmp_path / "a.mp4", [stored], prepare=turn))
    expected = np.rot90(stored, turns)
    np.testing.assert_allclose(shown, expected[:, ::-1] if mirrored else expected, atol=8)


def test_pixels_become_square_before_the_turn(tmp_path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(90)

    (shown,) = pictures(write_film(tmp_path / "a.mp4", sliding(1), prepare=prepare))
    assert shown.shape == (96, HEIGHT, 3)


def test_frames_keep_the_first_size_when_the_stream_changes_its_own(tmp_path):
    larger = [np.kron(p, np.ones((2, 2, 1), np.uint8)) for p in numbered(6)[3:]]
    parts = write_film(tmp_path / "1.h264", numbered(3)), write_film(tmp_path / "2.h264", larger)
    (path := tmp_path / "a.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    shown = pictures(path)
    assert numbers(shown) == list(range(6)) and {p.shape for p in shown} == {(HEIGHT, WIDTH, 3)}


def flat_yuv(rgb, red, blue, full_range, bits=8, size=(WIDTH, HEIGHT)):
    """By the standards' formulas, from values in 0 to 1."""
    luma = red * rgb[0] + (1 - red - blue) * rgb[1] + blue * rgb[2]
    chroma = (rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)
    levels = [255 * luma, *(128 + 255 * c for c in chroma)]
    if not full_range:
        levels = [16 + 219 * luma, *(128 + 224 * c for c in chroma)]
    frame = av.VideoFrame(*size, "yuv444p" if bits == 8 else "yuv444p10le")
    for plane, level in zip(frame.planes, levels, strict=True):
        values = np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)
        values[:] = round(level * 2 ** (bits - 8))
    return frame


def tagged(path, frame, **tags):
    def prepare(stream):
        stream.codec_context.pix_fmt = frame.format.name
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)

    return write_film(path, [frame], prepare=prepare)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("space", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)])
def test_colours_are_rgb_whatever_the_range_and_matrix(tmp_path, space, red, blue, full_range):
    frame = flat_yuv(np.array([230, 40, 90]) / 255, red, blue, full_range)
    (shown,) = pictures(
        tagged(tmp_path / "a.mp4", frame, colorspace=space, color_range=1 + full_range)
    )
    np.testing.assert_allclose(shown[10, 10], [230, 40, 90], atol=3)


@pytest.mark.parametrize(("curve", "white"), [(16, 0.58), (18, 0.75)], ids=["pq", "hlg"])
def test_hdr_is_mapped_to_the_usual_range(tmp_path, curve, white):
    """ITU-R BT.2408 puts a white sheet at these levels. Read as they are, they are grey."""
    frame = flat_yuv(np.full(3, white), 0.2627, 0.0593, full_range=False, bits=10)
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": curve, "color_range": 1}
    (shown,) = pictures(tagged(tmp_path / "a.mp4", frame, **tags))
    assert shown.min() > 210 and np.ptp(shown) <= 3


def hdr(path, signal, curve, primaries=9):
    frame = flat_yuv(np.broadcast_to(signal, 3), 0.2627, 0.0593, full_range=False, bits=10)
    tags = {"colorspace": 9, "color_primaries": primaries, "color_trc": curve, "color_range": 1}
    return pictures(tagged(path, frame, **tags))[0][10, 10]


@pytest.mark.parametrize(
    ("curve", "signals"), [(16, [0.58, 0.65, 0.75, 0.9]), (18, [0.75, 0.83, 0.92, 1])]
)
def test_hdr_keeps_highlights_apart(tmp_path, curve, signals):
    assert (np.diff([int(hdr(tmp_path / "a.mp4", s, curve)[1]) for s in signals]) >= 3).all()


@pytest.mark.parametrize("curve", [16, 18], ids=["pq", "hlg"])
def test_hdr_gives_back_the_sdr_colour_that_it_holds(tmp_path, curve):
    """The colour is put into HDR by the formulas of BT.2087 and BT.2100."""
    colour = np.array([180, 70, 110])
    to_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * (to_2020 @ (colour / 255) ** 2.4)
    power = (nits / 10_000) ** 0.1593017578125
    signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if curve == 18:
        scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000) ** (-0.2 / 1.2)
        upper = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    np.testing.assert_allclose(hdr(tmp_path / "a.mp4", signal, curve), colour, atol=3)


@pytest.mark.parametrize(
    ("size", "tags", "matrix"),
    [
        ((1280, 16), {}, (0.2126, 0.0722)),
        ((16, 720), {"color_range": 2}, (0.2126, 0.0722)),
        ((720, 576), {}, (0.299, 0.114)),
        ((1280, 16), {"colorspace": 6}, (0.299, 0.114)),
    ],
)
def test_without_a_tag_the_size_decides_the_matrix(tmp_path, size, tags, matrix):
    frame = flat_yuv(np.array([230, 40, 90]) / 255, *matrix, "color_range" in tags, size=size)
    (shown,) = pictures(tagged(tmp_path / "a.mp4", frame, **tags))
    np.testing.assert_allclose(shown[10, 10], [230, 40, 90], atol=3)


def test_a_wrong_count_in_the_header_is_not_believed(tmp_path):
    path = write_film(tmp_path / "a.avi", numbered(30), codec="ffv1")
    content = bytearray(path.read_bytes())
    for chunk, offset in ((b"avih", 24), (b"strh", 40)):
        struct.pack_into("<I", content, content.index(chunk) + offset, 7)
    path.write_bytes(content)
    with av.open(path) as container:
        assert container.streams.video[0].frames == 7
    assert numbers(pictures(path)) == list(range(30))


def test_a_file_that_just_ends_early_is_read_with_a_warning(tmp_path):
    path = write_film(tmp_path / "a.mkv", sliding(100, 1), g="1")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(UserWarning, match=r"a\.mkv: ends after .* of the 4\.0 s .* cut short"):
        assert 40 < len(pictures(path)) < 55


@pytest.mark.parametrize("fault", ["empty", "text", "no index", "cut", "overwritten"])
def test_a_damaged_file_is_named(tmp_path, fault):
    mux = {} if fault == "no index" else {"movflags": "frag_keyframe+empty_moov"}
    path = write_film(tmp_path / "a.mp4", sliding(60, 1), mux=mux)
    whole, half = path.read_bytes(), path.stat().st_size * 2 // 3
    contents = {"empty": b"", "text": b"hello", "no index": whole[:half], "cut": whole[:half]}
    path.write_bytes(contents.get(fault, whole[:half] + bytes(400) + whole[half + 400 :]))
    with pytest.raises(DassError, match=r"a\.mp4: (is empty|not a video|is damaged)"):
        pictures(path)


def test_sound_alone_is_refused(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        sound = container.add_stream("pcm_s16le", 8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        samples.sample_rate = 8000
        container.mux(sound.encode(samples))
    with pytest.raises(DassError, match="no video stream"):
        pictures(tmp_path / "a.mkv")


def test_frames_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(colours, "MAX_PIXELS", HEIGHT * WIDTH - 1)
    with pytest.raises(DassError, match="past the limit"):
        pictures(write_film(tmp_path / "a.mp4", numbered(2)))


def test_urls_and_playlists_are_refused_without_a_connection(tmp_path):
    write_film(tmp_path / "real.mp4", numbered(2))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        with pytest.raises(DassError, match="is a URL"):
            open_video(Path(url))
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        for name, text in (
            ("a.m3u8", playlist),
            ("a.mp4", playlist),
            ("a.avi", "ffconcat version 1.0\nfile real.mp4\n"),
        ):
            (tmp_path / name).write_text(text)
            with pytest.raises(DassError, match="playlist"):
                pictures(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_name_is_never_read_as_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("concat:a|b.mp4", "12:30 %d é.mp4"):
        write_film(tmp_path / "plain.mp4", numbered(3)).rename(name)
        assert numbers(pictures(Path(name))) == [0, 1, 2]


def test_numbered_images_come_in_numeric_order(tmp_path):
    (folder := tmp_path / "take.1").mkdir()
    for index, picture in enumerate(numbered(12), 1):
        Image.fromarray(picture).save(folder / f"{index}.{'JPG' if index % 2 else 'png'}")
    assert find_videos([tmp_path]) == find_videos([folder]) == {"take.1": folder}
    assert numbers(pictures(folder, 10)) == list(range(12))
    with pytest.raises(DassError, match="pass --fps"):
        pictures(folder)
    content = io.BytesIO()
    Image.fromarray(numbered(1)[0][:8]).save(content, "png")
    for bad, cause in ((content.getvalue(), "not the same size"), (b"", "not an image")):
        (folder / "13.png").write_bytes(bad)
        with pytest.raises(DassError, match=rf"13\.png: .*{cause}"):
            pictures(folder, 10)


def test_two_videos_of_one_name_are_refused(tmp_path):
    for name in ("a.mp4", "A.avi"):
        (tmp_path / name).touch()
    with pytest.raises(DassError, match="same name"):
        find_videos([tmp_path])
