"""Pictures and their times to an .mp4 file."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
from av.video.reformatter import ColorRange, Colorspace

from dass.errors import DassError
from dass.files import refuse_existing, replacing
from dass.video.clock import Timed
from dass.video.decoding import Picture

_TICK = Fraction(1, 90_000)


def check_target(out: Path, source: Path, overwrite: bool) -> None:
    if out.suffix.lower() != ".mp4":
        raise DassError(f"{out}: the name must end in .mp4")
    refuse_existing(out, overwrite, source)


def write_video(path: Path, frames: Iterable[Timed[Picture]], fps: float) -> None:
    """H.264, for which both sides must be even. `fps` is only the header's."""
    with replacing(path) as file, av.open(file, "w", format="mp4") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, {"crf": "20", "preset": "veryfast"})
        stream.time_base = stream.codec_context.time_base = _TICK
        stream.codec_context.colorspace = 1  # BT.709
        latest = -1
        for picture, start, end in frames:
            if latest < 0:
                stream.height, stream.width = picture.shape[:2]
            frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            latest = max(latest + 1, round(start / _TICK))
            frame.pts, frame.time_base = latest, _TICK
            frame.duration = max(1, round((end - start) / _TICK))
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
