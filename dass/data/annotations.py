"""One video's labels as spans, from a file of any format, and their placement on frames."""

import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dass.data.options import FRAMES, FROM_ONE, INCLUSIVE, SECONDS, ReadOptions
from dass.data.overlaps import LabelRules
from dass.data.spans import Span, refuse_all
from dass.errors import DassError
from dass.metrics.scores import FRAME_TOLERANCE

ASK_FOR_FPS = "pass --fps with the features' frame rate"
_ASK_FOR_UNITS = f"pass --units {FRAMES}, {INCLUSIVE}, {FROM_ONE} or {SECONDS}"
# Annotators mark the end of a recording imprecisely, and frame rates are rounded.
_SLACK_SECONDS, _SLACK_SHARE = 0.5, 0.005


class Sampling(NamedTuple):
    """Evenly spaced rows of labels, in the units of their annotation."""

    start: float
    end: float  # a step after the last row
    step: float
    # Whether rows are missing, as they may then be at the end too.
    has_gaps: bool = False


@dataclass(frozen=True)
class Annotation:
    """One video's labels as its file gives them, before they are placed on frames."""

    path: Path
    spans: list[Span]
    # FRAMES, SECONDS, or None for whole numbers that could be either.
    units: str | None
    # The number of labels, in a file that has one for each frame.
    count: int | None = None
    # The recording's frame rate and duration, if the file states them.
    fps: float | None = None
    seconds: float | None = None
    notes: list[str] = field(default_factory=list)
    # Whether ends are excluded: True if that is certain, False if nothing says so, and None if
    # a header implies it, which --units may overrule.
    exact: bool | None = None
    sampling: Sampling | None = None
    # Whether the file gives only starts, so that the last span lasts until the video ends.
    open_end: bool = False
    # The video's file, if the labels are listed under another name.
    media: str = ""
    # Shared by the parts of a recording in several files, and by the whole.
    part_of: str = ""
    # The rows as they come, if their numbers or times may not be on the features' scale.
    unplaced: "Annotation | None" = None

    @property
    def has_length(self) -> bool:
        """Whether the labels show how long the video is, and so which axis is time."""
        return self.count is not None or self.sampling is not None

    def rate(self, options: ReadOptions) -> float | None:
        """Returns the frame rate from --fps, or else from the label file."""
        # The features may have another rate than the video, so the file's rate needs a duration
        # to check it against.
        return options.fps or (self.fps if self.seconds else None)

    def per_second(self, units: str | None, options: ReadOptions) -> float | None:
        """Returns how many of the labels' units make a second, or None for the features' frames."""
        if units == SECONDS:
            return 1.0
        rate = self.fps or options.label_fps
        return None if rate == (options.fps or self.fps) else rate

    def missing_rate(self, options: ReadOptions) -> DassError:
        cause = "it has a rate of its own" if options.label_fps else "its times are in seconds"
        return DassError(f"{self.path}: {cause}; {ASK_FOR_FPS}")

    def at_own_rate(self, options: ReadOptions) -> "Annotation":
        """Returns a label for each frame as spans in seconds, if the features have another rate."""
        if not (self.count and (rate := self.per_second(FRAMES, options))):
            return self
        rows = replace(self, count=None, sampling=Sampling(0, self.count, 1))
        return replace(rows.in_seconds(1 / rate), fps=self.fps, seconds=self.seconds)

    def in_seconds(self, unit: float) -> "Annotation":
        """Returns the labels in seconds, given the length of the unit that they count."""
        spans = [span._replace(start=span.start * unit, end=span.end * unit) for span in self.spans]
        if rows := self.sampling:
            rows = Sampling(rows.start * unit, rows.end * unit, rows.step * unit, rows.has_gaps)
        return replace(self, spans=spans, units=SECONDS, sampling=rows, fps=None, seconds=None)


class Placement(NamedTuple):
    """Labels on frames: sorted spans that leave no gap, and remarks on how they were placed."""

    spans: list[Span]
    notes: list[str]


class _Scale(NamedTuple):
    """Turns an annotation's numbers into fractional frames."""

    position: Callable[[float], float]
    rate: float  # the mean number of frames in one unit
    slack: float  # how many frames past the video a span may end
    said: str = ""  # the rate, for messages


def from_frame_labels(path: Path, labels: Iterable[tuple[int, str]]) -> Annotation:
    """Builds spans from a (line number, label) for each frame. An empty label is a gap."""
    spans, start = [], 0
    for label, group in itertools.groupby(labels, key=operator.itemgetter(1)):
        lines = list(group)
        spans += [Span(label, start, start + len(lines), f"line {lines[0][0]}")] if label else []
        start += len(lines)
    if start == 0:
        raise DassError(f"{path}: has no labels")
    return Annotation(path, spans, FRAMES, start, exact=True)


