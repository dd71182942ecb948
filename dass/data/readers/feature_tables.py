"""Features in a text file: a sensor's table, tracked poses, or bare numbers."""

import functools
import itertools
import re
import statistics
from array import array
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.data import limits
from dass.data.options import ReadOptions
from dass.data.readers import tables
from dass.data.readers.arrays import StoredArray
from dass.data.readers.number_tables import ANIMAL_NAMES, NumberTable, place_rows
from dass.data.readers.roles import (
    FEATURE,
    FRAME,
    INDEX,
    TEXT,
    TIME,
    Parser,
    as_clock,
    may_place_rows,
    parse_numbers,
    place_by_values,
    role_of,
    shared_texts,
    shows_time,
    time_parser,
)
from dass.data.readers.tables import MISSING, Row, is_number, matches_any
from dass.data.readers.timeline import FrameColumn
from dass.errors import DassError

_POSE_ROWS = ("scorer", "individuals", "bodyparts", "coords")
_ROWS_AT_ONCE, _CELLS_AT_ONCE, _MAX_CLOCKS = 512, 2**17, 16


def read_feature_table(path: Path, options: ReadOptions) -> StoredArray:
    delimiter, head, numeric = _choose_delimiter(path)
    start = next((index for index, row in enumerate(head) if _is_data(row, numeric)), None)
    if start is None:
        raise DassError(f"{path}: has no rows of numbers")
    if start + 1 < len(head) and _is_numbered_header(head[start], head[start + 1]):
        start += 1
    elif start > 1 and _is_spoilt_row(head[start - 1], head[start - 2], numeric):
        start -= 1
    body = head[start:]
    width = statistics.mode(len(row.cells) for row in body)
    headings, first_role = _headings(head[:start], numeric, width)
    names = [heading or f"column {column + 1}" for column, heading in enumerate(headings)]

    roles, samples = {}, {c: [row[c] for row in body] for c in range(width)}
    for column, cells in samples.items():
        if headings[column] or any(cells):
            role = role_of(headings[column], cells, first_role if column == 0 else None)
            is_chosen = role != TEXT and names[column] in (options.keep_columns or ())
            roles[column] = FEATURE if is_chosen else role
    kept = [column for column, role in roles.items() if role == FEATURE]
    left_out = [names[column] for column, role in roles.items() if role != FEATURE]
    if not kept:
        raise DassError(f"{path}: has no feature columns, only {', '.join(left_out)}")
    commas = tables.has_decimal_commas([row[c] for row in body for c in kept[:64]], delimiter)

    usable = dict.fromkeys(c for c in roles if not matches_any(names[c], options.drop_columns))
    counters = [c for role in (FRAME, INDEX) for c in usable if roles[c] == role][:1]
    clocks = [c for c in usable if roles[c] == TIME and shows_time(samples[c])]
    clocks = sorted(clocks, key=lambda column: -len(set(samples[column])))[:1]
    identities = [
        c for c in usable if roles[c] == TEXT or " ".join(tables.words(names[c])) in ANIMAL_NAMES
    ]
    parsers = {column: time_parser(samples[column], delimiter) for column in clocks}
    parsers |= {column: functools.partial(parse_numbers, commas=commas) for column in counters}
    parsers |= dict.fromkeys(identities if parsers else (), shared_texts)
    # A run's columns and those that --column names are features, and place nothing.
    unnamed = [
        c
        for c in kept
        if c in usable
        and may_place_rows(headings[c], samples[c][0], c == 0)
        and names[c] not in (options.keep_columns or ())
        and c not in parsers
    ][:_MAX_CLOCKS]
    parsers |= dict.fromkeys(unnamed, functools.partial(parse_numbers, commas=commas))
    after = head[start - 1].line if start else 0
    table, parsed = _read_body(path, delimiter, after, width, kept, commas, parsers)
    table.names, table.left_out = [names[column] for column in kept], left_out
    table.has_names = not all(headings[c].isdigit() or not headings[c] for c in kept)
    table.identities = {names[c]: parsed[c].tolist() for c in identities if c in parsed}
    for column in counters:
        # DeepLabCut and SLEAP count from 0.
        table.is_poses = first_role == FRAME or names[column] == "frame_idx"
        table.counter = FrameColumn(
            names[column], parsed[column], roles[column] == FRAME, table.is_poses
        )
    for column in clocks:
        table.clock = as_clock(names[column], samples[column], parsed[column])
    for column in unnamed:
        if found := place_by_values(
            names[column], bool(headings[column]), parsed[column], options.fps
        ):
            table.guesses[kept.index(column)] = found
    return place_rows(table, options)


