"""Writes .mp4 files, and draws labels and a moving timeline under a video."""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from dass.data.annotations import on_frames
from dass.data.options import ReadOptions
from dass.data.readers.lines import loosen
from dass.data.spans import JOINT, UNSURE
from dass.errors import DassError
from dass.files import refuse_existing, replacing
from dass.progress import Monitor
from dass.report.colours import class_levels
from dass.report.fonts import in_fonts
from dass.report.label_files import LabelFiles, Labels, first_success, spellings
from dass.runs.record import SegmentationFolder
from dass.video.clock import Timed
from dass.video.colours import Picture
from dass.video.decoding import VideoSource, open_video
from dass.video.pipeline import prefetch, resized
from dass.video.predicting import VideoPredictor

# A narrower video is enlarged, to leave room for text.
_MIN_WIDTH = 480
_PAPER, _INK = (24, 24, 24), (255, 255, 255)
_TICK = Fraction(1, 90_000)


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
    """Writes a copy of a video, without sound, with its labels and a timeline under it.

    Args:
        labels: A `VideoPredictor`, a label file, a folder of them, or a class name for each frame.
        video: A video file, or a folder of numbered images.
        out: The .mp4 file to write.
        truth: A file, folder or data set with true labels, drawn as a second timeline.
        overwrite: Replace `out` if it exists.
        monitor: Receives progress.
        **options: Fields of `ReadOptions`, such as `fps` and `units`.
    """
    video, out, monitor = Path(video), Path(out), monitor or Monitor()
    given = ReadOptions(**options)
    check_target(out, video, overwrite)
    source = open_video(video, given.fps)
    true = [] if truth is None else _readings(Path(truth), video, given, [])
    # Only decoding shows exactly which frames there are. A run's extraction does that anyway.
    features = labels.features(video, fps=given.fps) if isinstance(labels, VideoPredictor) else None
    times = features.origin.times if features and features.origin else _frame_times(source)
    place = functools.partial(_on_video, video, times)
    true_row = {"truth: ": first_success(place, true)} if true else {}
    classes = _classes(labels, truth, _name(video), given)
    if isinstance(labels, VideoPredictor):
        assert features is not None
        found = labels.predictor.labels(features).names()
        none = labels.predictor.background
        labels = [" + ".join(own) or none if isinstance(own, tuple) else str(own) for own in found]
    elif isinstance(labels, Path | str):
        labels = first_success(place, _readings(Path(labels), video, given, true))
    elif len(labels) != len(times) - 1:
        raise DassError(f"{video}: has {len(times) - 1} frames, but there are {len(labels)} labels")

    def frames(rows: Mapping[str, Sequence[str]]) -> Iterator[Timed[Picture]]:
        panel = None
        for index, (read, start, end) in enumerate(source.frames()):
            picture = fit_for_drawing(read())
            panel = panel or _Panel(rows, times, picture.shape[1], classes)
            yield Timed(np.concatenate([picture, panel.at(index)]), start, end)

    monitor.started(out.name, len(times) - 1)
    write_video(out, frames({"": labels} | true_row), source.extent.fps, monitor)


def _frame_times(source: VideoSource) -> NDArray[np.float64]:
    spans = np.array([frame[1:] for frame in source.frames()])
    return np.append(spans[:, 0], spans[-1, 1])


def _name(video: Path) -> str:
    return video.resolve().name if video.is_dir() else video.stem


def _classes(
    labels: object, truth: Path | str | None, name: str, options: ReadOptions
) -> list[str]:
    """Returns the classes of the labels' run or else their data set, which decide the colours."""
    if isinstance(labels, VideoPredictor):
        return labels.predictor.classes
    if isinstance(labels, Path | str):
        # A run keeps its predictions in a folder of its own.
        for folder in map(SegmentationFolder, Path(labels).resolve().parents[:2]):
            if Path(labels).resolve().is_relative_to(folder.predictions) and folder.record.exists():
                return folder.read_record().classes
        truth = truth or labels
    return [] if truth is None else LabelFiles(Path(truth), options, [name]).classes()


