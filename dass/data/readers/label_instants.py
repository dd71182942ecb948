"""Rows of labels with one time each: a label for every frame, evenly spaced samples, or starts."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dass.data.annotations import Annotation, Sampling, from_frame_labels
from dass.data.options import FRAMES, FROM_ONE, SECONDS, ReadOptions
from dass.data.readers.label_values import Times
from dass.data.readers.timeline import restarts
from dass.data.spans import MAX_FAULTS, Span, refuse_all
from dass.errors import DassError

# A row that is more than this many steps after the last one follows a gap.
_GAP = 1.75


class Entry(NamedTuple):
    start: float
    end: float
    line: int
    label: str  # "" for a gap
    track: str

    def span(self, end: float) -> Span:
        return Span(self.label, self.start, end, f"line {self.line}")


def read_instants(
    path: Path, entries: list[Entry], times: Times, options: ReadOptions
) -> Annotation:
    """Reads rows in the file's order."""
    starts = np.array([entry.start for entry in entries])
    is_clock = (times.units or options.units) == SECONDS
    in_order = bool((np.diff(starts) >= 0).all())
    rows = from_frame_labels(path, ((entry.line, entry.label) for entry in entries))
    # A clock may be coarser than its rows, which then share times and mostly their labels.
    is_coarse = is_clock and in_order and (np.diff(starts) == 0).any()
    is_joined = times.is_vague and not is_clock and restarts(starts)
    if is_joined or (is_coarse and 5 * len(rows.spans) < len(entries)):
        return rows
    found = _placed(path, sorted(entries), is_clock, times, options)
    # A clock whose rows would last over 100 frames probably counts something finer than seconds.
    if times.is_vague and in_order and (own := found.sampling):
        is_too_slow = own.step * (options.fps or 50) > 100
        found = replace(found, unplaced=rows if is_too_slow or not is_clock else None)
    return found


def _placed(
    path: Path, entries: list[Entry], is_clock: bool, times: Times, options: ReadOptions
) -> Annotation:
    steps = np.diff([entry.start for entry in entries])
    unit = "time" if is_clock else "frame"
    faults = [
        f"{path}, line {entries[i + 1].line}: has the same {unit}, {entries[i].start:.12g}, as "
        f"line {entries[i].line}; give each {unit} one row"
        for i in np.flatnonzero(steps == 0)[: MAX_FAULTS + 1]
    ]
    refuse_all(path, faults, f"repeated {unit}s")
    step = _sampling_step(path, entries, steps, is_clock, times.are_starts)
    units = SECONDS if is_clock else FRAMES if step or options.units else times.units
    if units is None and entries[0].start == 1:
        raise DassError(
            f"{path}, line {entries[0].line}: starts at 1, which may be the first frame, the "
            f"second, or a time; pass --units {FROM_ONE}, {FRAMES} or {SECONDS}"
        )
    from_one = options.units == FROM_ONE or (options.units is None and entries[0].start == 1)
    if not is_clock and from_one and entries[0].start >= 1:
        entries = [entry._replace(start=entry.start - 1) for entry in entries]
    if step:
        return _samples(path, entries, step, is_clock)
    ends = [entry.start for entry in entries[1:] + entries[-1:]]
    spans = [entry.span(end) for entry, end in zip(entries, ends, strict=True) if entry.label]
    notes = ["Each label that has only a start lasts until the next."] * (not times.are_starts)
    return Annotation(path, spans, units, notes=notes, exact=True, open_end=bool(entries[-1].label))


def _sampling_step(
    path: Path,
    entries: Sequence[Entry],
    steps: NDArray[np.float64],
    is_clock: bool,
    are_starts: bool,
) -> float | None:
    """Returns the usual step between rows that are samples, or None if they are starts."""
    if not len(steps):
        return None
    if not is_clock and np.all(steps == 1):
        return 1
    if are_starts:
        return None
    # The labels of consecutive samples mostly repeat, and those of starts mostly change.
    same = np.array([a.label == b.label for a, b in itertools.pairwise(entries)])
    step = float(np.quantile(steps, 0.5, method="lower"))
    if np.all(abs(steps - step) <= step / 4) and (same.any() or len(steps) > 20):
        return step
    if same.mean() <= 0.5:
        return None
    if not is_clock and np.mean(steps == 1) > 1 / 3:
        return 1
    # A label that always comes twice may mark a start and a stop.
    in_pairs = len(entries) % 2 == 0 and same[::2].all() and same.mean() < 0.8
    if in_pairs or np.mean(abs(steps - step) <= step / 2) < 0.7:
        raise DassError(
            f"{path}, line {entries[0].line}: its rows are not evenly spaced, nor does each change "
            "the label; if each lasts until the next, head the column start_frame or start_seconds"
        )
    return step


def _samples(path: Path, entries: Sequence[Entry], step: float, is_clock: bool) -> Annotation:
    """Reads evenly spaced rows. Each lasts until the next, unless rows are missing between."""
    starts = np.array([entry.start for entry in entries])
    steps = np.diff(starts)
    is_gap = steps > _GAP * step
    # Clocks are rounded, so the mean step is the more exact.
    step = float(steps[~is_gap].mean())
    ends = np.where([*is_gap, True], starts + step, np.roll(starts, -1)).tolist()
    spans: list[Span] = []
    for entry, end in zip(entries, ends, strict=True):
        if spans and (spans[-1].label, spans[-1].end) == (entry.label, entry.start):
            spans[-1] = Span(entry.label, spans[-1].start, end, spans[-1].where)
        elif entry.label:
            spans.append(entry.span(end))
    first, has_gaps = entries[0].start, bool(is_gap.any())
    found = Annotation(path, spans, SECONDS if is_clock else FRAMES, exact=True)
    if has_gaps:
        after = entries[int(is_gap.argmax())].line
        note = f"{path}: rows are missing, first after line {after}; those frames have no label."
        found = replace(found, notes=[note])
    if not is_clock and step == 1 and first == 0 and not has_gaps:
        return replace(found, count=len(entries))
    found = replace(found, sampling=Sampling(first, ends[-1], step, has_gaps or first > step))
    if not is_clock or not math.isfinite(rate := 1 / step):
        return found
    rate = round(rate, 2) if abs(round(rate, 2) - rate) * (ends[-1] - first) < 0.25 else rate
    return replace(found, fps=rate or 1 / step, seconds=ends[-1] - first)