def on_frames(
    annotation: Annotation,
    frames: int,
    options: ReadOptions,
    source: str,
    times: NDArray[np.float64] | None = None,
) -> Placement:
    """Returns sorted spans in whole frames, which leave no gap. `LabelRules` gives their labels.

    `source` describes the features in errors, such as "a.npy has shape (8, 100)". `times` has each
    frame's start and the last frame's end in seconds, if they are known.
    """
    annotation = annotation.at_own_rate(options)
    path, spans = annotation.path, sorted(annotation.spans, key=lambda span: span[1:3])
    rules = LabelRules(options)
    if (count := annotation.count) is not None:
        if abs(count - frames) > FRAME_TOLERANCE:
            cause = _whole_ratio(count, frames, options)
            cause = cause or f"they may differ by {FRAME_TOLERANCE} frames at most"
            raise DassError(f"{source}, but {path} has {count} labels; {cause}")
        return Placement(rules.place(path, spans, min(frames, count), 0.5, False)[0], [])

    units = _choose_units(annotation, spans, frames, options)
    scale = _choose_scale(annotation, units, frames, options, source, times)
    # A boundary moves to the nearest frame; but where labels are denser than frames, each frame
    # takes the label of its own instant.
    margin = 0.5 if units == SECONDS else min(0.5, scale.rate / 2)
    early, late, notes = float(units == FROM_ONE), float(units == INCLUSIVE), list[str]()
    if sampling := annotation.sampling:
        step = sampling.step * scale.rate
        scale, margin = scale._replace(slack=scale.slack + step), min(0.5, step / 2)
        early, frames, notes = _fit_sampling(annotation, sampling, scale, frames, options, source)
        late = -early
    exact, faults = [], []
    for span in itertools.filterfalse(rules.is_ignored, spans):
        start, end = scale.position(span.start - early), scale.position(span.end + late)
        at = f"{path}, {span.where}"
        if annotation.open_end and span is spans[-1]:
            end = max(frames, start + 1)
        if end < start or start < 0 or (end == start and units != SECONDS):
            faults.append(
                f"{at}: {span.label!r} from {span.start:g} to {span.end:g} covers no frame; if the "
                f"file counts frames differently, {_ASK_FOR_UNITS}"
            )
        elif not end <= frames + scale.slack:
            hint = "" if scale.said else "; if it counts frames at another rate, pass --label-fps"
            raise DassError(f"{at}: ends at frame {end:.0f}{scale.said}, but {source}{hint}")
        exact.append(span._replace(start=start, end=end))
    refuse_all(path, faults, "segments that cover no frame")
    placed, lost = rules.place(path, exact, frames, margin, keep_short=not sampling)
    if lost:
        notes.append(
            f"{path}: no frame is left for {len(lost)} of its segments, which are too short or "
            f"past the end. The first is {lost[0].label!r} of {lost[0].where}."
        )
    return Placement(placed, notes)


def _whole_ratio(count: float, frames: int, options: ReadOptions) -> str:
    """Returns advice if the labels and the frames are in a whole ratio, and otherwise ""."""
    few, many = sorted((max(count, 1), max(frames, 1)))
    ratio = round(many / few)
    if (
        ratio < 2
        or few < 10
        or options.label_fps
        or abs(many - ratio * few) > ratio + FRAME_TOLERANCE
    ):
        return ""
    said = f"{ratio} labels a frame" if count > frames else f"{ratio} frames a label"
    flags = "--label-fps and --fps with the two rates"
    if options.fps:
        flags = f"--label-fps {options.fps * (ratio if count > frames else 1 / ratio):g}"
    return f"that is {said}, so if the labels have another rate, pass {flags}"


def _choose_units(
    annotation: Annotation, spans: list[Span], frames: int, options: ReadOptions
) -> str:
    """Returns the units of the spans, or asks for --units if they are ambiguous."""
    path, units = annotation.path, annotation.units
    if units == SECONDS or (units and annotation.exact) or not spans:
        return units or FRAMES
    if options.units is not None and (units is None or options.units != SECONDS):
        return options.units
    last = max(span.end for span in spans)
    could_be_seconds = last * (options.fps or 5) <= frames + FRAME_TOLERANCE
    if units is None and could_be_seconds and options.fps != 1 and not options.label_fps:
        raise DassError(
            f"{path}: its last time is {last:g} of {frames} frames, so its times could be "
            f"seconds; name the columns start_frame and end_frame, or {_ASK_FOR_UNITS}"
        )
    ends = {span.end for span in spans}
    if annotation.exact or any(span.start in ends for span in spans if span.start < span.end):
        return FRAMES
    adjacent = [span for span in spans if span.start - 1 in ends]
    if len(adjacent) == len(spans) - 1:
        # Ranges that include their ends, and that run from the first frame to the last.
        first, tolerance = spans[0].start, FRAME_TOLERANCE if adjacent else 0
        if options.label_fps and options.fps:
            ratio = options.label_fps / options.fps
            frames, tolerance = round(frames * ratio), round(tolerance * max(ratio, 1))
        if first in (0, 1) and abs(last + 1 - first - frames) <= tolerance:
            return FROM_ONE if first else INCLUSIVE
    if adjacent:
        raise DassError(
            f"{path}, {adjacent[0].where}: starts one frame after the previous segment ends, so "
            f"the ends may be inclusive; {_ASK_FOR_UNITS}"
        )
    if annotation.exact is False and (spans[0].start, last) != (0, frames):
        raise DassError(
            f"{path}, {spans[0].where}: nothing shows whether frames count from 0 or 1, or whether "
            f"the ends are included; {_ASK_FOR_UNITS}"
        )
    return FRAMES