def _choose_delimiter(path: Path) -> tuple[str, list[Row], list[int]]:
    """Finds the first delimiter that splits the last rows of the file's head into numbers.

    Returns the delimiter, the head's rows, and the columns that hold numbers.
    """
    single = None
    for delimiter in (*tables.DELIMITERS, " "):
        head = tables.read_head(path, delimiter, limits.MAX_UNMAPPED_BYTES)
        last = head[-max(1, min(20, len(head) // 2)) :]
        width = statistics.mode([len(row.cells) for row in last] or [0])
        numeric = [c for c in range(width) if any(is_number(row[c]) for row in last)]
        if numeric and width > 1:
            return delimiter, head, numeric
        single = single or (numeric and (delimiter, head, numeric))
    if not single:
        # This names a line that is too long, which the lenient reading passes over.
        next(tables.read_rows(path, ",", limits.MAX_UNMAPPED_BYTES), None)
        raise DassError(f"{path}: has no rows of numbers")
    return single


def _is_data(row: Row, numeric: list[int]) -> bool:
    """Whether the row is data. One with a bad cell is, so it is reported and not skipped."""
    numbers = sum(is_number(row[column]) for column in numeric)
    marked = sum(row[column].casefold() in MISSING - {""} for column in numeric)
    # DeepLabCut's body parts may be called 1, 2 and 3.
    is_whole = (
        len(row.cells) > numeric[-1] and not row.is_comment and row[0].casefold() not in _POSE_ROWS
    )
    only_gaps = numbers > 0 and all(is_number(cell) or not cell.strip() for cell in row.cells)
    return is_whole and (2 * (numbers + marked) > len(numeric) or only_gaps)


def _is_spoilt_row(row: Row, above: Row, numeric: list[int]) -> bool:
    """Whether the row is data with bad cells: it has some numbers, and a header is above it."""
    is_header = all(above[c] and not is_number(above[c]) for c in numeric)
    has_numbers = any(is_number(row[c]) for c in numeric) and len(row.cells) > numeric[-1]
    return is_header and has_numbers and row[0].casefold() not in _POSE_ROWS and row[0] != ""


def _is_numbered_header(row: Row, following: Row) -> bool:
    """Whether the row is the header 0, 1, 2, … that pandas writes above unnamed columns."""
    cells = row.cells[1:] if row[0] == "" else row.cells
    counts = len(cells) > 1 and cells == [str(index) for index in range(len(cells))]
    return counts and (row[0] == "" or not all(cell.isdigit() for cell in following.cells))


def _headings(above: list[Row], numeric: list[int], width: int) -> tuple[list[str], str | None]:
    """Each column's heading or "", and the first column's role if the header shows it."""
    poses = [row for row in above if row[0].casefold() in _POSE_ROWS]
    if len(poses) >= 3:
        # Leave out the scorer row, because the scorer's name changes with each network.
        return [
            "",
            *(" ".join(row[c] for row in poses[1:]).strip() for c in range(1, width)),
        ], FRAME
    # NumPy puts "# " before the header, which is a cell of its own between spaces.
    above = [
        replace(r, cells=r.cells[1:]) if r[0] == "#" and len(r.cells) > width else r for r in above
    ]
    headers = [row for row in above if all(row[c] for c in numeric if c > 0)]
    # Prefer a row without repeats: a row of units below the names usually has some.
    distinct = [row for row in headers if len({row[c] for c in numeric}) == len(numeric)]
    if not headers:
        return [""] * width, None
    header = (distinct or headers)[-1]
    names = [header[column].removeprefix("#").strip() for column in range(width)]
    return names, INDEX if names[0] == "" and width > 1 else None


def _read_body(
    path: Path,
    delimiter: str,
    after_line: int,
    width: int,
    kept: list[int],
    commas: bool,
    parsers: dict[int, Parser],
) -> tuple[NumberTable, dict[int, NDArray[Any]]]:
    """Reads the `kept` columns as features, and each one that has a parser with that parser."""
    every = tables.read_rows(path, delimiter, limits.MAX_UNMAPPED_BYTES, with_empty=True)
    rows = itertools.dropwhile(lambda row: row.line <= after_line, every)
    blocks, lines, empty_lines, faults = [], array("q"), array("q"), dict[int, str]()
    parts: dict[int, list[NDArray[Any]]] = {column: [] for column in parsers}
    while block := list(
        itertools.islice(rows, max(1, min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // width)))
    ):
        if odd := [row for row in block if len(row.cells) != width]:
            empty_lines.extend(row.line for row in odd if not row.cells)
            block = [row for row in block if row.cells]
        for row in (row for row in odd if row.cells):
            if len(row.cells) <= kept[-1] or any(map(str.strip, row.cells[width:])):
                raise DassError(
                    f"{row.location}: has {len(row.cells)} cells, but other rows have {width}"
                )
            row.cells = [row[column] for column in range(width)]
        cells = list(itertools.chain.from_iterable(row.cells for row in block))
        by_column = list(itertools.chain.from_iterable(cells[column::width] for column in kept))
        with np.errstate(over="ignore"):
            values = parse_numbers(by_column, commas).astype(np.float32).reshape(len(kept), -1).T
        for index in set(np.flatnonzero(np.isinf(values).any(0)).tolist()) - faults.keys():
            faults[index] = _fault(block[int(np.isinf(values[:, index]).argmax())], kept[index])
        blocks.append(np.ascontiguousarray(values))
        lines.extend(row.line for row in block)
        for column, parse in parsers.items():
            parts[column].append(parse(cells[column::width]))
        limits.check_extent((len(lines) + len(empty_lines), len(kept)), path)
    empty_before = np.searchsorted(empty_lines, lines)
    # An empty row after every row is spacing, as some programs write it.
    steps = np.diff(empty_before)
    is_spaced = len(steps) > 1 and 0 < steps.min() == steps.max()
    table = NumberTable(path, [], np.concatenate(blocks), lines=np.array(lines), faults=faults)
    table.places, table.empty_before = [c + 1 for c in kept], None if is_spaced else empty_before
    return table, {column: np.concatenate(own) for column, own in parts.items()}


def _fault(row: Row, column: int) -> str:
    has_thousands = re.fullmatch(r"-?[1-9]\d{0,2}([,.\s']\d{3})+([,.]\d+)?", row[column])
    advice = "; save numbers without thousands separators" if has_thousands else ""
    return (
        f"{row.location}, column {column + 1}: expected a number, not {row[column][:40]!r}{advice}"
    )
