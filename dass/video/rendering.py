"""A video with its labels and a moving timeline under it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from dass.data.annotations import on_frames
from dass.data.classes import ClassNames, classes_of, resolve_labels
from dass.data.options import ReadOptions
from dass.data.readers.registry import read_annotations
from dass.data.splits import bare_name
from dass.errors import DassError
from dass.progress import Monitor
from dass.report.predictions import by_frame
from dass.report.timeline import class_levels
from dass.video.clock import Timed
from dass.video.decoding import Picture, open_video
from dass.video.encoding import check_target, write_video
from dass.video.pipeline import ahead, resized
from dass.video.predicting import VideoPredictor

# A narrower video is enlarged, to leave room for text.
_MIN_WIDTH = 480
_PAPER, _INK = (24, 24, 24), (255, 255, 255)


def render(
    labels: VideoPredictor | Path | str | Sequence[str],
    video: Path | str,
    out: Path | str,
    *,
    truth: Path | str | None = None,
    overwrite: bool = False,
    monitor: Monitor | None = None,
    **options: Any,
) -> None:
    """`labels` is a run, a file, or a name for each frame. `options` are those of `ReadOptions`."""
    video, out, monitor = Path(video), Path(out), monitor or Monitor()
    given = ReadOptions(**options)
    check_target(out, video, overwrite)
    source = open_video(video, given.fps)
    spans = np.array([frame[1:] for frame in source.frames()])
    times = np.append(spans[:, 0], spans[-1, 1])
    true = {} if truth is None else {"truth: ": _read(Path(truth), video, times, given)}
    if isinstance(labels, VideoPredictor):
        labels = by_frame(labels.segments(video, fps=given.fps))
    elif isinstance(labels, Path | str):
        labels = _read(Path(labels), video, times, given)
    elif len(labels) != len(spans):
        raise DassError(f"{video}: has {len(spans)} frames, but there are {len(labels)} labels")

    def frames(rows: Mapping[str, Sequence[str]]) -> Iterator[Timed[Picture]]:
        panel = None
        for index, (read, start, end) in enumerate(source.frames()):
            picture = fitted(read())
            panel = panel or _Panel(rows, times, picture.shape[1])
            yield Timed(np.concatenate([picture, panel.at(index)]), start, end)
            monitor.advanced(1)

    monitor.started(out.name, len(spans))
    with closing(ahead(frames({"": labels} | true))) as drawn:
        write_video(out, drawn, source.extent.fps)


def _read(path: Path, video: Path, times: NDArray[np.float64], options: ReadOptions) -> list[str]:
    found, frames = read_annotations(path, options), len(times) - 1
    if len(found) > 1:
        index = ClassNames([bare_name(name) for name in found], "").find(video.stem)
        if index is None:
            raise DassError(f"{path}: holds several videos, and none is {video.stem}")
        found = {"": list(found.values())[index]}
    (annotation,) = found.values()
    spans = on_frames(annotation, frames, options, f"{video} has {frames} frames", times)
    known = classes_of([(path, spans)], str(path))
    names = [known.names[index] for index in resolve_labels(spans, known, path).tolist()]
    # The labels may stop a frame or two early.
    return names + names[-1:] * (frames - len(names))


def font_of(size: float) -> ImageFont.FreeTypeFont:
    from matplotlib import font_manager

    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size)


def fitted(picture: Picture) -> Picture:
    """Wide enough for text, and with even sides."""
    scale = max(1, _MIN_WIDTH / picture.shape[1])
    height, width = (2 * max(1, round(scale * side / 2)) for side in picture.shape[:2])
    return picture if picture.shape[:2] == (height, width) else resized(picture, height, width)


class _Panel:
    """For each row of labels, a line with the current one and a bar with all of them."""

    def __init__(
        self, rows: Mapping[str, Sequence[str]], times: NDArray[np.float64], width: int
    ) -> None:
        self.rows, self.times, self.width, self.line = rows, times, width, 2 * round(width / 40)
        self.font = font_of(0.7 * self.line)
        self.colours = class_levels(sorted({name for row in rows.values() for name in row}))
        columns = times.searchsorted((np.arange(width) + 0.5) / width * times[-1], "right") - 1
        self.bars = [
            np.array([[self.colours[row[n]] for n in columns.clip(0)]] * self.line, np.uint8)
            for row in rows.values()
        ]
        self.caption = functools.lru_cache(16)(self._caption)

    def at(self, frame: int) -> Picture:
        parts, thickness = [], max(1, self.line // 12)
        column = int(self.times[frame] / self.times[-1] * self.width)
        for (title, row), bar in zip(self.rows.items(), self.bars, strict=True):
            parts += [self.caption(title, row[frame]), bar.copy()]
            for reach, colour in ((2 * thickness, _PAPER), (thickness, _INK)):
                parts[-1][:, max(0, column - reach) : column + reach] = colour
        return np.concatenate(parts)

    def _caption(self, title: str, name: str) -> Picture:
        image, edge = Image.new("RGB", (self.width, self.line), _PAPER), self.line // 5
        draw = ImageDraw.Draw(image)
        draw.rectangle((edge, edge, self.line - edge, self.line - edge), self.colours[name])
        text = " ".join(f"{title}{name[:200]}".split())
        draw.text((self.line + edge, self.line / 2), text, _INK, self.font, "lm")
        return np.asarray(image)
