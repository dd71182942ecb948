"""Labels in a table: a row for each segment or for each frame, of one video or of many."""

import itertools
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from dass.data.annotations import Annotation, Span, from_frame_labels
from dass.data.classes import clean_name
from dass.data.options import FRAMES, SECONDS, ReadOptions
from dass.data.readers import boris, tables
from dass.data.readers.lines import read_label_lines
from dass.data.readers.tables import LABEL_HEADINGS, Header, Row, Table
from dass.errors import DassError
from dass.files import TABLE_SUFFIXES

VIDEO_HEADINGS = ("video", "video id", "video name", "recording", "file", "file name", "filename")
_COUNTERS = ("frame", "frames", "frame index", "index", "sample")
_STARTS, _ENDS = ("start", "begin", "onset", "from"), ("end", "stop", "offset", "finish", "to")
# The words that may accompany "start" in a heading, the units they mean, and the values' divisor.
_UNITS: list[tuple[set[str], str | None, int]] = [
    ({"frame", "frames", "sample", "samples", "index", "idx"}, FRAMES, 1),
    ({"s", "sec", "secs", "second", "seconds"}, SECONDS, 1),
    ({"ms", "msec", "milliseconds"}, SECONDS, 1000),
    ({"time", "timestamp"}, SECONDS, 1),
    (set(), None, 1),
]


def read_text_labels(path: Path, options: ReadOptions) -> dict[str, Annotation]:
    """Reads a table or, if the file has no known header, one label a line."""
    if (found := read_label_table(path, options)) is not None:
        return found
    lines = read_label_lines(path)
    all_distinct = len({name for _, name in lines}) == len(lines) > 2
    if all_distinct and path.suffix.lower() in TABLE_SUFFIXES:
        raise DassError(
            f"{path}: has no header with a label column and either start and end columns or a "
            "frame column"
        )
    return {"": from_frame_labels(path, lines)}


def read_label_table(path: Path, options: ReadOptions) -> dict[str, Annotation] | None:
    """Returns labels by the names in the table's video column, or under "" if it has none.

    Returns None if the file has no known header.
    """
    if (found := tables.find_table(path, _label_column)) is None:
        return None
    table, label = found
    is_boris, times = boris.is_header(table.header), _time_columns(table.header)
    video = table.header.find(*(("observation id",) if is_boris else VIDEO_HEADINGS))
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows():
        groups["" if video is None else row[video]].append(row)

    def annotation(rows: list[Row]) -> Annotation:
        if is_boris:
            return boris.read_events(table, rows, options)
        return _segments(table, rows, label, times) if times else _frames(table, rows, label)

    return {name: annotation(rows) for name, rows in (groups or {"": []}).items()}


def _label_column(header: Header) -> int | None:
    """The column of labels, if other columns place the labels in time."""
    if len(header.headings) < 2 or (label := header.find(*LABEL_HEADINGS)) is None:
        return None
    # pandas writes its index as a first column with no name.
    per_frame = header.find(*_COUNTERS, "time", "time s") is not None or header.row[0] == ""
    return label if per_frame or boris.is_header(header) or _time_columns(header) else None


class _TimeColumns(NamedTuple):
    start: int
    end: int
    end_is_duration: bool
    units: str | None
    divisor: int


def _time_columns(header: Header) -> _TimeColumns | None:
    """Finds the start and end columns, preferring frames: `dass predict` writes both units."""
    headings = [set(heading.split()) for heading in header.headings]

    def find(names: tuple[str, ...], unit_words: set[str]) -> int | None:
        for name, (column, words) in itertools.product(names, enumerate(headings)):
            rest = words - {name}
            if (
                name in words
                and rest <= unit_words | {"time", "in"}
                and bool(rest & unit_words) == bool(unit_words)
                and (unit_words or not rest)
            ):
                return column
        return None

    for unit_words, units, divisor in _UNITS:
        start, end = find(_STARTS, unit_words), find(_ENDS, unit_words)
        duration = find(("duration",), unit_words)
        last = duration if end is None else end
        if start is not None and last is not None:
            return _TimeColumns(start, last, end is None, units, divisor)
    return None


def _segments(table: Table, rows: list[Row], label: int, times: _TimeColumns) -> Annotation:
    columns, units = (times.start, times.end), times.units
    cells = [row[column] for row in rows for column in columns]
    commas, spans = tables.has_decimal_commas(cells, table.delimiter), []
    for row in rows:
        at = row.location
        start, end = (tables.parse_time(row[c], commas, at) / times.divisor for c in columns)
        if not row[label]:
            raise DassError(f"{at}: has no label")
        if units == FRAMES and (start % 1 or end % 1):
            raise DassError(f"{at}: frame numbers must be whole numbers")
        end += start * times.end_is_duration
        spans.append(Span(clean_name(row[label]), start, end, f"line {row.line}"))
    # A fraction or a clock time means seconds. 12.0 does not: it may be a frame stored as a float.
    if units is None and any(re.search(r":|[.,]\d*[1-9]", cell) for cell in cells):
        units = SECONDS
    return Annotation(table.path, spans, units)


def _frames(table: Table, rows: list[Row], label: int) -> Annotation:
    if (counter := table.header.find(*_COUNTERS)) is not None:
        numbers = [tables.parse_time(row[counter], False, row.location) for row in rows]
        for offset, (row, number) in enumerate(zip(rows, numbers, strict=True)):
            if number != (expected := min(numbers[0], 1) + offset):
                raise DassError(
                    f"{row.location}: has frame {number:g} where frame "
                    f"{expected:g} should be; the table needs a row for every frame"
                )
    return from_frame_labels(table.path, ((row.line, clean_name(row[label])) for row in rows))
