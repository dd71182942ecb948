"""What a label table's columns hold, judged by their values alone."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dass.data.readers import tables
from dass.data.readers.tables import Row

# What a cell in a column of one class may hold. None means that the frame is not annotated.
FLAGS: dict[str, bool | None] = {
    **dict.fromkeys(("", "0", "false"), False),
    **dict.fromkeys(("1", "true"), True),
    **dict.fromkeys(("-1", "nan", "na", "?"), None),
}
TIME = r"\d{1,19}(?::\d\d?){0,2}(?:[.,]\d+)?(?:[eE][-+]?\d{1,2})?|\.\d+"
_TIME = re.compile(TIME)


class Times(NamedTuple):
    """The columns that place rows in time. Without an end, a row has only one time."""

    start: int
    end: int | None = None
    end_is_duration: bool = False
    units: str | None = None
    divisor: float = 1
    # Whether the heading says that each row starts something.
    are_starts: bool = False
    # Whether the columns were found by their values.
    is_guess: bool = False
    # Whether its scale is in doubt: an index may count only rows, and "time" names no unit.
    is_vague: bool = False


def is_time(cell: str) -> bool:
    return _TIME.fullmatch(cell) is not None


def flag(cell: str) -> str:
    """Normalises a cell for `FLAGS`."""
    if cell in FLAGS or (number := tables.as_number(cell)) is None:
        return cell.lower()
    return f"{number:.17g}"


def times_in(head: Sequence[Row], column: int) -> list[float] | None:
    """Returns a column's times, unless it is not one of times. A few cells may be faulty."""
    if sum(is_time(row[column]) for row in head) <= 0.6 * len(head):
        return None
    cells = (row[column] if is_time(row[column]) else "0" for row in head)
    parts = (reversed(cell.replace(",", ".").split(":")) for cell in cells)
    return [sum(float(part) * 60**power for power, part in enumerate(own)) for own in parts]


def _tidiness(starts: Sequence[float], ends: Sequence[float]) -> float:
    """How much two columns look like segments: 0 if they cannot be, and 2 if none overlap."""
    pairs = sorted(zip(starts, ends, strict=True))
    if sum(start <= end for start, end in pairs) <= 0.7 * len(pairs):
        return 0
    clear = sum(a[1] <= b[0] and a[0] < b[0] for a, b in itertools.pairwise(pairs))
    return 1 + (clear + 1) / len(pairs)


def guess_times(
    head: Sequence[Row], columns: Sequence[int], spare: int
) -> tuple[Times, set[int]] | None:
    """Finds times among `columns` by their values, and leaves at least `spare` of the columns.

    Also returns all the columns that they take, with those that only restate them.
    """
    values = {c: found for c in columns if (found := times_in(head, c)) is not None}
    used: set[int] = set()
    if len(values) >= 4:
        # ELAN writes each time in up to three forms, side by side.
        for mark in (":", ".", ","):
            own = [c for c in values if all(mark in row[c] for row in head)]
            forms = own[1] - own[0] if len(own) in (2, 3) else 0
            if forms > 1 and (used := set(range(own[0], own[-1] + forms))) <= set(values):
                values = {c: values[c] for c in own}
                break
            used = set()
    order = list(values)
    triples = zip(order, order[1:], order[2:], strict=False)
    for a, b, c in triples if len(columns) >= 3 + spare else ():
        for end, duration in ((b, c), (c, b)):
            sums = zip(values[a], values[duration], values[end], strict=True)
            if all(abs(start + length - stop) < 0.0025 for start, length, stop in sums):
                return Times(a, end, is_guess=True), used | {a, b, c}
    scores = {(a, b): _tidiness(values[a], values[b]) for a, b in itertools.pairwise(order)}
    if any(scores.values()) and len(columns) >= 2 + spare:
        a, b = max(scores, key=scores.__getitem__)
        if scores[a, b] > 1.5 or not counts_rows(head, a):
            return Times(a, b, is_guess=True), used | {a, b}
    if order and len(columns) > spare and len(set(values[order[0]])) > 0.3 * len(head):
        return Times(order[0], is_guess=True), {order[0]}
    return None


def counts_rows(head: Sequence[Row], column: int) -> bool:
    """Whether a column mostly goes up by one from row to row."""
    steps = [b - a for a, b in itertools.pairwise(times_in(head, column) or [])]
    return len(steps) > 1 and steps.count(1) > 0.7 * len(steps)


def has_fractions(head: Sequence[Row], column: int) -> bool:
    numbers = [tables.as_number(row[column]) for row in head if row[column]]
    return None not in numbers and any(number % 1 for number in numbers if number)


def video_column(
    head: Sequence[Row], columns: Iterable[int], is_video: Callable[[str], bool] | None
) -> int | None:
    """Returns the first of `columns` that names a video. A number could be anything."""
    for column in columns if is_video else ():
        cells = {row[column] for row in head if row[column] and not is_time(row[column])}
        if is_video and any(map(is_video, cells)):
            return column
    return None


def flag_columns(columns: Iterable[int], rows: Iterable[Row]) -> set[int]:
    """Returns the columns that hold only 0 and 1."""
    found, count = set(columns), 0
    for row in rows:
        found -= {c for c in found if row[c] not in FLAGS and flag(row[c]) not in FLAGS}
        count += 1
        if not found:
            break
    return found if count else set()


def is_ordered(head: Sequence[Row], times: Times) -> bool:
    """Whether guessed columns hold segments or rising times, as measurements would not."""
    starts = times_in(head, times.start) or []
    if times.end is not None:
        return _tidiness(starts, times_in(head, times.end) or []) > 1.5
    return all(a < b for a, b in itertools.pairwise(starts))


def holds_names(head: Sequence[Row], column: int) -> bool:
    """Whether a column holds text, or class numbers, which recur."""
    cells = [row[column] for row in head if row[column]]
    if not all(map(tables.is_number, cells)):
        return True
    return not has_fractions(head, column) and len(set(cells)) < len(cells)
