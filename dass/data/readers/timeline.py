"""Places a table's rows in time, by its frame numbers or by its clock."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dass.data import limits
from dass.data.readers.clocks import DAY, unix_unit
from dass.errors import DassError

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# A clock that differs from --fps by more than this share is not just running fast or slow.
_RATE_TOLERANCE = 0.1
# Seconds, milliseconds, microseconds, nanoseconds, and the days in which spreadsheets count dates.
_USUAL_UNITS = (1.0, 1e-3, 1e-6, 1e-9, DAY)
_MAX_ANIMALS = 256


class FrameColumn(NamedTuple):
    """A column of frame numbers."""

    name: str
    values: Floats
    # Whether it numbers a video's frames. An index such as pandas' only numbers the rows.
    of_frames: bool = True
    from_zero: bool = False  # whether a first frame of 1 means that frame 0 is missing


class TimeColumn(NamedTuple):
    """A column of times."""

    name: str
    values: Floats
    unit: float | None  # in seconds, if the heading or the cells show it


class Timeline(NamedTuple):
    """Where a table's rows lie."""

    frames: int
    # The frame of each row. Frames without a row are gaps.
    row_frames: Integers
    # The file's own number for frame n is first + n · step.
    first: int = 0
    step: int = 1
    # The start of each frame and the end of the last, in seconds on the file's own clock.
    times: Floats | None = None
    rate: float | None = None  # frames a second, not counting any dropouts
    notes: Sequence[str] = ()
    counter: FrameColumn | None = None  # the column that placed the rows, without its values
    unit: float = 1.0  # of the clock as it is written, in seconds


def restarts(index: Floats) -> bool:
    """Whether row numbers start again, as those of joined tables do."""
    return bool((index[1:] < index[:-1]).any()) and len(np.unique(index)) < len(index)


def find_animals(key: Floats, columns: Mapping[str, list[str]]) -> tuple[list[str], list[str]]:
    """If rows share a frame or time, finds the columns that tell them apart.

    Returns those columns' names and each row's animal, or two empty lists.
    """
    if (key[1:] > key[:-1]).all() or len(np.unique(key)) == len(key):
        return [], []
    for names in [*([name] for name in columns), list(columns)]:
        animals = [" ".join(cells) for cells in zip(*(columns[n] for n in names), strict=True)]
        is_unique = len(set(zip(key.tolist(), animals, strict=False))) == len(key)
        if is_unique and len(set(animals)) <= _MAX_ANIMALS:
            return names, animals
    return [], []


