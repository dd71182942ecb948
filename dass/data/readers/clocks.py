"""The words that head columns of frames and times, and the ways in which times are written."""

import re
from contextlib import suppress
from datetime import UTC, datetime

DAY = 86_400
FRAME_WORDS = {"frame", "frames"}
INDEX_WORDS = {"index", "idx", "sample", "samples"}
TIME_WORDS = {"time", "timestamp", "timestamps", "t", "datetime", "elapsed"}
FILLER_WORDS = {"no", "number", "num", "nr", "id", "in", "stamp", "utc", "unix", "epoch"}
# The words for each unit, by how many of it make a second.
UNIT_WORDS: dict[float, set[str]] = {
    1: {"s", "sec", "secs", "second", "seconds"},
    1e3: {"ms", "msec", "millis", "milliseconds"},
    1e6: {"us", "μs", "usec", "micros", "microseconds"},
    1e9: {"ns", "nanos", "nanoseconds"},
    1 / 60: {"min", "mins", "minutes"},
    1 / 3600: {"hours"},
}
# Unix time in seconds, from 1998 to 2096.
FIRST_UNIX_TIME, _LAST_UNIX_TIME = 9e8, 4e9
# Some loggers put a colon before the milliseconds.
TIME_OF_DAY = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+|:\d{3})?)(?: ?([AaPp])[Mm])?")
_DATE = re.compile(r"\d{1,4}[./ -]\w{1,9}[./ -]\d{1,4}")
_DATE_FORMS = ("%Y %m %d", "%m %d %Y", "%d %m %Y", "%d %b %Y", "%m %d %y", "%d %m %y", "%d %b %y")


def unix_unit(time: float) -> float | None:
    """If the number is a Unix time, returns how many of its unit make a second."""
    units = (1, 1e3, 1e6, 1e9)
    return next((unit for unit in units if FIRST_UNIX_TIME < time / unit < _LAST_UNIX_TIME), None)


def seconds_of_day(found: re.Match[str], after_date: bool = False) -> float:
    """Converts a match of `TIME_OF_DAY`. 10:30 has hours only after a date or before AM or PM."""
    parts = [
        float((part or "0").replace(",", ".").replace(":", ".")) for part in found.groups()[:3]
    ]
    has_no_seconds = not found[1] and found[3].isdigit() and (after_date or found[4])
    hours, minutes, seconds = [*parts[1:], 0] if has_no_seconds else parts
    if found[4]:
        hours = hours % 12 + 12 * (found[4] in "Pp")
    return 3600 * hours + 60 * minutes + seconds


class Calendar:
    """Reads one file's dates and times. A time without a zone is taken for UTC."""

    def __init__(self) -> None:
        self._midnights: dict[str, float] = {}
        self._first: dict[str, float] = {}

    def seconds(self, cell: str) -> float | None:
        """Returns Unix time or, without a date, the seconds since midnight. None for other text."""
        if cell[4:5] == "-":
            with suppress(ValueError):
                moment = datetime.fromisoformat(cell)
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if (found := TIME_OF_DAY.search(cell)) is None:
            return None
        date = _DATE.search(cell, 0, found.start())
        return seconds_of_day(found, bool(date)) + (self._midnight(date[0]) if date else 0)

    def _midnight(self, date: str) -> float:
        """01/02 could be either of two days. Takes the order that is nearest the first date."""
        if date not in self._midnights:
            days = {}
            for form in _DATE_FORMS:
                with suppress(ValueError):
                    if not ("." in date and form.startswith("%m")):
                        day = datetime.strptime(re.sub(r"\W", " ", date), form)
                        days[form] = day.replace(tzinfo=UTC).timestamp()
            self._first = self._first or days
            steps = [day - self._first[form] for form, day in days.items() if form in self._first]
            step = min(steps, key=abs, default=DAY * len(self._midnights))
            self._midnights[date] = next(iter(self._first.values()), 0) + step
        return self._midnights[date]


def has_date(cell: str) -> bool:
    """Whether the cell starts with a date, and a time follows."""
    return bool((date := _DATE.match(cell)) and TIME_OF_DAY.search(cell, date.end()))
