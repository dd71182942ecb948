"""Places a label table's rows in time: as segments, as evenly spaced samples, or as starts."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dass.data.annotations import Annotation, Sampling, choose_tracks, from_frame_labels
from dass.data.classes import clean_name
from dass.data.options import FRAMES, FROM_ONE, INCLUSIVE, SECONDS, ReadOptions
from dass.data.readers import tables
from dass.data.readers.headerless import Body
from dass.data.readers.label_columns import Roles
from dass.data.readers.label_values import FLAGS, Times, flag
from dass.data.readers.tables import Row
from dass.data.spans import MAX_FAULTS, Span, refuse_all
from dass.errors import DassError

POINTS_NOTE = "Labels of a single instant have no duration, and are left out."
# A row that is more than this many steps after the last one follows a gap.
_GAP = 1.75


class _Entry(NamedTuple):
    start: float
    end: float
    line: int
    label: str  # "" for a gap
    track: str


def read_body(path: Path, body: Body, roles: Roles, options: ReadOptions) -> dict[str, Annotation]:
    """Returns the labels of each video that the rows name, or of "" if they name none."""
    times = _choose_times(body, roles, options)
    parse, name = _time_parser(body, times), functools.cache(clean_name)
    wanted = {track.casefold() for track in options.tracks or ()}
    videos: dict[str, list[_Entry]] = defaultdict(list)
    tracks: dict[str, list[Span]] = {}
    faults: list[str] = []
    unknown: list[int] = []
    previous: list[str] = []
    for row in body.rows():
        track = "" if roles.track is None else name(row[roles.track])
        if track not in tracks:
            tracks[track] = [Span("", 0, 0, f"line {row.line}")]
        if wanted and roles.track is not None and track.casefold() not in wanted:
            continue
        try:
            start, end = parse(row)
            labels = _labels(row, roles)
            if labels is None:
                unknown.append(row.line)
                continue
            # A run of frames with the same overlap is one fault.
            is_new, previous = labels != previous, labels
            if len(labels) > 1 and is_new:
                raise DassError(
                    f"{row.location}: {labels[1]!r} overlaps {labels[0]!r}, but a frame can have "
                    "only one label"
                )
            label = name(labels[0]) if labels else track * (roles.track_kind == "tier")
            if not label and start < end and not roles.classes:
                raise DassError(f"{row.location}: has no label")
            entry = _Entry(start, end, row.line, label, track)
            videos["" if roles.video is None else row[roles.video]].append(entry)
        except DassError as error:
            faults.append(str(error))
            if len(faults) > MAX_FAULTS:
                break
    if unknown:
        faults.insert(
            0,
            f"{path}, line {unknown[0]}: {len(unknown)} rows from here to line {unknown[-1]} have "
            "-1 or NaN, which means not annotated; label them, or cut those frames from the video",
        )
    refuse_all(path, faults, "faulty rows")
    if wanted and roles.track is not None:
        choose_tracks(path, tracks, options, roles.track_kind)
    if times and times.units is None:
        # A fraction or a clock time means seconds. 12.0 does not: it may be a frame as a float.
        entries = itertools.chain.from_iterable(videos.values())
        is_clock = any(":" in row[times.start] for row in body.head)
        if is_clock or any(entry.start % 1 or entry.end % 1 for entry in entries):
            times = times._replace(units=SECONDS)
    return {
        video: _annotation(path, entries, times, roles, options)
        for video, entries in (videos or {"": []}).items()
    }


def _choose_times(body: Body, roles: Roles, options: ReadOptions) -> Times | None:
    """Prefers a clock to frame numbers if it shows that they are not the features' frames."""
    if roles.clock and roles.times and options.fps and len(body.head) > 1:
        parsers = [_time_parser(body, each) for each in (roles.times, roles.clock)]
        try:
            frames, seconds = (
                parse(body.head[-1])[0] - parse(body.head[0])[0] for parse in parsers
            )
        except DassError:
            return roles.times
        if seconds > 0 and abs(frames - seconds * options.fps) > 1 + 0.01 * frames:
            return roles.clock
    return roles.times


def _time_parser(body: Body, times: Times | None) -> Callable[[Row], tuple[float, float]]:
    """Returns a function that gives a row's start and end, which are equal if it has one time."""
    if times is None:
        return lambda row: (0, 0)
    cells = [row[column] for row in body.head for column in times[:2] if column is not None]
    commas = tables.has_decimal_commas(cells, body.delimiter)

    def number(row: Row, column: int) -> float:
        cell = row[column]
        if cell.isascii() and cell.isdigit() and len(cell) < 20:
            value = float(cell)
        elif times.end is None and times.units == SECONDS and (date := _as_date(cell)):
            return date
        else:
            is_decimal = "," in cell and tables.has_decimal_commas(
                [*cells[:9], cell], body.delimiter
            )
            value = tables.parse_time(cell[:400], commas or is_decimal, row.location)
        if times.units == FRAMES and value % 1:
            raise DassError(f"{row.location}: frame numbers must be whole numbers")
        value /= times.divisor
        # A date that counts from 1970 shows its own unit: 10¹¹ seconds are 3,000 years.
        while value > 1e11 and times.end is None and times.units == SECONDS:
            value /= 1000
        return value

    def parse(row: Row) -> tuple[float, float]:
        start = number(row, times.start)
        if times.end is None:
            return start, start
        return start, number(row, times.end) + start * times.end_is_duration

    return parse


def _as_date(cell: str) -> float | None:
    try:
        date = datetime.fromisoformat(cell) if cell[4:5] == "-" else None
    except ValueError:
        return None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp() if date else None


