"""Tells what a table's column holds, and parses its cells."""

import functools
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.data.readers import tables
from dass.data.readers.tables import MISSING, is_number
from dass.data.readers.timeline import TimeColumn

_TIME_WORDS = {"time", "timestamp", "timestamps", "t", "date", "datetime", "elapsed"}
_FRAME_WORDS = {"frame", "frames"}
_INDEX_WORDS = {"index", "idx", "sample", "unnamed"}
_FILLER_WORDS = {"no", "number", "num", "nr", "id", "0", "stamp", "utc", "unix", "epoch", "in"}
# Each unit's length in seconds.
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "μs", "usec", "micros", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), 1e-9),
    **{"minutes": 60.0, "hours": 3600.0},
}
_TIME_OF_DAY = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)(?: ?([AaPp])[Mm])?")

Parser = Callable[[list[str]], NDArray[Any]]
FRAME, INDEX, TIME, TEXT, FEATURE = "frame", "index", "time", "text", "feature"


def role_of(heading: str, cells: list[str], given: str | None) -> str:
    """What a column holds, judged by its heading and its first cells."""
    if (filled := list(filter(None, cells))) and all(map(_is_word, filled)):
        return TIME if _TIME_OF_DAY.search(filled[0]) else TEXT
    if filled and all(_TIME_OF_DAY.fullmatch(cell) for cell in filled):
        return TIME
    numbers = parse_numbers(filled, commas=not any("." in cell for cell in filled))
    is_whole = not (numbers > np.floor(numbers)).any()
    if given:
        return given if is_whole else TIME
    words = set(tables.words(heading)) - _FILLER_WORDS
    names = words - _UNITS.keys()
    if not words or names - _TIME_WORDS - _FRAME_WORDS - _INDEX_WORDS:
        return FEATURE
    # These may also name a temperature, a finger or a measurement, so the values must rise.
    is_doubtful = names in ({"t"}, {"index"}, {"sample"}, set()) and words != {"seconds"}
    if is_doubtful and not ((np.diff(numbers) > 0).all() and len(filled) == len(cells)):
        return FEATURE
    if names & _TIME_WORDS or words & _UNITS.keys() or not is_whole:
        return TIME
    return FRAME if names & _FRAME_WORDS else INDEX


def _is_word(cell: str) -> bool:
    is_date = re.match(r"\d{1,4}[-/.:]\d\d?[-/.:]\d", cell)
    return bool(is_date) or not (re.match(r"[-+−.(\s]*\d", cell) or cell.casefold() in MISSING)


def shows_time(cells: list[str]) -> bool:
    """False for a date alone, or for a time such as 10:30, which could be in hours or minutes."""
    if found := _time_of_day(cells):
        return bool(found[1]) or not found[3].isdigit()
    return 2 * sum(map(is_number, cells)) > len(cells) and len(set(cells)) > 1


def _time_of_day(cells: list[str]) -> re.Match[str] | None:
    return next(filter(None, map(_TIME_OF_DAY.search, cells)), None)


def time_parser(sample: list[str], delimiter: str) -> Parser:
    if _time_of_day(sample):
        return lambda cells: np.array([_seconds(cell.strip()) for cell in cells])
    return functools.partial(parse_numbers, commas=tables.has_decimal_commas(sample, delimiter))


def shared_texts(cells: list[str]) -> NDArray[np.object_]:
    """Equal cells share one string, so that a long column takes little memory."""
    return np.array(list(map(sys.intern, map(str.strip, cells))), object)


def as_clock(name: str, sample: list[str], seconds: NDArray[np.float64]) -> TimeColumn:
    if not (found := _time_of_day(sample)):
        unit = next((_UNITS[word] for word in tables.words(name) if word in _UNITS), None)
        return TimeColumn(name, seconds, unit)
    if seconds[known := np.isfinite(seconds)].max() < 86_400:
        # A time of day starts again at midnight, and one without hours every hour.
        cycle = 86_400 if found[1] else 3600
        seconds[known] += cycle * np.append(0, np.diff(seconds[known]) < -cycle / 2).cumsum()
    return TimeColumn(name, seconds, 1.0)


def _seconds(cell: str) -> float:
    """An ISO date and time as Unix time, or else any time of day as seconds since midnight."""
    if cell[4:5] == "-":
        with suppress(ValueError):
            moment = datetime.fromisoformat(cell)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if (found := _TIME_OF_DAY.search(cell)) is None:
        return np.nan if cell.casefold() in MISSING else np.inf
    hours = int(found[1] or 0)
    if found[4]:
        hours = hours % 12 + 12 * (found[4] in "Pp")
    return 3600 * hours + 60 * int(found[2]) + float(found[3].replace(",", "."))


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