def _readings(path: Path, video: Path, options: ReadOptions, truth: list[Labels]) -> list[Labels]:
    """Returns the ways to read the video's labels. Beside a truth, they are a prediction."""
    name = _name(video)
    files = LabelFiles(path, options, [name], predicted=bool(truth))
    if (entry := files.entries[0] if files.is_one_video else files.find(spellings(name))) is None:
        raise DassError(f"{path}: has labels for no video called {name}{files.doubt()}")
    true = truth[0].annotation if truth else None
    return files.readings(entry, true, {span.label for span in true.spans} if true else ())


def _on_video(video: Path, times: NDArray[np.float64], labels: Labels) -> list[str]:
    (annotation, options), frames = labels, len(times) - 1
    spans, notes = on_frames(annotation, frames, options, f"{video} has {frames} frames", times)
    for note in (*annotation.notes, *notes):
        warnings.warn(note, stacklevel=1)
    spans = [span._replace(label=_caption(span.label)) for span in spans]
    spelling = {loosen(span.label): span.label for span in reversed(spans)}
    names = [spelling[loosen(s.label)] for s in spans for _ in range(int(s.end - s.start))]
    # The labels may stop a frame or two early.
    return names + names[-1:] * (frames - len(names))


def _caption(label: str) -> str:
    return " + ".join(own for own in label.split(JOINT) if UNSURE not in own) or "unknown"


@functools.lru_cache(256)
def lettering(text: str, size: float) -> Image.Image:
    """Draws a line of text as a mask, each part in a font that has its characters."""
    parts = [(part, _font(font.path, size)) for part, font in in_fonts(" ".join(text.split()))]
    edges = np.cumsum([0, *(font.getlength(part) for part, font in parts)])
    mask = Image.new("L", (int(edges[-1]) + 1, round(1.25 * size)))
    for (part, font), left in zip(parts, edges, strict=False):
        ImageDraw.Draw(mask).text((left, size), part, 255, font, "ls")
    return mask


_font = functools.lru_cache(16)(ImageFont.truetype)


def fit_for_drawing(picture: Picture) -> Picture:
    """Enlarges a picture until text fits, and makes its sides even, as H.264 requires."""
    scale = max(1, _MIN_WIDTH / picture.shape[1])
    height, width = (2 * max(1, round(scale * side / 2)) for side in picture.shape[:2])
    return picture if picture.shape[:2] == (height, width) else resized(picture, height, width)


class _Panel:
    """Draws, for each row of labels, a caption with the current label and a timeline bar."""

    def __init__(
        self,
        rows: Mapping[str, Sequence[str]],
        times: NDArray[np.float64],
        width: int,
        classes: Sequence[str],
    ) -> None:
        self.rows, self.times, self.width, self.line = rows, times, width, 2 * round(width / 40)
        self.colours = class_levels(classes, {name for row in rows.values() for name in row})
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
        text = lettering(f"{title}{name[:200]}", 0.7 * self.line)
        image.paste(_INK, (self.line + edge, (self.line - text.height) // 2), text)
        return np.asarray(image)


def check_target(out: Path, source: Path, overwrite: bool) -> None:
    if out.suffix.lower() != ".mp4":
        raise DassError(f"{out}: the name must end in .mp4")
    refuse_existing(out, overwrite, source)


def write_video(path: Path, frames: Iterator[Timed[Picture]], fps: float, monitor: Monitor) -> None:
    """Encodes frames with even sides as H.264. They keep their times; `fps` fills the header."""
    with (
        replacing(path) as file,
        av.open(file, "w", format="mp4") as container,
        closing(prefetch(frames)) as drawn,
    ):
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, {"crf": "20", "preset": "veryfast"})
        stream.time_base = stream.codec_context.time_base = _TICK
        stream.codec_context.colorspace = 1  # BT.709
        latest = -1
        for picture, start, end in drawn:
            if latest < 0:
                stream.codec_context.height, stream.codec_context.width = picture.shape[:2]
            frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            latest = max(latest + 1, round(start / _TICK))
            frame.pts, frame.time_base = latest, _TICK
            frame.duration = max(1, round((end - start) / _TICK))
            container.mux(stream.encode(frame))
            monitor.advanced(1)
        container.mux(stream.encode(None))
