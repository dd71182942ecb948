"""Labels in a text file. Finds the table, if it has one; other modules give its columns their
roles and place its rows in time.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from dass.data.annotations import Annotation, from_frame_labels
from dass.data.limits import MAX_FRAMES
from dass.data.options import ReadOptions
from dass.data.readers import boris, label_columns, tables, via
from dass.data.readers.headerless import Body, are_varied, find_headerless, spaced_rows
from dass.data.readers.label_columns import label_column, named_times
from dass.data.readers.label_rows import read_body
from dass.data.readers.label_values import FLAGS, flag, flag_columns, is_time
from dass.data.readers.lines import RECOGNITION_HEADER, read_label_lines, unquote
from dass.data.readers.tables import Header, Row, Table
from dass.errors import DassError
from dass.files import TABLE_SUFFIXES, opened_text

_CHUNK, _MAX_LINE, _WIDE_ROW = 2**20, 2**16, 2000


def read_text_labels(path: Path, options: ReadOptions) -> dict[str, Annotation]:
    """Reads a table or, if the file is not one, one label a line."""
    if (found := read_label_table(path, options)) is not None:
        return found
    lines = read_label_lines(path, options.label_column)
    distinct = {name for _, name in lines}
    is_table = len(distinct) == len(lines) > 2 and path.suffix.lower() in TABLE_SUFFIXES
    if 2 * len(distinct) > len(lines):
        # Lines that all differ, and that hold numbers, are not class names.
        cells = [re.split(r"[\s,;|()-]+", name) for name in itertools.islice(distinct, 200)]
        least = 1 if len(lines) > 50 else 2
        timed = [own for own in cells if sum(map(is_time, own)) >= least]
        is_table = is_table or 2 * len(timed) > len(cells)
    if is_table:
        raise DassError(
            f"{path}, line {lines[0][0]}: has no header, and its lines are neither one label a "
            "frame nor times with a label; add a header such as start_frame,end_frame,label"
        )
    return {"": from_frame_labels(path, lines)}


def read_label_table(
    path: Path, options: ReadOptions, is_video: Callable[[str], bool] | None = None
) -> dict[str, Annotation] | None:
    """Returns labels by the names in the table's video column, or under "" if it has none.

    Returns None if the file is not a table. With `is_video`, which tells a video's name from other
    text, it also returns None for a table that names no videos.
    """
    if not _may_be_table(path):
        return None
    if (table := _find_header(path, options)) is None:
        try:
            if (guess := find_headerless(path, options, is_video)) is None:
                return None
        except DassError:
            if is_video:
                return None
            raise
        body, roles = guess
        return None if is_video and roles.video is None else read_body(path, body, roles, options)
    if boris.is_header(table.header):
        return boris.read_export(table, options)
    if via.is_header(table.header):
        return via.read_export(table, options)
    rows = partial(_rows, table, label_column(table.header, options))
    body = Body(table.delimiter, list(itertools.islice(rows(), tables.MAX_HEAD_ROWS)), rows)
    video = label_columns.find_video(table.header, body.head, options, is_video)
    if is_video and video is None:
        return None
    roles = label_columns.named_roles(table.header, body.head, body.rows(), video, options)
    return read_body(path, body, roles, options)


def _may_be_table(path: Path) -> bool:
    """Refuses a file that is far too long or wide before any of it is parsed."""
    lines, tail = 0, ""
    with opened_text(path) as file:
        chunk = file.read(_CHUNK)
        # MS-TCN writes all its labels on one line.
        is_one_line = RECOGNITION_HEADER in chunk[:_MAX_LINE].lower()
        # Most files have one label a line, and need not be split in each way to show it.
        head = chunk[: 2 * _MAX_LINE]
        has_columns = any(each in head for each in tables.DELIMITERS) or (
            " " in head and re.search(r"\d|true|false", head.lower()) is not None
        )
        while chunk:
            if "\0" in chunk:
                raise DassError(f"{path}: not UTF-8 text; save it as UTF-8")
            text = tail + chunk
            windows = range(0, len(text) - _MAX_LINE + 1, _MAX_LINE // 2)
            if not is_one_line and any(text.find("\n", n, n + _MAX_LINE) < 0 for n in windows):
                raise DassError(f"{path}: has a line of more than {_MAX_LINE:,} characters")
            lines += chunk.count(" " if is_one_line else "\n")
            if lines > MAX_FRAMES + tables.MAX_HEAD_ROWS:
                raise DassError(f"{path}: is longer than the limit of {MAX_FRAMES:,} frames")
            tail, chunk = text[-_MAX_LINE:], file.read(_CHUNK)
    return has_columns and not is_one_line


def _find_header(path: Path, options: ReadOptions) -> Table | None:
    """Finds a header with known headings under any delimiter, or else any row that is a header."""
    heads = {each: tables.read_head(path, each) for each in tables.DELIMITERS}
    heads[" "] = list(itertools.islice(spaced_rows(path, _heading_words), 20))
    for is_header in (_is_known, _is_header):
        for delimiter, head in heads.items():
            counts, is_varied = Counter(tuple(row.cells) for row in head), are_varied(head)
            for index, row in enumerate(head):
                # Among lines that repeat, one that recurs or follows a repeat is a class's name.
                if not is_varied and counts[tuple(row.cells)] > 1:
                    break
                # Weighing every row of a very wide table as its header would take minutes.
                if len(row.cells) < 2 or (index > 3 and sum(map(len, row.cells)) > _WIDE_ROW):
                    continue
                below = head[index + 1 :]
                if is_header is _is_header and _is_data(head[index - 1 : index], below):
                    break
                if is_header(header := Header(row), below, options, delimiter):
                    return Table(path, delimiter, head[:index], header)
    return None


def _heading_words(line: str) -> list[str]:
    return line.lstrip("# ").split()


def _rows(table: Table, label: int | None) -> Iterator[Row]:
    """Yields the rows below the header. Between spaces, the label takes the words to spare."""
    width = len(table.header.headings)

    def split(line: str) -> list[str]:
        cells = line.split()
        if label is not None and (spare := len(cells) - width) > 0:
            cells[label : label + spare + 1] = [" ".join(cells[label : label + spare + 1])]
        return list(map(unquote, cells))

    spaced = itertools.islice(spaced_rows(table.path, split), len(table.above) + 1, None)
    for row in spaced if table.delimiter == " " else table.rows():
        # Files that were joined repeat their header. A class that starts with # is refused later.
        is_remark = row.is_comment and not any(map(is_time, row.cells[1:]))
        if row.cells != table.header.row.cells and not is_remark:
            yield row


def _is_data(rows: Sequence[Row], below: Sequence[Row]) -> bool:
    """Whether rows have a time where the rows below have one, and so are not titles."""
    pairs = (zip(a.cells, b.cells, strict=False) for a in rows for b in below[:1])
    return any(is_time(a.strip()) and is_time(b.strip()) for own in pairs for a, b in own)


def _names_first(row: Row) -> bool:
    """Whether no name follows a number. Classes may be numbered, but times are not headings."""
    kinds = [is_time(cell.strip()) for cell in row.cells if cell.strip()]
    return kinds == sorted(kinds) and not is_time(row[0])


def _is_known(header: Header, below: Sequence[Row], options: ReadOptions, delimiter: str) -> bool:
    """Whether the headings name both the labels and their times."""
    if delimiter != " " and (boris.is_header(header) or via.is_header(header)):
        return True
    if header.row.cells == ["", "0"] and below and below[0][0].isdigit():
        return True  # as pandas heads a column without a name
    if label_column(header, options) is None or not (times := named_times(header.headings)):
        return False
    if delimiter == " ":
        # Any sentence can be split at its spaces, so each word must be a heading.
        used = {column for each in times for column in each[:2]} - {None}
        timed = sum(map(is_time, below[0].cells)) if below else 0
        return len(used) + 1 == len(header.headings) and timed >= len(used)
    if times[0].end is not None:
        return True
    is_timed = not below or any(row[times[0].start][:1].isdigit() for row in below)
    return is_timed and _names_first(header.row)


def _is_header(header: Header, below: Sequence[Row], options: ReadOptions, delimiter: str) -> bool:
    """Whether a row of names stands above rows of as many cells, which are of another kind."""
    row, width = header.row, len(header.headings)
    names = [cell for cell in header.headings if cell]
    if not below or len(names) < 1 + bool(row[0]) or not _names_first(row):
        return False
    if delimiter == " " and not all(flag(cell) in FLAGS for cell in below[0].cells[1:]):
        return False
    if Counter(len(each.cells) for each in below).most_common(1)[0][0] != width:
        return False
    if any(map(is_time, row.cells)) and not (
        named_times(header.headings)
        and flag_columns(range(1, width), below) == set(range(1, width))
    ):
        return False
    if any(
        row[c] and row[c] == each[c] and not is_time(row[c]) for c in range(width) for each in below
    ):
        return False
    if label_column(header, options) is not None:
        return not row.is_comment
    if len(flag_columns(range(width), below)) >= max(width - 1, 1) and any(
        flag(cell.strip()) in FLAGS for cell in below[0].cells
    ):
        return delimiter != " " or width > 2 or header.headings[0] in ("frame", "time")
    is_remark = row.is_comment and not named_times(header.headings)
    has_times = any(is_time(cell.strip()) for cell in below[0].cells)
    return delimiter != " " and not is_remark and has_times and are_varied(below)
