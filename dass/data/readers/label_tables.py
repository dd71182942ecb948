"""Labels in a table: a row for each segment or for each frame, of one video or of many."""

import itertools
import re
from collections import defaultdict
from pathlib import Path

from dass.data.annotations import Annotation, Span, by_frame
from dass.data.classes import clean_name
from dass.data.options import FRAMES, SECONDS, ReadOptions
from dass.data.readers import boris, tables
from dass.data.readers.tables import Header, Row
from dass.errors import DassError

LABEL_HEADINGS = (
    *("label", "labels", "class", "action", "activity", "behavior", "behaviour", "phase"),
    *("gesture", "step", "annotation", "event", "trial type", "class name", "action label", "name"),
)
VIDEO_HEADINGS = ("video", "video id", "video name", "recording", "file", "file name", "filename")
_COUNTERS = ("frame", "frames", "frame index", "index", "sample")
_STARTS, _ENDS = ("start", "begin", "onset", "from"), ("end", "stop", "offset", "finish", "to")
# By the words beside "start": the units, and how many of the table's make one of them.
_UNITS: list[tuple[set[str], str | None, int]] = [
    ({"frame", "frames", "sample", "samples", "index", "idx"}, FRAMES, 1),
    ({"s", "sec", "secs", "second", "seconds"}, SECONDS, 1),
    ({"ms", "msec", "milliseconds"}, SECONDS, 1000),
    ({"time", "timestamp"}, SECONDS, 1),
    (set(), None, 1),
]


def read_label_table(path: Path, options: ReadOptions) -> dict[str, Annotation] | None:
    """By the names in its column of videos, or by "". None if it has no header that we know."""
    if (found := _find_header(path)) is None:
        return None
    delimiter, above, header, label = found
    is_boris, times = boris.is_header(header), _time_columns(header)
    video = header.find(*(("observation id",) if is_boris else VIDEO_HEADINGS))
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in itertools.islice(tables.read_rows(path, delimiter), len(above) + 1, None):
        groups["" if video is None else row[video]].append(row)

    def annotation(rows: list[Row]) -> Annotation:
        if is_boris:
            return boris.read_events(path, above, header, rows, delimiter, options)
        if times:
            return _segments(path, rows, label, times, delimiter)
        return _frames(path, rows, label, header)

    return {name: annotation(rows) for name, rows in (groups or {"": []}).items()}


def _find_header(path: Path) -> tuple[str, list[Row], Header, int] | None:
    """The delimiter, the rows above the header, the header, and its column of labels."""
    for delimiter in tables.DELIMITERS:
        head = tables.read_head(path, delimiter)
        for index, row in enumerate(head):
            if (
                len(row.cells) < 2
                or (label := (header := Header(row)).find(*LABEL_HEADINGS)) is None
            ):
                continue
            # pandas leaves its index without a name.
            by_frames = header.find(*_COUNTERS, "time", "time s") is not None or row[0] == ""
            if by_frames or boris.is_header(header) or _time_columns(header):
                return delimiter, head[:index], header, label
    return None


# The columns of the start and of the end or the duration; whether the latter; units and divisor.
_Times = tuple[int, int, bool, str | None, int]


def _time_columns(header: Header) -> _Times | None:
    """Frames are preferred where a table has both, as those that `dass predict` writes do."""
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
        if start is not None and end is not None:
            return start, end, False, units, divisor
        if start is not None and duration is not None:
            return start, duration, True, units, divisor
    return None


def _segments(path: Path, rows: list[Row], label: int, times: _Times, delimiter: str) -> Annotation:
    first, second, is_duration, units, divisor = times
    cells = [row[column] for row in rows for column in (first, second)]
    commas, spans = tables.has_decimal_commas(cells, delimiter), []
    for row in rows:
        at = f"{path}, line {row.line}"
        start, end = (tables.parse_time(row[c], commas, at) / divisor for c in (first, second))
        if not row[label]:
            raise DassError(f"{at}: has no label")
        if units == FRAMES and (start % 1 or end % 1):
            raise DassError(f"{at}: a frame's number must be whole")
        end += start * is_duration
        spans.append(Span(clean_name(row[label]), start, end, f"line {row.line}"))
    # 12.0 is how a program writes a frame that went through a float.
    if units is None and any(re.search(r":|[.,]\d*[1-9]", cell) for cell in cells):
        units = SECONDS
    return Annotation(path, spans, units)


def _frames(path: Path, rows: list[Row], label: int, header: Header) -> Annotation:
    counter = header.find(*_COUNTERS)
    if counter is not None:
        numbers = [
            tables.parse_time(row[counter], False, f"{path}, line {row.line}") for row in rows
        ]
        for offset, (row, number) in enumerate(zip(rows, numbers, strict=True)):
            if number != min(numbers[0], 1) + offset:
                raise DassError(
                    f"{path}, line {row.line}: has frame {number:g} where frame "
                    f"{min(numbers[0], 1) + offset:g} should be; it needs a row for every frame"
                )
    return by_frame(path, ((row.line, clean_name(row[label])) for row in rows))
