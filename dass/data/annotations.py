"""One video's labels as spans, whatever file they came from, and how they fall on its frames."""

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

_ASK_FOR_UNITS = f"pass --units {FRAMES}, {INCLUSIVE}, {FROM_ONE} or {SECONDS}"
# People place the end of a recording, and rates are rounded, only this well.
_SLACK_SECONDS, _SLACK_SHARE = 0.5, 0.005


class Span(NamedTuple):
    label: str
    start: float
    end: float
    where: str  # such as "line 7"


@dataclass(frozen=True)
class Annotation:
    path: Path
    spans: list[Span]
    # FRAMES, SECONDS, or None for whole numbers that could be either.
    units: str | None
    # The number of labels, in a file that has one for each frame.
    count: int | None = None
    # What the file says of its recording.
    fps: float | None = None
    seconds: float | None = None
    notes: list[str] = field(default_factory=list)

    def rate(self, options: ReadOptions) -> float | None:
        # A video's rate need not be its features', so it counts only if the length can confirm it.
        return options.fps or (self.fps if self.seconds else None)


def from_frame_labels(path: Path, labels: Iterable[tuple[int, str]]) -> Annotation:
    """From (line, label) for each frame. An empty label is a gap."""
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
) -> list[Span]:
    """In order, in whole frames, and with the gaps as background. `source` names the features.

    `times` has each frame's start and the last one's end, where they are known.
    """
    path, spans = annotation.path, sorted(annotation.spans, key=lambda span: span[1:3])
    if annotation.count is not None:
        if abs(annotation.count - frames) > FRAME_TOLERANCE:
            raise DassError(
                f"{source}, but {path} has {annotation.count} labels; they may differ by "
                f"{FRAME_TOLERANCE} frames at most"
            )
        return _fill_with_background(spans, min(frames, annotation.count), options)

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
                f"{at}: {span.label!r} from {span.start:g} to {span.end:g} holds no frame; if the "
                f"file counts another way, {_ASK_FOR_UNITS}"
            )
        if end > frames + slack:
            speed = f" at {rate:g} frames a second" if units == SECONDS else ""
            raise DassError(f"{at}: ends at frame {end:.0f}{speed}, but {source}")
        span = span._replace(start=int(start + 0.5), end=int(end + 0.5))
        if placed and span.start < placed[-1].end and span.start < span.end:
            other = placed[-1]
            if loosen(other.label) != loosen(span.label):
                raise DassError(
                    f"{at}: {span.label!r} overlaps {other.label!r} of {other.where}, and a frame "
                    "has one label"
                )
            placed[-1] = other._replace(end=max(other.end, span.end))
        elif span.start < span.end:
            placed.append(span)
    return _fill_with_background(placed, frames, options)


def _choose_units(
    annotation: Annotation, spans: list[Span], frames: int, options: ReadOptions
) -> str:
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
                f"{path}: its last segment ends at {last:g} of {frames} frames, so these could be "
                f"seconds; name the columns start_frame and end_frame, or {_ASK_FOR_UNITS}"
            )
    ends = {span.end for span in spans}
    one = [span for span in spans if span.start - 1 in ends]
    if one and not any(span.start in ends for span in spans if span.start < span.end):
        raise DassError(
            f"{path}, {one[0].where}: starts one frame after the segment before ends, so the ends "
            f"may be inclusive; {_ASK_FOR_UNITS}"
        )
    return FRAMES


def _time_to_frame(
    annotation: Annotation,
    frames: int,
    options: ReadOptions,
    source: str,
    times: NDArray[np.float64] | None,
) -> tuple[float, Callable[[float], float]]:
    """The mean frame rate, and where among the frames a time falls."""
    rate = annotation.rate(options) if times is None else frames / float(times[-1])
    if rate is None:
        raise DassError(f"{annotation.path}: is in seconds; pass --fps, the features' frame rate")
    if annotation.seconds is not None:
        slack = _SLACK_SECONDS + FRAME_TOLERANCE / rate + _SLACK_SHARE * annotation.seconds
        if abs(frames / rate - annotation.seconds) > slack:
            advice = "; pass --fps, the features' frame rate" if times is None else ""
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
    """The spans of the tiers or subjects that were asked for, or of the only one."""
    names = [name for name, spans in tracks.items() if spans]
    held = ", ".join(map(repr, names[:12])) or "none"
    if options.tracks:
        wanted = {name.casefold() for name in options.tracks}
        if not any(name.casefold() in wanted for name in tracks):
            raise DassError(f"{path}: has no {kind} {options.tracks[0]!r}; it has {held}")
        names = [name for name in names if name.casefold() in wanted]
    elif len(names) > 1:
        raise DassError(
            f"{path}, {tracks[names[1]][0].where}: has several {kind}s ({held}); choose with "
            "--track"
        )
    return [span for name in names for span in tracks[name]]