def _choose_scale(
    annotation: Annotation,
    units: str,
    frames: int,
    options: ReadOptions,
    source: str,
    times: NDArray[np.float64] | None,
) -> _Scale:
    sampling = annotation.sampling
    if (per_second := annotation.per_second(units, options)) is None:
        step = 1.0
        # Rows for every n-th frame, and just as many features, can only be for the same frames.
        if sampling and abs(sampling.end / sampling.step - frames) <= FRAME_TOLERANCE:
            step = sampling.step
        return _Scale(lambda number: number / step, 1 / step, FRAME_TOLERANCE)
    rate = annotation.rate(options) if times is None else frames / float(times[-1])
    if rate is None:
        raise annotation.missing_rate(options)
    if annotation.seconds is not None and not sampling:
        slack = _SLACK_SECONDS + FRAME_TOLERANCE / rate + _SLACK_SHARE * annotation.seconds
        if abs(frames / rate - annotation.seconds) > slack:
            advice = f"; {ASK_FOR_FPS}" if times is None else ""
            raise DassError(
                f"{annotation.path}: its recording lasts {annotation.seconds:g} s, which at "
                f"{rate:g} frames a second is {annotation.seconds * rate:.0f} frames, but "
                f"{source}{advice}"
            )
    numbers = np.arange(frames + 1.0) if times is not None else np.empty(0)

    def position(number: float) -> float:
        time = number / per_second
        if times is None:
            return time * rate
        outside = min(time, 0) + max(time - times[-1], 0)
        return float(np.interp(time, times, numbers) + outside * rate)

    slack = max(FRAME_TOLERANCE, _SLACK_SECONDS * rate)
    return _Scale(position, rate / per_second, slack, f" at {rate:g} frames a second")


def _fit_sampling(
    annotation: Annotation,
    sampling: Sampling,
    scale: _Scale,
    frames: int,
    options: ReadOptions,
    source: str,
) -> tuple[float, int, list[str]]:
    """Checks that evenly spaced rows last as long as the video.

    Returns their number or time at the first frame, how many frames they label, and any remarks.
    """
    path, origin, notes = annotation.path, 0.0, []
    end, length = scale.position(sampling.end), scale.position(sampling.end - sampling.start)
    if end > frames and abs(length - frames) <= scale.slack and abs(length - frames) < end - frames:
        origin, end = sampling.start, length
        notes.append(f"{path}: its first row, at {origin:.12g}, is taken to be the first frame.")
    ratio = "" if scale.said else _whole_ratio(end, frames, options)
    # A file's own rate is only known to be the features' if the two lengths agree.
    may_end_early = sampling.has_gaps and not ratio and (options.fps or not annotation.fps)
    if end > frames + scale.slack or (end < frames - scale.slack and not may_end_early):
        advice = ratio or ("check --fps" if options.fps and scale.said else "")
        advice = advice or (ASK_FOR_FPS if scale.said else "check --label-fps and --units")
        raise DassError(
            f"{path}: its rows end at frame {end:.0f}{scale.said}, but {source}; {advice}"
        )
    labelled = int(end + 1 - min(0.5, sampling.step * scale.rate / 2))
    if 0 < labelled < frames and not sampling.has_gaps:
        notes.append(f"{path}: labels {labelled} of {frames} frames, and the rest are cut.")
        frames = labelled
    return origin, frames, notes


def choose_tracks(
    path: Path, tracks: dict[str, list[Span]], options: ReadOptions, kind: str
) -> list[Span]:
    """Returns the spans of the tiers or subjects that --track names, or of the only one."""
    names = [name for name, spans in tracks.items() if spans]
    held = ", ".join(map(repr, (names or list(tracks))[:12])) or "none"
    if options.tracks:
        wanted = {name.casefold() for name in options.tracks}
        if not any(name.casefold() in wanted for name in tracks):
            raise DassError(f"{path}: has no {kind} {options.tracks[0]!r}; its {kind}s are: {held}")
        names = [name for name in names if name.casefold() in wanted]
    elif len(names) > 1:
        raise DassError(
            f"{path}, {tracks[names[1]][0].where}: has several {kind}s ({held}); choose one "
            "with --track"
        )
    return [span for name in names for span in tracks[name]]
