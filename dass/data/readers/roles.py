"""Tells what a table's column holds, and parses its cells."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.data.readers import clocks, tables
from dass.data.readers.clocks import DAY, TIME_OF_DAY
from dass.data.readers.tables import MISSING, is_number
from dass.data.readers.timeline import FrameColumn, TimeColumn

_TIME_WORDS = {*clocks.TIME_WORDS, "date"}
_PLACE_WORDS = {*_TIME_WORDS, *clocks.FRAME_WORDS, *clocks.INDEX_WORDS, "unnamed"}
# A longer heading with one of these words names a clock or a counter only if its values agree.
_CLOCK_HINTS = {
    *clocks.TIME_WORDS,
    "stamp",
    "epoch",
    "epoc",
    "clock",
    "uptime",
    "zeit",
    "tiempo",
} - {"t"}
_COUNTER_HINTS = {*clocks.FRAME_WORDS, "sample", "packet", "seq", "sequence"}
# A real sensor may rise evenly over fewer rows than this.
MIN_COUNTED_ROWS = 16
_UNITS = {word: 1 / count for count, words in clocks.UNIT_WORDS.items() for word in words}

Parser = Callable[[list[str]], NDArray[Any]]
FRAME, INDEX, TIME, TEXT, FEATURE = "frame", "index", "time", "text", "feature"


def role_of(heading: str, cells: list[str], given: str | None) -> str:
    """What a column holds, judged by its heading and its first cells."""
    if (filled := list(filter(None, cells))) and all(map(_is_word, filled)):
        return TIME if TIME_OF_DAY.search(filled[0]) else TEXT
    if filled and all(TIME_OF_DAY.fullmatch(cell) for cell in filled):
        return TIME
    numbers = parse_numbers(filled, commas=not any("." in cell for cell in filled))
    is_whole = not (numbers > np.floor(numbers)).any()
    if given:
        return given if is_whole else TIME
    words = set(tables.words(heading)) - clocks.FILLER_WORDS - {"0"}
    names = words - _UNITS.keys()
    if not words or names - _PLACE_WORDS:
        return FEATURE
    # These may also name a temperature, a finger or a measurement, so the values must rise.
    is_doubtful = "min" in words or (
        names <= {"t", "index", "sample", "samples"} and words != {"seconds"}
    )
    if is_doubtful and not ((numbers[1:] > numbers[:-1]).all() and len(filled) == len(cells)):
        return FEATURE
    if names & _TIME_WORDS or words & _UNITS.keys() or not is_whole:
        return TIME
    return FRAME if names & clocks.FRAME_WORDS else INDEX


def may_place_rows(heading: str, first_cell: str, is_first: bool) -> bool:
    """Whether a column of features is worth weighing with `place_by_values`."""
    is_large = (tables.as_number(first_cell) or 0) > clocks.FIRST_UNIX_TIME
    return (
        is_first
        or is_large
        or not (_CLOCK_HINTS | _COUNTER_HINTS).isdisjoint(tables.words(heading))
    )


def place_by_values(
    name: str, has_heading: bool, values: NDArray[np.float64], fps: float | None
) -> FrameColumn | TimeColumn | None:
    """Finds a clock or a counter that has no usual heading. It must rise on nearly every row."""
    if len(values) < MIN_COUNTED_ROWS or not np.isfinite(values).all():
        return None
    words, steps = set(tables.words(name)), np.diff(values)
    if words & _COUNTER_HINTS and values.max() in (2**8 - 1, 2**16 - 1):
        steps %= values.max() + 1
        values = np.append(values[0], values[0] + steps.cumsum())
    if steps.min() < 0 or (steps > 0).mean() < 0.9:
        return None
    if words & _CLOCK_HINTS or values[0] > clocks.FIRST_UNIX_TIME:
        return as_clock(name, [], values)
    # Any other column must keep to a grid, as a distance or a temperature would not.
    places = np.append(0, np.rint(steps / np.median(steps)).cumsum())
    step, is_single = (values[-1] - values[0]) / places[-1], np.diff(places) == 1
    if is_single.mean() < 0.9 or abs(values - values[0] - step * places).max() > step / 3:
        return None
    if step == 1 and (values[0] in (0, 1) or words & _COUNTER_HINTS) and not (values % 1).any():
        return FrameColumn(name, values, of_frames=False)
    fits_rate = fps is not None and step < 1 and abs(step * fps - 1) < 0.01
    looks_timed = values[0] == 0 or (not has_heading and step <= 0.05)
    if fits_rate or (looks_timed and step < 1 and not is_single.all()):
        return TimeColumn(name, values, 1.0)
    return None


def _is_word(cell: str) -> bool:
    is_date = re.match(r"\d{1,4}[-/.:]\d\d?[-/.:]\d", cell) or clocks.has_date(cell)
    return bool(is_date) or not (re.match(r"[-+−.(\s]*\d", cell) or cell.casefold() in MISSING)


def shows_time(cells: list[str]) -> bool:
    """False for a date alone, or for a time such as 10:30, which could be in hours or minutes."""
    if found := _time_of_day(cells):
        by_minute = clocks.has_date(found.string) and len(set(cells)) == len(cells)
        return bool(found[1]) or not found[3].isdigit() or by_minute
    return 2 * sum(map(is_number, cells)) > len(cells) and len(set(cells)) > 1


def _time_of_day(cells: list[str]) -> re.Match[str] | None:
    return next(filter(None, map(TIME_OF_DAY.search, cells)), None)


def time_parser(sample: list[str], delimiter: str) -> Parser:
    if _time_of_day(sample):
        calendar = clocks.Calendar()
        return lambda cells: np.array([_seconds(calendar, cell.strip()) for cell in cells])
    return functools.partial(parse_numbers, commas=tables.has_decimal_commas(sample, delimiter))


def shared_texts(cells: list[str]) -> NDArray[np.object_]:
    """Equal cells share one string, so that a long column takes little memory."""
    return np.array(list(map(sys.intern, map(str.strip, cells))), object)


def as_clock(name: str, sample: list[str], seconds: NDArray[np.float64]) -> TimeColumn:
    if not (found := _time_of_day(sample)):
        unit = next((_UNITS[word] for word in tables.words(name) if word in _UNITS), None)
        return TimeColumn(name, seconds, unit)
    if seconds[known := np.isfinite(seconds)].max(initial=0) < DAY:
        # A time of day starts again at midnight, and one without hours every hour.
        cycle = DAY if found[1] else 3600
        seconds[known] += cycle * np.append(0, np.diff(seconds[known]) < -cycle / 2).cumsum()
    return TimeColumn(name, seconds, 1.0)


def _seconds(calendar: clocks.Calendar, cell: str) -> float:
    if (seconds := calendar.seconds(cell)) is None:
        return np.nan if cell.casefold() in MISSING else np.inf
    return seconds


def parse_numbers(cells: list[str], commas: bool) -> NDArray[np.float64]:
    """NaN stands for a missing value, and infinity for any other text."""
    if commas:
        # With decimal commas, a point separates thousands. Make such a cell fail to parse.
        cells = [cell.replace(".", "?").replace(",", ".") for cell in cells]
    try:
        return np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        return np.array([_number_or_gap(cell) for cell in cells])


def _number_or_gap(cell: str) -> float:
    try:
        return float(cell.replace("−", "-"))
    except ValueError:
        return np.nan if cell.strip().casefold() in MISSING else np.inf
