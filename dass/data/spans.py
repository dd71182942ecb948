"""Labelled stretches of time, and their rounding to whole frames."""

import bisect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dass.data.readers.lines import loosen
from dass.errors import SeveralErrors

# A file with more faults than this has a fault of another kind, and a longer list would hide it.
MAX_FAULTS = 50
# A span with several labels joins them with JOINT. UNSURE alone is the label of unknown frames, and
# before a class's name says that only that class is unknown. No file can give either character.
JOINT, UNSURE = "\n", "\0"
_GAP = "the gap "


class Span(NamedTuple):
    """A labelled stretch of time, in the units of its annotation."""

    label: str
    start: float
    end: float
    where: str  # such as "line 7"

    @property
    def is_gap(self) -> bool:
        """Whether it only fills frames that the file gives no label."""
        return self.where.startswith(_GAP)


def refuse_all(path: Path, faults: Sequence[str], kind: str) -> None:
    """Raises the faults together, if there are any. `kind` names them in the plural."""
    if faults:
        more = [f"{path}: has more {kind} than the {MAX_FAULTS} listed"]
        raise SeveralErrors(*faults[:MAX_FAULTS], *more * (len(faults) > MAX_FAULTS))


def overlap(path: Path, span: Span, other: Span) -> str:
    return (
        f"{path}, {span.where}: {span.label!r} overlaps {other.label!r} of {other.where}, but a "
        "frame can have only one label; pass --multi-label, or name one of them with --prefer or "
        "--ignore-class"
    )


def round_to_frames(
    path: Path, spans: list[Span], frames: int, margin: float, keep_short: bool
) -> tuple[list[Span], list[Span]]:
    """Returns sorted spans in whole frames, and the spans that are left without a frame.

    `spans` are sorted and count fractional frames. A boundary that is less than `margin` past a
    frame's start falls on that start. With `keep_short`, a span that rounds to nothing takes the
    frame that it lies in, unless that is another span's only frame.
    """
    placed: list[Span] = []
    short: list[Span] = []
    running: dict[str, Span] = {}  # of each class, the span that ends last
    faults: list[str] = []
    for exact in spans:
        start, end = (min(int(time + 1 - margin), frames) for time in exact[1:3])
        if start == end:
            short.append(exact)
            continue
        span, name = exact._replace(start=start, end=end), loosen(exact.label)
        running = {key: other for key, other in running.items() if other.end > start}
        faults += [overlap(path, span, other) for key, other in running.items() if key != name]
        if len(faults) > MAX_FAULTS:
            break
        if name in running:
            placed[-1] = placed[-1]._replace(end=max(placed[-1].end, end))
        else:
            placed.append(span)
        if name not in running or running[name].end < end:
            running[name] = span
    refuse_all(path, faults, "overlaps")
    if not keep_short:
        return placed, short
    taken: dict[int, Span] = {}
    lost = [s for s in short if not _take_a_frame(path, s, frames, placed, taken, faults)]
    refuse_all(path, faults, "overlaps")
    return sorted([*placed, *taken.values()], key=lambda span: span.start), lost


def _take_a_frame(
    path: Path,
    span: Span,
    frames: int,
    placed: list[Span],
    taken: dict[int, Span],
    faults: list[str],
) -> bool:
    """Puts a short span in `taken`, at the cost of a neighbour in `placed` if it has to."""
    touched = (int((span.start + span.end) / 2), int(span.start), math.ceil(span.end) - 1)
    for frame in touched if span.start < span.end else ():
        if frame >= frames or frame in taken:
            continue
        index = bisect.bisect_right(placed, frame, key=lambda other: int(other.start)) - 1
        if index >= 0 and frame < (other := placed[index]).end:
            if loosen(other.label) == loosen(span.label):
                return True
            if other.end - other.start == 1:
                continue
            if frame == other.start:
                placed[index] = other._replace(start=frame + 1)
            elif frame == other.end - 1:
                placed[index] = other._replace(end=frame)
            else:
                faults.append(overlap(path, span, other))
        taken[frame] = span._replace(start=frame, end=frame + 1)
        return True
    return False


def fill_gaps(spans: list[Span], frames: int, background: str) -> list[Span]:
    """Returns spans that cover `frames` frames exactly, from sorted spans in whole frames."""
    filled, done = [], 0.0
    for span in (span for span in spans if span.start < frames):
        if span.start > done:
            filled.append(Span(background, done, span.start, f"{_GAP}before {span.where}"))
        done = min(span.end, frames)
        filled.append(span._replace(end=done))
    if done < frames:
        filled.append(Span(background, done, frames, f"{_GAP}at its end"))
    return filled
