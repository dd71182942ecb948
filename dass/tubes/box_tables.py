"""Reads a table with a row for each box. Its frames count from 1, and its pixels from 0."""

import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from dass.data.classes import clean_name
from dass.data.limits import MAX_FRAMES
from dass.data.readers import tables
from dass.data.readers.lines import loosen
from dass.data.readers.tables import Header, Row
from dass.data.splits import bare_name
from dass.errors import DassError
from dass.tubes.boxes import Mark

_CORNERS = (
    ("x1", "x 1", "xmin", "x min", "left"),
    ("y1", "y 1", "ymin", "y min", "top"),
    ("x2", "x 2", "xmax", "x max", "right"),
    ("y2", "y 2", "ymax", "y max", "bottom"),
)
_SIDES = (("x", *_CORNERS[0]), ("y", *_CORNERS[1]), ("w", "width"), ("h", "height"))


class _Columns(NamedTuple):
    numbers: list[int]  # the frame's column, then the box's four columns
    has_sides: bool  # x, y, width and height, not two corners
    label: int
    video: int | None
    track: int | None


def read_box_table(path: Path) -> dict[str, list[Mark]]:
    """Returns the boxes by video name, or under "" if the table has no video column."""
    if (matched := tables.find_table(path, _box_columns)) is None:
        raise DassError(
            f"{path}: has no header with frame, class, and either x1, y1, x2, y2 or x, y, w, h"
        )
    table, columns = matched
    rows = list(table.rows())
    cells = [row[column] for row in rows for column in columns.numbers]
    commas = tables.has_decimal_commas(cells, table.delimiter)
    found: dict[str, list[Mark]] = defaultdict(list, {"": []} if columns.video is None else {})
    lines: dict[tuple[object, ...], int] = {}
    for row in rows:
        where, mark = row.location, _mark(row, columns, commas)
        video = "" if columns.video is None else bare_name(clean_name(row[columns.video]))
        if columns.video is not None and not video:
            raise DassError(f"{where}: the video cell is empty")
        place = mark.box if mark.track is None else mark.track
        first = lines.setdefault((video, mark.frame, loosen(mark.label), place), row.line)
        if first != row.line:
            raise DassError(f"{where}: repeats the box or track of line {first} in the same frame")
        found[video].append(mark)
    return found


def _box_columns(header: Header) -> _Columns | None:
    frame = header.find("frame", "frame number", "frame id")
    label = header.find("class", "label", "action")
    video = header.find("video", "video name", "video id")
    track = header.find("tube", "track", "track id", "person", "person id")
    for names in (_CORNERS, _SIDES):
        box = [column for own in names if (column := header.find(*own)) is not None]
        if frame is not None and label is not None and len(box) == 4:
            return _Columns([frame, *box], names is _SIDES, label, video, track)
    return None


def _mark(row: Row, columns: _Columns, decimal_commas: bool) -> Mark:
    where, numbers = row.location, []
    for cell in (row[column] for column in columns.numbers):
        number = tables.as_number(cell)
        if number is None or not math.isfinite(number) or ("," in cell and not decimal_commas):
            raise DassError(f"{where}: the frame and the box must be numbers, not {cell[:40]!r}")
        numbers.append(number)
    frame, x1, y1, x2, y2 = numbers
    if columns.has_sides:
        x2, y2 = x1 + x2, y1 + y2
    if frame % 1 or not 1 <= frame <= MAX_FRAMES:
        raise DassError(f"{where}: frames count from 1 to {MAX_FRAMES:,}, but this is {frame:g}")
    if x2 <= x1 or y2 <= y1:
        raise DassError(f"{where}: the box has no width or no height")
    if max(x2 - x1, y2 - y1) < 1:
        raise DassError(
            f"{where}: the box is smaller than a pixel; give pixels, not fractions of the frame"
        )
    if not (label := clean_name(row[columns.label])):
        raise DassError(f"{where}: has no class")
    track = None if columns.track is None else loosen(row[columns.track]) or None
    return Mark(int(frame) - 1, label, (x1, y1, x2, y2), track)
