"""Features in a CSV file: a sensor's table, DeepLabCut's poses, or bare numbers."""

import itertools
import re
import statistics
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dass.data import limits
from dass.data.options import ReadOptions
from dass.data.readers import tables
from dass.data.readers.arrays import StoredArray
from dass.data.readers.tables import LABEL_HEADINGS, MISSING, Row, is_number
from dass.errors import DassError

# Columns with these names are left out: they would leak a frame's position or its label.
_TIME_WORDS = {"time", "timestamp", "timestamps", "t", "frame", "frames", "index", "idx", "sample"}
_TIME_WORDS |= {"date", "datetime", "seconds", "unnamed", "elapsed"}
_IGNORED_WORDS = {
    "s",
    "sec",
    "ms",
    "us",
    "ns",
    "no",
    "number",
    "num",
    "id",
    "0",
    "stamp",
    "utc",
    "unix",
}
_LABEL_NAMES = {*LABEL_HEADINGS, "subject", "participant", "user", "video", "target"}
_LABEL_NAMES -= {"phase", "step"}
_POSE_ROWS = ("scorer", "individuals", "bodyparts", "coords")
_ROWS_AT_ONCE = 2048


def read_feature_table(path: Path, options: ReadOptions) -> StoredArray:
    delimiter, head, numeric = _choose_delimiter(path)
    start = next((index for index, row in enumerate(head) if _is_data(row, numeric)), None)
    if start is None:
        raise DassError(f"{path}: has no rows of numbers")
    if start + 1 < len(head) and _is_numbered_header(head[start], head[start + 1]):
        start += 1
    body = head[start:]
    width = statistics.mode(len(row.cells) for row in body)
    names, first_is_index = _names(head[:start], numeric, width)

    kept, left_out = [], []
    for column in range(width):
        cells, name = [row[column] for row in body], names[column] if names else ""
        if not name and not any(cells):
            continue
        is_text = any(cells) and all(_is_word(cell) for cell in cells if cell)
        if is_text or (column == 0 and first_is_index) or _is_time_or_label(name, cells):
            left_out.append(name or f"column {column + 1}")
        else:
            kept.append(column)
    if not kept:
        raise DassError(f"{path}: has no feature columns, only {', '.join(left_out)}")
    commas = tables.has_decimal_commas([row[c] for row in body for c in kept[:64]], delimiter)

    rows = itertools.islice(
        tables.read_rows(path, delimiter, limits.MAX_UNMAPPED_BYTES), start, None
    )
    blocks = []
    while block := list(itertools.islice(rows, max(1, min(_ROWS_AT_ONCE, 2**19 // width)))):
        blocks.append(_numbers(block, kept, width, commas, options.fill_gaps))
    is_named = names is not None and not all(names[column].isdigit() for column in kept)
    columns = [names[column] for column in kept] if names and is_named else None
    return StoredArray(np.concatenate(blocks), columns, left_out)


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
        raise DassError(f"{path}: has no rows of numbers")
    return single


def _is_data(row: Row, numeric: list[int]) -> bool:
    """Whether the row is data. One with a bad cell is, so it is reported and not skipped."""
    numbers = sum(is_number(row[column]) for column in numeric)
    marked = sum(row[column].casefold() in MISSING - {""} for column in numeric)
    # A spreadsheet's error values, such as #DIV/0!, start with # but are not comments.
    is_comment = re.match(r"#(?!N/A$|[A-Z/0]+[!?]$)", row[0])
    is_whole = len(row.cells) > numeric[-1] and not is_comment
    only_gaps = numbers > 0 and all(is_number(cell) or not cell.strip() for cell in row.cells)
    return is_whole and (2 * (numbers + marked) > len(numeric) or only_gaps)


def _is_numbered_header(row: Row, following: Row) -> bool:
    """Whether the row is the header 0, 1, 2, … that pandas writes above unnamed columns."""
    cells = row.cells[1:] if row[0] == "" else row.cells
    counts = len(cells) > 1 and cells == [str(index) for index in range(len(cells))]
    return counts and (row[0] == "" or not all(cell.isdigit() for cell in following.cells))


def _names(above: list[Row], numeric: list[int], width: int) -> tuple[list[str] | None, bool]:
    """Returns the column names, if there are any, and whether the first column is a row index."""
    poses = [row for row in above if row[0].casefold() in _POSE_ROWS]
    if len(poses) >= 3:
        # Leave out the scorer row, because the scorer's name changes with each network.
        return [" ".join(row[c] for row in poses[1:]).strip() for c in range(width)], True
    headers = [row for row in above if all(row[c] for c in numeric if c > 0)]
    # Prefer a row without repeats: a row of units below the names usually has some.
    distinct = [row for row in headers if len({row[c] for c in numeric}) == len(numeric)]
    if not headers:
        return None, False
    header = (distinct or headers)[-1]
    names = [header[column].removeprefix("#").strip() for column in range(width)]
    return names, names[0] == "" and width > 1


def _is_word(cell: str) -> bool:
    is_date = re.match(r"\d{1,4}[-/.:]\d\d?[-/.:]\d", cell)
    return bool(is_date) or not (re.match(r"[-+−.(\s]*\d", cell) or cell.casefold() in MISSING)


def _is_time_or_label(name: str, cells: list[str]) -> bool:
    parts = [word for word in tables.words(name) if word not in _IGNORED_WORDS]
    if parts in (["t"], ["index"], ["sample"]):
        # These may also name a temperature, a finger or a measurement, so the values must increase.
        numbers = [
            float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"\d+([.,]\d+)?", cell)
        ]
        return len(numbers) == len(cells) and all(a < b for a, b in itertools.pairwise(numbers))
    return bool(parts) and (set(parts) <= _TIME_WORDS or " ".join(parts) in _LABEL_NAMES)


def _numbers(
    rows: list[Row], kept: list[int], width: int, commas: bool, allow_gaps: bool
) -> NDArray[np.float32]:
    for row in rows:
        if len(row.cells) <= kept[-1] or any(map(str.strip, row.cells[width:])):
            raise DassError(
                f"{row.location}: has {len(row.cells)} cells, but other rows have {width}"
            )
    cells = [row.cells[column] for row in rows for column in kept]
    if commas:
        # With decimal commas, a point separates thousands. Make such a cell fail to parse.
        cells = [cell.replace(".", "?").replace(",", ".") for cell in cells]
    try:
        values = np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        values = np.array([_number_or_gap(cell) for cell in cells])
    with np.errstate(over="ignore"):
        block = values.astype(np.float32)
    bad = np.isinf(block) if allow_gaps else ~np.isfinite(block)
    if bad.any():
        index = int(bad.argmax())
        row, column = rows[index // len(kept)], kept[index % len(kept)]
        cause = f"expected a number, not {row[column][:40]!r}"
        if re.fullmatch(r"-?[1-9]\d{0,2}([,.\s']\d{3})+([,.]\d+)?", row[column]):
            cause += "; save numbers without thousands separators"
        if np.isnan(block[index]):
            cause = "the value is missing (NaN); --fill-gaps interpolates such values"
        raise DassError(f"{row.location}, column {column + 1}: {cause}")
    return block.reshape(len(rows), len(kept))


def _number_or_gap(cell: str) -> float:
    """Returns the number, NaN for a missing value, or infinity for any other text."""
    try:
        return float(cell.replace("−", "-"))
    except ValueError:
        return np.nan if cell.strip().casefold() in MISSING else np.inf
