"""A table of numbers from any kind of file, turned into a row for each frame."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dass.data import limits
from dass.data.options import ReadOptions
from dass.data.readers import tables, timeline
from dass.data.readers.arrays import Column, StoredArray
from dass.data.readers.roles import MIN_COUNTED_ROWS
from dass.data.readers.tables import LABEL_HEADINGS
from dass.data.readers.timeline import FrameColumn, TimeColumn, Timeline
from dass.errors import DassError

COUNTS_FRAMES, LOOKS_LIKE_A_CODE = (
    "count frames",
    "hold codes under a name such as label or subject",
)
ANIMAL_NAMES = {
    *("track", "track id", "id", "animal", "animal id", "individual", "individuals", "identity"),
    *("instance", "object", "object id", "person", "person id", "subject", "subject id", "tag"),
    *("face id", "tracker id", "landmark", "landmark id", "keypoint"),
}
_CODE_NAMES = {*LABEL_HEADINGS, *ANIMAL_NAMES, "participant", "user", "video", "target"}
_CODE_NAMES -= {"phase", "step"}
CERTAINTIES = ("likelihood", "score", "confidence", "p")


@dataclass
class NumberTable:
    """A file's rows as they come. Bad cells hold infinity, and missing ones NaN."""

    path: Path
    names: list[str]
    values: NDArray[np.float32]  # (rows, columns)
    has_names: bool = True
    is_poses: bool = False
    left_out: list[str] = field(default_factory=list)
    counter: FrameColumn | None = None
    clock: TimeColumn | None = None
    # Clocks and counters that were found by their values, by their place among the columns.
    guesses: dict[int, FrameColumn | TimeColumn] = field(default_factory=dict)
    # The cells of columns that may say which animal a row is for.
    identities: dict[str, list[str]] = field(default_factory=dict)
    # For a text file: each row's line, and each column's number, both from 1.
    lines: NDArray[np.int64] | None = None
    places: list[int] | None = None
    faults: dict[int, str] = field(default_factory=dict)  # the first bad cell, by column
    # For each row, how many all-empty rows come before it.
    empty_before: NDArray[np.int64] | None = None

    def where(self, row: int) -> str:
        return f"{self.path}, " + (
            f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"
        )


def place_rows(table: NumberTable, options: ReadOptions) -> StoredArray:
    _mark_undetected(table)
    if not table.clock and not (table.counter and table.counter.of_frames):
        # A clock says more than a counter, and one that starts at 0 needs no other origin.
        for guess in sorted(
            table.guesses.values(), key=lambda g: (isinstance(g, FrameColumn), g.values[0] != 0)
        ):
            with suppress(DassError):
                if isinstance(guess, TimeColumn):
                    return _placed(table, None, guess, options)
                return _placed(table, table.counter or guess, None, options)
    return _placed(table, table.counter, table.clock, options)


def _placed(
    table: NumberTable, counter: FrameColumn | None, clock: TimeColumn | None, options: ReadOptions
) -> StoredArray:
    rows = np.arange(len(table.values))
    if counter and clock and not counter.of_frames:
        counter = None
    key = counter or clock
    found, animals = timeline.find_animals(key.values, table.identities) if key else ([], [])
    if counter and not (counter.of_frames or animals) and timeline.restarts(counter.values):
        # pandas keeps the row numbers of each of the tables that it joins.
        counter = key = None
    if counter:
        placed = timeline.by_counter(counter, clock, bool(animals), table.where, options.fps)
    elif clock:
        placed = timeline.by_clock(
            clock, bool(animals), table.where, options.fps, options.fill_gaps
        )
    else:
        rows += 0 if table.empty_before is None else table.empty_before
        placed = Timeline(int(rows[-1]) + 1, rows)

    if animals:
        return _side_by_side(table, placed, found, animals)
    stored = _on_frames(table, placed, key is None)
    if placed.frames == len(rows):
        return stored
    return stored._replace(unplaced=_on_frames(table, Timeline(len(rows), np.arange(len(rows)))))


def _mark_undetected(table: NumberTable) -> None:
    """Pose trackers write −1 for both coordinates of a point that they did not find."""
    columns = {tables.words(name): column for column, name in enumerate(table.names)}
    for name, x in columns.items():
        if name[-1:] == ("x",) and (y := columns.get((*name[:-1], "y"))) is not None:
            scores = [
                columns[own] for word in CERTAINTIES if (own := (*name[:-1], word)) in columns
            ]
            if scores:
                lost = (table.values[:, x] == -1) & (table.values[:, y] == -1)
                table.values[np.ix_(lost, [x, y, *scores])] = np.nan


