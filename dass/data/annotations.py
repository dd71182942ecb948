"""One video's labels as spans, from a file of any format, and their placement on frames."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dass.data.options import FRAMES, FROM_ONE, INCLUSIVE, SECONDS, ReadOptions
from dass.data.readers.lines import loosen
from dass.errors import DassError
from dass.metrics.scores import FRAME_TOLERANCE

ASK_FOR_FPS = "pass --fps with the features' frame rate"
_ASK_FOR_UNITS = f"pass --units {FRAMES}, {INCLUSIVE}, {FROM_ONE} or {SECONDS}"
# Annotators mark the end of a recording imprecisely, and frame rates are rounded.
_SLACK_SECONDS, _SLACK_SHARE = 0.5, 0.005


class Span(NamedTuple):
    """A labelled stretch of time, in the units of its annotation."""

    label: str
    start: float
    end: float
    where: str  # such as "line 7"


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

    def rate(self, options: ReadOptions) -> float | None:
        """Returns the frame rate from --fps, or else from the label file."""
        # The features may have another rate than the video, so the file's rate needs a duration
        # to check it against.
        return options.fps or (self.fps if self.seconds else None)


class Placement(NamedTuple):
    """Labels on frames: sorted spans that leave no gap, and remarks on how they were placed."""

    spans: list[Span]
    notes: list[str]


def from_frame_labels(path: Path, labels: Iterable[tuple[int, str]]) -> Annotation:
    """Builds spans from a (line number, label) for each frame. An empty label is a gap."""
    spans, start = [], 0
    for label, group in itertools.groupby(labels, key=lambda pair: pair[1]):
        lines = [line for line, _ in group]
        spans += [Span(label, start, start + len(lines), f"line {lines[0]}")] if label else []
        start += len(lines)
    if start == 0:
        raise DassError(f"{path}: has no labels")
    return Annotation(path, spans, FRAMES, start)


def on_frames(
    annotation: Annotation,
    frames: int,
    options: ReadOptions,
    source: str,
    times: NDArray[np.float64] | None = None,
) -> Placement:
    """Returns sorted spans in whole frames, with the gaps between them labelled as background.

    `source` describes the features in errors, such as "a.npy has shape (8, 100)". `times` has each
    frame's start and the last frame's end in seconds, if they are known.
    """
    path, spans = annotation.path, sorted(annotation.spans, key=lambda span: span[1:3])
    if annotation.count is not None:
        if abs(annotation.count - frames) > FRAME_TOLERANCE:
            raise DassError(
                f"{source}, but {path} has {annotation.count} labels; they may differ by "
                f"{FRAME_TOLERANCE} frames at most"
            )
        return Placement(_fill_with_background(spans, min(frames, annotation.count), options), [])

    units = _choose_units(annotation, spans, frames, options)
    rate, slack = 1.0, float(FRAME_TOLERANCE)
    position: Callable[[float], float] = float
    if units == SECONDS:
        rate, position = _time_to_frame(annotation, frames, options, source, times)
        slack = max(slack, _SLACK_SECONDS * rate)
    shift = -1 if units == FROM_ONE else 0
    placed: list[Span] = []
    for span in spans:
        start, end = position(span.start) + shift, position(span.end) + (units == INCLUSIVE)
        at = f"{path}, {span.where}"
        if end < start or start < 0 or (end == start and units != SECONDS):
            raise DassError(
                f"{at}: {span.label!r} from {span.start:g} to {span.end:g} covers no frame; if the "
                f"file counts frames differently, {_ASK_FOR_UNITS}"
            )
        if end > frames + slack:
            speed = f" at {rate:g} frames a second" if units == SECONDS else ""
            raise DassError(f"{at}: ends at frame {end:.0f}{speed}, but {source}")
        span = span._replace(start=int(start + 0.5), end=int(end + 0.5))
        if placed and span.start < placed[-1].end and span.start < span.end:
            other = placed[-1]
            if loosen(other.label) != loosen(span.label):
                raise DassError(
                    f"{at}: {span.label!r} overlaps {other.label!r} of {other.where}, but a frame "
                    "can have only one label"
                )
            placed[-1] = other._replace(end=max(other.end, span.end))
        elif span.start < span.end:
            placed.append(span)
    return Placement(_fill_with_background(placed, frames, options), [])


def _choose_units(
    annotation: Annotation, spans: list[Span], frames: int, options: ReadOptions
) -> str:
    """Returns the units of the spans, or asks for --units if they are ambiguous."""
    path, units = annotation.path, annotation.units
    if units == SECONDS or not spans:
        return units or FRAMES
    if options.units is not None and (units is None or options.units != SECONDS):
        return options.units
    last = max(span.end for span in spans)
    if units is None:
        could_be_seconds = last * (options.fps or 5) <= frames + FRAME_TOLERANCE
        if could_be_seconds and options.fps != 1:
            raise DassError(
                f"{path}: its last segment ends at {last:g} of {frames} frames, so its times "
                "could be seconds; name the columns start_frame and end_frame, or "
                f"{_ASK_FOR_UNITS}"
            )
    ends = {span.end for span in spans}
    adjacent = [span for span in spans if span.start - 1 in ends]
    if adjacent and not any(span.start in ends for span in spans if span.start < span.end):
        raise DassError(
            f"{path}, {adjacent[0].where}: starts one frame after the previous segment ends, so "
            f"the ends may be inclusive; {_ASK_FOR_UNITS}"
        )
    return FRAMES


def _time_to_frame(
    annotation: Annotation,
    frames: int,
    options: ReadOptions,
    source: str,
    times: NDArray[np.float64] | None,
) -> tuple[float, Callable[[float], float]]:
    """Returns the mean frame rate, and a function from seconds to a fractional frame number."""
    rate = annotation.rate(options) if times is None else frames / float(times[-1])
    if rate is None:
        raise DassError(f"{annotation.path}: its times are in seconds; {ASK_FOR_FPS}")
    if annotation.seconds is not None:
        slack = _SLACK_SECONDS + FRAME_TOLERANCE / rate + _SLACK_SHARE * annotation.seconds
        if abs(frames / rate - annotation.seconds) > slack:
            advice = f"; {ASK_FOR_FPS}" if times is None else ""
            raise DassError(
                f"{annotation.path}: its recording lasts {annotation.seconds:g} s, which at "
                f"{rate:g} frames a second is {annotation.seconds * rate:.0f} frames, but "
                f"{source}{advice}"
            )
    if times is None:
        return rate, lambda time: time * rate
    numbers = np.arange(frames + 1.0)

    def position(time: float) -> float:
        outside = min(time, 0) + max(time - times[-1], 0)
        return float(np.interp(time, times, numbers) + outside * rate)

    return rate, position


def _fill_with_background(spans: list[Span], frames: int, options: ReadOptions) -> list[Span]:
    background = next(filter(None, options.background or []), "background")
    filled, done = [], 0.0
    for span in (span for span in spans if span.start < frames):
        if span.start > done:
            filled.append(Span(background, done, span.start, f"the gap before {span.where}"))
        done = min(span.end, frames)
        filled.append(span._replace(end=done))
    if done < frames:
        filled.append(Span(background, done, frames, "the gap at its end"))
    return filled


def choose_tracks(
    path: Path, tracks: dict[str, list[Span]], options: ReadOptions, kind: str
) -> list[Span]:
    """Returns the spans of the tiers or subjects that --track names, or of the only one."""
    names = [name for name, spans in tracks.items() if spans]
    held = ", ".join(map(repr, names[:12])) or "none"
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
