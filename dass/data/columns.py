"""Chooses which columns of a data set's tables are features."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from dass.data.feature_files import FeatureFile
from dass.data.options import FRAMES_FIRST, ReadOptions
from dass.data.orientation import Recording
from dass.data.readers import tables
from dass.data.readers.lines import loosen
from dass.data.spans import UNSURE
from dass.errors import DassError, some

RESTATES_LABELS = "restate the labels"


def chosen_by_user(file: FeatureFile, options: ReadOptions) -> FeatureFile:
    """The table with only the columns that --column asks for."""
    if file.table is None or not options.keep_columns:
        return file
    for pattern in options.keep_columns:
        if not any(tables.matches_any(name, [pattern]) for name in file.names):
            raise DassError(
                f"{file.source}: has no column of numbers for --column {pattern!r}; it has "
                f"{', '.join(file.names[:20])}"
            )
    return file.without([n for n in file.names if not tables.matches_any(n, options.keep_columns)])


def find_non_features(
    recordings: Mapping[str, Recording], trainings: Iterable[Collection[str]], options: ReadOptions
) -> dict[str, str]:
    """The columns that would give away a frame's label or position, each with the reason.

    A counter must count in every table that has it. An answer must restate the labels of all of
    one split's training recordings, which `trainings` lists. A column that --column names stays.
    """
    in_tables = {
        name: recording
        for name, recording in recordings.items()
        if recording.file.table and recording.alignments[0].features.layout == FRAMES_FIRST
    }
    found = doubtful_columns((recording.file for recording in in_tables.values()), options)
    steady = {name: _values_by_label(recording) for name, recording in in_tables.items()}
    for names in trainings:
        answers = _answers([steady[name] for name in names if name in steady])
        found |= {name: RESTATES_LABELS for name in answers if not _is_named(name, options)}
    return found


def doubtful_columns(files: Iterable[FeatureFile], options: ReadOptions) -> dict[str, str]:
    """The columns that count frames or hold codes in every table that has them."""
    doubts: dict[str, set[str | None]] = defaultdict(set)
    for column in (column for file in files for column in file.table or ()):
        doubts[column.name].add(None if _is_named(column.name, options) else column.doubt)
    return {name: min(map(str, own)) for name, own in doubts.items() if None not in own}


def _is_named(column: str, options: ReadOptions) -> bool:
    """Whether --column gives its name, and not just a pattern that fits it."""
    names = [name for name in options.keep_columns or () if not set(name) & set("*?")]
    return tables.matches_any(column, names)


def describe_left_out(reasons: Mapping[str, str]) -> list[str]:
    """A note for each reason."""
    return [
        f"These columns are not used as features, because they {reason}: "
        f"{some((name for name, own in reasons.items() if own == reason), 40)}."
        for reason in dict.fromkeys(reasons.values())
    ]


def _values_by_label(recording: Recording) -> dict[str, dict[str, float] | None]:
    """Each column's one value for each label, or None if it varies within a label."""
    features, spans = recording.alignments[0].features, recording.alignments[0].spans
    values, starts = (
        features.read(0, int(spans[-1].end), frugal=False),
        [int(s.start) for s in spans],
    )
    lowest, highest = (bound.reduceat(values, starts, 1) for bound in (np.fmin, np.fmax))
    found: dict[str, dict[str, float] | None] = dict.fromkeys(recording.file.names)
    is_known = [UNSURE not in span.label for span in spans]
    for column in np.flatnonzero(~((lowest < highest) & is_known).any(1)):
        pairs = itertools.compress(zip(spans, lowest[column].tolist(), strict=True), is_known)
        seen = {(loosen(span.label), value) for span, value in pairs if math.isfinite(value)}
        found[recording.file.names[column]] = dict(seen) if len(dict(seen)) == len(seen) else None
    return found


def _answers(recordings: list[dict[str, dict[str, float] | None]]) -> list[str]:
    """The columns whose value follows from the label, and is not always the same."""
    answers = []
    for name in dict.fromkeys(name for columns in recordings for name in columns):
        own = [columns[name] for columns in recordings if name in columns]
        pairs = {pair for values in own for pair in (values or {}).items()}
        if (
            None not in own
            and len(dict(pairs)) == len(pairs)
            and len(set(dict(pairs).values())) > 1
        ):
            answers.append(name)
    return answers