def _side_by_side(
    table: NumberTable, placed: Timeline, found: list[str], animals: list[str]
) -> StoredArray:
    """Gives each animal its own columns, in the order of the animals' names."""
    kept = [column for column, name in enumerate(table.names) if name not in found]
    names = sorted(set(animals), key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    limits.check_unmapped_size((placed.frames, len(names) * len(kept)), 4, table.path)
    parts, owners = [], np.array(animals)
    for animal in names:
        rows = np.flatnonzero(owners == animal)
        own = replace(
            table,
            names=[f"{animal} {name}" for name in table.names],
            values=table.values[rows],
            lines=None if table.lines is None else table.lines[rows],
        )
        parts.append(
            _on_frames(own, placed._replace(row_frames=placed.row_frames[rows]), who=animal)
        )
    values = np.concatenate([part.values[:, kept] for part in parts], 1)
    columns = [part.columns[column] for part in parts if part.columns for column in kept]
    return StoredArray(values, None, columns, True, [*table.left_out, *found], placed)


def _on_frames(
    table: NumberTable, placed: Timeline, from_empty_rows: bool = False, who: str = ""
) -> StoredArray:
    """Puts each row at its frame, with NaN in the gaps, and describes each column."""
    values, frames, skipped = table.values, placed.row_frames, None
    if not np.array_equal(frames, np.arange(placed.frames)):
        limits.check_unmapped_size((placed.frames, len(table.names)), 4, table.path)
        values = np.full((placed.frames, len(table.names)), np.nan, np.float32)
        values[frames] = table.values
    if count := placed.frames - len(frames):
        frame = int(np.setdiff1d(np.arange(placed.frames), frames)[0])
        skipped = (
            f"{table.where(int(frames.searchsorted(frame)))}: comes after a row of empty cells; if "
            "such rows are lost frames, --fill-gaps interpolates them, and otherwise delete them"
            if from_empty_rows
            else f"{table.path}: has no row {who and f'of {who} '}for {count:,} frames, from frame "
            f"{placed.first + frame * placed.step}; --fill-gaps interpolates them"
        )
        if placed.counter and not (who or placed.counter.from_zero):
            skipped += f"; {timeline.advice_to_drop(placed.counter.name)}"
        placed = placed._replace(notes=[*placed.notes, "Frames without a row were interpolated"])

    missing, doubts, columns = np.isnan(table.values), _doubts(table, frames), []
    for column, (name, gaps) in enumerate(zip(table.names, missing.sum(0).tolist(), strict=True)):
        fault, gap = table.faults.get(column), skipped
        if gaps == len(missing):
            fault = (
                f"{table.path}: the column {name!r} has no value in any row; leave it out with "
                f"--drop-column {name!r}"
            )
        elif gaps and not skipped:
            place = f", column {table.places[column]}" if table.places else ""
            what = f" for {name!r}" if table.has_names else ""
            gap = (
                f"{table.where(int(missing[:, column].argmax()))}{place}: the value is missing"
                f"{what}; --fill-gaps interpolates such values"
            )
        columns.append(Column(name, fault, gap, doubts.get(column), table.is_poses))
    return StoredArray(values, None, columns, table.has_names, table.left_out, placed)


def _doubts(table: NumberTable, frames: NDArray[np.int64]) -> dict[int, str]:
    """The columns of this file that count its frames, or hold codes, with the reason."""
    order, doubts = np.argsort(frames), dict.fromkeys(table.guesses, COUNTS_FRAMES)
    values, frames = table.values, frames[order]
    for column, name in enumerate(table.names):
        if " ".join(tables.words(name)) in _CODE_NAMES:
            own = values[order, column]
            own = own[np.isfinite(own)]
            # A code holds for a while. Counts of activity come in bursts between stretches of 0.
            lengths = np.diff(np.flatnonzero(np.diff(own, prepend=np.nan, append=np.nan)))
            is_steady = 5 * (len(lengths) - 1) <= len(own) and 2 * (lengths == 1).sum() <= len(
                lengths
            )
            if (own == np.rint(own)).all() and is_steady:
                doubts[column] = LOOKS_LIKE_A_CODE
    if len(frames) < MIN_COUNTED_ROWS:
        return doubts
    for column in np.flatnonzero(
        (values[order[-1]] > values[order[0]]) & (values[order[1]] >= values[order[0]])
    ).tolist():
        own = values[order, column].astype(np.float64)
        if any(_counts(own, positions) for positions in (frames, np.arange(len(own)))):
            doubts[column] = COUNTS_FRAMES
    return doubts


def _counts(values: NDArray[np.float64], frames: NDArray[np.int64]) -> bool:
    """Whether values rise evenly, in whole numbers or from zero. Steady motion does neither."""
    if not np.isfinite(values).all():
        return False
    step = (values[-1] - values[0]) / (frames[-1] - frames[0])
    # A clock's times are rounded when they are written, and again to float32.
    slack = max(step / 3, float(np.spacing(np.float32(abs(values).max()))))
    is_even = np.abs(values - values[0] - step * (frames - frames[0])).max() <= slack
    starts_at_zero = min(abs(values[0] - step * n) for n in (0, 1, frames[0])) <= step / 20
    return bool(is_even and (starts_at_zero or (values == np.rint(values)).all()))