def _labels(row: Row, roles: Roles) -> list[str] | None:
    """Returns a row's labels, or None if it is not annotated."""
    if roles.label is not None:
        cell = row[roles.label]
        return None if cell in ("-1", "-1.0", "−1") else [cell] * bool(cell)
    labels = []
    for column, name in roles.classes.items():
        if (cell := flag(row[column])) not in FLAGS:
            raise DassError(f"{row.location}: expected 0 or 1 for {name!r}, not {cell[:40]!r}")
        if FLAGS[cell] is None:
            return None
        if FLAGS[cell]:
            labels.append(name)
    return labels


def _annotation(
    path: Path, entries: list[_Entry], times: Times | None, roles: Roles, options: ReadOptions
) -> Annotation:
    ordered = sorted(entries)
    # Raters may share out a video between them, but tiers describe different things.
    if not options.tracks and (
        roles.track_kind == "tier"
        or any(
            a.track != b.track and (b.start < a.end or a.start == b.start)
            for a, b in itertools.pairwise(ordered)
        )
    ):
        firsts = {e.track: e for e in reversed(entries)}.values()
        tracks = {e.track: [_span(e, e.end)] for e in sorted(firsts, key=lambda e: e.line)}
        choose_tracks(path, tracks, options, roles.track_kind)
    if times is None or (not entries and times.end is None):
        return from_frame_labels(path, ((entry.line, entry.label) for entry in entries))
    if times.end is None:
        return _instants(path, ordered, times, options)
    lasting = [e for e in entries if e.start != e.end or times.units != SECONDS]
    if entries and not lasting:
        raise DassError(
            f"{path}, line {entries[0].line}: every label ends where it starts; if each lasts "
            "until the next, remove the column of ends"
        )
    exact = True if roles.is_prediction else False if times.is_guess else None
    if times.end_is_duration and not times.is_guess and options.units in (None, INCLUSIVE):
        exact = True
    spans = [_span(e, e.end) for e in lasting if e.label or not roles.classes]
    notes = [POINTS_NOTE] * (len(lasting) < len(entries))
    return Annotation(path, spans, times.units, notes=notes, exact=exact)


def _span(entry: _Entry, end: float) -> Span:
    return Span(entry.label, entry.start, end, f"line {entry.line}")


def _instants(path: Path, entries: list[_Entry], times: Times, options: ReadOptions) -> Annotation:
    """Reads sorted rows that have one time each."""
    steps = np.diff([entry.start for entry in entries])
    unit = "time" if times.units == SECONDS else "frame"
    faults = [
        f"{path}, line {entries[i + 1].line}: has the same {unit}, {entries[i].start:.12g}, as "
        f"line {entries[i].line}; give each {unit} one row"
        for i in np.flatnonzero(steps == 0)[: MAX_FAULTS + 1]
    ]
    refuse_all(path, faults, f"repeated {unit}s")
    units = times.units or (SECONDS if options.units == SECONDS else None)
    # The labels of consecutive samples mostly repeat, and those of starts mostly change.
    repeats = sum(a.label == b.label for a, b in itertools.pairwise(entries))
    step = float(np.quantile(steps, 0.5, method="lower")) if len(steps) else 1.0
    if units != SECONDS and np.count_nonzero(steps == 1) > len(steps) / 3:
        step = 1.0
    is_even = bool(np.all(abs(steps - step) <= step / 4))
    is_dense = (is_even and (repeats > 0 or len(steps) > 20)) or 2 * repeats > len(steps)
    if units != SECONDS and is_even and step == 1 and len(steps):
        is_dense = True
    if units != SECONDS:
        from_one = options.units == FROM_ONE or (options.units is None and entries[0].start == 1)
        if from_one and entries[0].start >= 1 and (units or is_dense or options.units):
            entries = [entry._replace(start=entry.start - 1) for entry in entries]
        elif from_one and options.units is None:
            # Whether these are frames or seconds is not known yet.
            raise DassError(
                f"{path}, line {entries[0].line}: starts at 1, which may be the first frame or the "
                f"second; pass --units {FROM_ONE}, {FRAMES} or {SECONDS}"
            )
        units = FRAMES if is_dense or options.units else units
    if is_dense and not (times.are_starts and not is_even):
        if step != 1 and np.mean(abs(steps - step) <= step / 2) < 0.7:
            raise DassError(
                f"{path}, line {entries[0].line}: its rows are not evenly spaced, nor does each "
                "change the label; if each lasts until the next, head the column start_frame or "
                "start_seconds"
            )
        if not times.are_starts or step == 1:
            return _samples(path, entries, step, units == SECONDS)
    ends = [entry.start for entry in entries[1:] + entries[-1:]]
    spans = [_span(e, end) for e, end in zip(entries, ends, strict=True) if e.label]
    notes = ["Each label that has only a start lasts until the next."] * (not times.are_starts)
    return Annotation(path, spans, units, notes=notes, exact=True, open_end=bool(entries[-1].label))


def _samples(path: Path, entries: Sequence[_Entry], step: float, is_clock: bool) -> Annotation:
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
            spans.append(_span(entry, end))
    first, has_gaps = entries[0].start, bool(is_gap.any())
    found = Annotation(path, spans, SECONDS if is_clock else FRAMES, exact=True)
    if has_gaps:
        after = entries[int(is_gap.argmax())].line
        note = f"{path}: rows are missing, first after line {after}; those frames are background."
        found = replace(found, notes=[note])
    if not is_clock and step == 1 and first == 0 and not has_gaps:
        return replace(found, count=len(entries))
    found = replace(found, sampling=Sampling(first, ends[-1], step, has_gaps or first > step))
    if not is_clock or not math.isfinite(rate := 1 / step):
        return found
    rate = round(rate, 2) if abs(round(rate, 2) - rate) * (ends[-1] - first) < 0.25 else rate
    return replace(found, fps=rate or 1 / step, seconds=ends[-1] - first)
