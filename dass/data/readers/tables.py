"""Rows, headers and numbers of tables, as programs and spreadsheets save them."""

import csv
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TextIO, TypeVar

from dass.data.readers.clocks import TIME_OF_DAY, seconds_of_day
from dass.errors import DassError
from dass.files import opened_text

DELIMITERS = ("\t", ";", ",", "|")
# The header is looked for in this many rows.
MAX_HEAD_ROWS, _MAX_HEAD_CELLS = 200, 2**21
LABEL_HEADINGS = (
    *("label", "labels", "class", "action", "activity", "behavior", "behaviour", "phase"),
    *("gesture", "step", "annotation", "event", "trial type", "class name", "action label", "name"),
)
MISSING = {"", "na", "n/a", "nan", "null", "none", "#n/a"}
# No line may be longer, so a file without line ends cannot fill the memory.
MAX_LINE_LENGTH = 2**24
# With a wrong delimiter a whole row is one cell, which can exceed csv's default limit.
csv.field_size_limit(MAX_LINE_LENGTH)

T = TypeVar("T")


@dataclass(slots=True)
class Row:
    """A row of a table. Indexing gives a stripped cell, or "" past the end of the row."""

    path: Path
    line: int
    cells: list[str]

    def __getitem__(self, column: int) -> str:
        return self.cells[column].strip() if column < len(self.cells) else ""

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line}"

    @property
    def is_comment(self) -> bool:
        """Whether the row starts with #, other than with a spreadsheet's error such as #REF!."""
        return self[0].startswith("#") and not re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", self[0])


def read_rows(
    path: Path,
    delimiter: str,
    largest: int | None = None,
    strict: bool = True,
    with_empty: bool = False,
) -> Iterator[Row]:
    """Yields the rows that are not empty.

    `largest` limits the file's size in bytes. `strict` refuses an unclosed quote, which would
    swallow the rows after it, and a line past the limit. `with_empty` yields a row without cells
    for a line such as ",," or '""', but never for a blank line.
    """

    line, text = 1, ""

    def lines(file: TextIO) -> Iterator[str]:
        nonlocal text
        while text := file.readline(MAX_LINE_LENGTH):
            if "\0" in text:
                raise DassError(f"{path}, line {line}: holds zero bytes, so is not UTF-8 text")
            if len(text) == MAX_LINE_LENGTH:
                if strict:
                    raise DassError(f"{path}, line {line}: is longer than the limit of 16 MB")
                return
            # WISDM ends each row of its comma-separated files with a semicolon.
            yield text[:-2] + "\n" if delimiter == "," and text.endswith(";\n") else text

    with opened_text(path, largest) as file:
        reader = csv.reader(lines(file), delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield Row(path, line, cells)
                elif with_empty and (len(cells) > 1 or '"' in text):
                    yield Row(path, line, [])
                line = reader.line_num + 1
        except csv.Error as error:
            raise DassError(f"{path}, line {line}: a quote is out of place ({error})") from error


def read_head(path: Path, delimiter: str, largest: int | None = None) -> list[Row]:
    """Reads the first rows leniently, because the delimiter may be the wrong one."""
    head, size = [], 0
    for row in itertools.islice(read_rows(path, delimiter, largest, strict=False), MAX_HEAD_ROWS):
        head.append(row)
        if (size := size + len(row.cells) + len(row.cells[0]) // 8) > _MAX_HEAD_CELLS:
            break
    return head


def words(heading: str) -> tuple[str, ...]:
    """Splits a heading into words: "Start (s)", "start_s" and "startS" give ("start", "s")."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading)
    return tuple(re.findall(r"[^\W_]+", spaced.casefold()))


def matches_any(heading: str, patterns: Sequence[str] | None) -> bool:
    """Whether a heading has the words of one of the names, or fits a pattern such as acc_*."""
    return any(
        fnmatchcase(heading.casefold(), pattern.casefold().replace("[", "[[]"))
        if set(pattern) & set("*?")
        else words(heading) == words(pattern)
        for pattern in patterns or ()
    )


class Header:
    """A row read as headings, each normalised to lower-case words."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.headings = [" ".join(words(cell)) for cell in row.cells]

    def find(self, *names: str) -> int | None:
        """Returns the column of the first of `names` that the header has."""
        return next((self.headings.index(name) for name in names if name in self.headings), None)


@dataclass(frozen=True)
class Table:
    """A file whose delimiter and header are known."""

    path: Path
    delimiter: str
    above: list[Row]  # the rows before the header
    header: Header

    def rows(self) -> Iterator[Row]:
        """Yields the rows below the header."""
        return itertools.islice(read_rows(self.path, self.delimiter), len(self.above) + 1, None)


def find_table(path: Path, match: Callable[[Header], T | None]) -> tuple[Table, T] | None:
    """Finds the header: the first row, under any delimiter, for which `match` is not None."""
    for delimiter in DELIMITERS:
        head = read_head(path, delimiter)
        for index, header in enumerate(map(Header, head)):
            if (columns := match(header)) is not None:
                return Table(path, delimiter, head[:index], header), columns
    return None


def as_number(cell: str) -> float | None:
    try:
        number = float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return None if math.isnan(number) else number


def is_number(cell: str) -> bool:
    return as_number(cell) is not None


def has_decimal_commas(cells: Sequence[str], delimiter: str) -> bool:
    """Whether commas in these numbers are decimal marks, and not thousands separators."""
    numbers = [cell for cell in cells if is_number(cell.replace(":", ""))]
    commas = [cell for cell in numbers if "," in cell]
    if not commas or any("." in cell for cell in numbers):
        return False
    return delimiter == ";" or any(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", c) for c in commas)


def parse_time(cell: str, decimal_commas: bool, where: str) -> float:
    """Parses a non-negative number, or a clock time of the form [hours:]minutes:seconds."""
    text = cell.replace(",", ".") if decimal_commas else cell
    if "," not in text and (clock := TIME_OF_DAY.fullmatch(text)):
        return seconds_of_day(clock)
    if "," in text or "−" in text or not is_number(text) or not 0 <= float(text) < math.inf:
        raise DassError(f"{where}: expected a time or a frame of 0 or more, not {cell[:40]!r}")
    return float(text)