def by_counter(
    counter: FrameColumn,
    clock: TimeColumn | None,
    has_animals: bool,
    where: Callable[[int], str],
    fps: float | None,
) -> Timeline:
    """`where` gives a row's file and line."""
    numbers, advice = counter.values, advice_to_drop(counter.name)
    if (bad := ~((numbers >= 0) & (numbers < 2**53) & (numbers == np.floor(numbers)))).any():
        raise DassError(f"{where(int(bad.argmax()))}: has no whole frame number; {advice}")
    distinct, firsts = np.unique(numbers.astype(np.int64), return_index=True)
    if len(distinct) < len(numbers) and not has_animals:
        row = int(np.setdiff1d(np.arange(len(numbers)), firsts)[0])
        raise DassError(
            f"{where(row)}: repeats frame {numbers[row]:.0f}, and no column such as track tells "
            f"animals apart; {advice}"
        )
    # Rows for every fifth frame are a lower rate, not gaps.
    step, first = int(np.gcd.reduce(np.diff(distinct))) or 1, int(distinct[0])
    if step == 1 and first == 1 and not counter.from_zero:
        numbers, distinct, first = numbers - 1, distinct - 1, 0
    elif step == 1 and counter.of_frames and (counter.from_zero or 2 * first <= distinct[-1]):
        # A tracker writes no rows before its first detection.
        first = 0
    frames = (int(distinct[-1]) - first) // step + 1
    if frames > limits.MAX_FRAMES:
        raise DassError(
            f"{where(int(numbers.argmax()))}: its frame lies past the limit of "
            f"{limits.MAX_FRAMES:,} frames; {advice}"
        )
    timeline = Timeline(frames, (numbers.astype(np.int64) - first) // step, first, step)
    timeline = timeline._replace(counter=counter._replace(values=np.empty(0)))
    if clock is None or len(distinct) < 2:
        return timeline
    known = timeline.row_frames[firsts]
    ticks = _rising(clock._replace(values=clock.values[firsts]), lambda n: where(int(firsts[n])))
    period, _ = _period(np.diff(ticks) / np.diff(known))
    ticks = _extended(np.arange(frames + 1), known, ticks)
    return _timed(timeline, clock, ticks, period, where, fps)


def by_clock(
    clock: TimeColumn,
    has_animals: bool,
    where: Callable[[int], str],
    fps: float | None,
    fill_gaps: bool,
) -> Timeline:
    """With `fill_gaps`, a dropout gets frames. Otherwise only `times` shows it."""
    rows = np.arange(len(clock.values))
    if has_animals:
        if (bad := ~np.isfinite(clock.values)).any():
            raise DassError(f"{where(int(bad.argmax()))}: its time cannot be read")
        ticks, rows = np.unique(clock.values, return_inverse=True)
    else:
        ticks = _rising(clock, where)
    if len(ticks) < 2:
        return Timeline(1, rows)
    steps = np.diff(ticks)
    period, is_dropout = _period(steps)
    known, notes = np.arange(len(ticks)), []
    if fill_gaps:
        lengths = np.where(is_dropout, np.rint(steps / period).clip(1, limits.MAX_FRAMES), 1)
        known = np.append(0, lengths.cumsum()).astype(np.int64)
        if known[-1] >= limits.MAX_FRAMES:
            raise DassError(
                f"{where(int(steps.argmax()) + 1)}: the clock jumps so far that filling the gap "
                f"would pass the limit of {limits.MAX_FRAMES:,} frames; "
                f"{advice_to_drop(clock.name)}"
            )
    elif is_dropout.any():
        notes.append("The clock shows dropouts, which --fill-gaps would interpolate")
    frames = int(known[-1]) + 1
    ticks = np.append(np.interp(np.arange(frames), known, ticks), ticks[-1] + period)
    return _timed(Timeline(frames, known[rows], notes=notes), clock, ticks, period, where, fps)


def advice_to_drop(column: str) -> str:
    return f"to ignore that column, pass --drop-column {column!r}"


def _period(steps: Floats) -> tuple[float, NDArray[np.bool_]]:
    """The time between rows, and which steps are dropouts: far longer than jitter explains."""
    is_dropout = steps > 1.5 * np.quantile(steps, 0.9, method="lower")
    return float(steps[~is_dropout].mean()), is_dropout


def _extended(wanted: Integers, known: Integers, ticks: Floats) -> Floats:
    """Interpolates between the known rows' times, and goes on at their mean pace beyond them."""
    pace = (ticks[-1] - ticks[0]) / max(1, known[-1] - known[0])
    return np.asarray(
        np.interp(wanted, known, ticks) + pace * (wanted - wanted.clip(known[0], known[-1]))
    )


def _rising(clock: TimeColumn, where: Callable[[int], str]) -> Floats:
    """A time for each row that is later than the one before."""
    rows, advice = np.arange(len(clock.values)), advice_to_drop(clock.name)
    if (bad := np.isinf(clock.values)).any() or (bad := np.isnan(clock.values)).all():
        raise DassError(f"{where(int(bad.argmax()))}: its time cannot be read; {advice}")
    ticks = _extended(rows, rows[~bad], clock.values[~bad])
    # A phone or a radio link may stamp a row a little out of turn.
    latest, usual = np.maximum.accumulate(ticks), np.median(np.diff(ticks)) if len(ticks) > 1 else 0
    if (backward := (latest - ticks)[1:] > 3 * max(usual, 0)).any():
        raise DassError(
            f"{where(int(backward.argmax()) + 1)}: its time is earlier than the row's before it; "
            f"sort the rows by time or, {advice}"
        )
    if (np.diff(ticks := latest) > 0).all():
        return ticks
    distinct, firsts, sizes = np.unique(ticks, return_index=True, return_counts=True)
    # A clock that is rounded, say to whole seconds, gives several rows the same time.
    tick = float(np.diff(distinct).min()) if len(distinct) > 1 else 1.0
    is_rounded = abs(math.log10(tick) - round(math.log10(tick))) < 0.01
    like_animals = sizes.min() == sizes.max() <= 4
    if 10 * len(distinct) < 9 * len(ticks) and (like_animals or not is_rounded):
        raise DassError(
            f"{where(int(firsts[(sizes > 1).argmax()]) + 1)}: repeats a time, and no column such "
            f"as track tells animals apart; {advice}"
        )
    # The recording starts and ends part of the way through a tick.
    room = sizes.copy()
    room[[0, -1]] = np.maximum(sizes[[0, -1]], int(np.median(sizes)))
    firsts[0] -= room[0] - sizes[0]
    return np.asarray(ticks + tick * (rows - firsts.repeat(sizes)) / room.repeat(sizes))


def _timed(
    timeline: Timeline,
    clock: TimeColumn,
    ticks: Floats,
    period: float,
    where: Callable[[int], str],
    fps: float | None,
) -> Timeline:
    """Adds the times in seconds, if their unit is known, after checking them against --fps."""
    units = [clock.unit] if clock.unit else _USUAL_UNITS
    if fps is None:
        # A Unix time of this century shows its unit. So does a step of a fraction of a second.
        unit = clock.unit or ((count := unix_unit(ticks[0])) and 1 / count)
        # The time since a device started may be as large, but its steps would then be hours.
        likely = [unit] if unit and (clock.unit or period * unit <= 3600) else []
        could_be_days = 30_000 < ticks[0] < 70_000 and period < 1e-3
        units = likely or [1.0] * (period < 0.999 and not could_be_days)
    elif not (units := [u for u in units if abs(period * u * fps - 1) <= _RATE_TOLERANCE]):
        if clock.unit or not math.isclose(period, 1):
            rows = f"{1 / (period * (clock.unit or 1)):.4g} rows a second"
            shown = rows if clock.unit or period < 1 else f"a step of {period:.4g} for each row"
            raise DassError(
                f"{where(0)}: the column {clock.name!r} shows {shown}, but --fps is {fps:g}; give "
                f"the table's own rate or, {advice_to_drop(clock.name)}"
            )
        # It only counts the rows.
        units = [1 / fps]
    if not units:
        return timeline
    rate = float(f"{1 / (period * units[0]):.4g}")
    return timeline._replace(times=ticks * units[0], rate=rate, unit=units[0])
