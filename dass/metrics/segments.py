"""Segments of equal labels, and the comparison of true and predicted segments."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

OVERLAPS = (0.10, 0.25, 0.50)

Label = TypeVar("Label", bound=Hashable)


class Segment(NamedTuple, Generic[Label]):
    """A run of consecutive frames with one label.

    Attributes:
        label: The class name or number.
        start: The first frame, counted from 0.
        end: The frame after the last.
    """

    label: Label
    start: int
    end: int


def segments(labels: Iterable[Label]) -> list[Segment[Label]]:
    """Splits per-frame labels into maximal runs of one label.

    Args:
        labels: (frames,) class names or numbers.

    Returns:
        The segments in order. Together they cover every frame.
    """
    runs, start = [], 0
    for label, run in itertools.groupby(labels):
        end = start + len(list(run))
        runs.append(Segment(label, start, end))
        start = end
    return runs


def action_segments(
    labels: list[Hashable], background: list[Hashable], protocol: str, codes: dict[Hashable, int]
) -> NDArray[np.int64]:
    """Returns rows of (label code, start, end) without background. New labels join `codes`."""
    runs = segments(labels)
    if protocol == "legacy":
        runs[-1] = Segment(runs[-1].label, runs[-1].start, runs[-1].end - 1)
    rows = [
        (codes.setdefault(label, len(codes)), start, end)
        for label, start, end in runs
        if label not in background
    ]
    return np.array(rows, dtype=np.int64).reshape(-1, 3)


def edit_score(first: NDArray[np.int64], second: NDArray[np.int64]) -> float:
    """Returns 100 × (1 − Levenshtein distance / longer length) for two sequences of labels."""
    shorter, longer = sorted((first, second), key=len)
    if len(longer) == 0:
        return 100.0
    # Myers's algorithm. A row of the usual table is two integers, whose bits say where it rises
    # and where it falls.
    places = {
        label: int.from_bytes(np.packbits(longer == label, bitorder="little").tobytes(), "little")
        for label in set(shorter.tolist())
    }
    rises = every = (1 << len(longer)) - 1
    falls = 0
    for label in shorter.tolist():
        same = (((places[label] & rises) + rises) ^ rises) | places[label] | falls
        grew, shrank = (falls | ~(same | rises)) << 1 | 1, (rises & same) << 1
        rises, falls = (shrank | ~(same | grew)) & every, grew & same & every
    return 100 * (1 - (len(shorter) + rises.bit_count() - falls.bit_count()) / len(longer))


def count_hits(true: NDArray[np.int64], predicted: NDArray[np.int64]) -> NDArray[np.int64]:
    """Counts true positives at each of `OVERLAPS`. A prediction can match only its best overlap.

    The true segments are in order and disjoint, so each prediction touches one stretch of them.
    """
    first = true[:, 2].searchsorted(predicted[:, 1], "right")
    counts = (true[:, 1].searchsorted(predicted[:, 2]) - first).clip(min=0)
    owners = np.arange(len(predicted)).repeat(counts)
    touched = np.arange(len(owners)) + (first + counts - counts.cumsum())[owners]
    (labels, starts, ends), (label, start, end) = true[touched].T, predicted[owners].T
    shared = np.minimum(ends, end) - np.maximum(starts, start)
    spanned = np.maximum(ends, end) - np.minimum(starts, start)
    overlaps = shared / np.maximum(spanned, 1) * (labels == label)
    # The sort is stable, so of equal overlaps the earliest wins.
    best = np.lexsort((-overlaps, owners))[(counts.cumsum() - counts)[counts > 0]]
    best_overlap = np.zeros(len(true))
    np.maximum.at(best_overlap, touched[best], overlaps[best])
    return np.array([(best_overlap >= threshold).sum() for threshold in OVERLAPS])
