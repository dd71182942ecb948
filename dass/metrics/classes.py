"""Scores for each class, pooled over videos."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.metrics.segments import action_segments, count_hits


@dataclass(frozen=True)
class ClassScores:
    """Arrays of shape (classes,). Scores are in percent, and NaN if there is nothing to score."""

    frames: NDArray[np.int64]
    precision: NDArray[np.float64]
    recall: NDArray[np.float64]
    frame_f1: NDArray[np.float64]
    segment_f1: NDArray[np.float64]  # at an overlap of 50%
    # Frame counts by (true, predicted) class.
    pairs: Counter[tuple[int, int]]

    def confusion(self, classes: Sequence[int]) -> NDArray[np.int64]:
        """Returns frame counts, with a row for each true class and a column for each predicted."""
        return np.array([[self.pairs[true, other] for other in classes] for true in classes])


def class_scores(
    videos: Iterable[tuple[NDArray[np.int64], NDArray[np.int64]]], classes: int, protocol: str
) -> ClassScores:
    """Scores each class, from each video's true and predicted class numbers of equal length."""
    pairs: Counter[tuple[int, int]] = Counter()
    hits, segments = np.zeros((2, classes))
    for truth, prediction in videos:
        keys, counts = np.unique(truth * classes + prediction, return_counts=True)
        for key, count in zip(keys.tolist(), counts.tolist(), strict=True):
            pairs[divmod(key, classes)] += count
        codes: dict[Any, int] = {}
        both = [action_segments(v.tolist(), [], protocol, codes) for v in (truth, prediction)]
        for label, code in codes.items():
            own = [rows[rows[:, 0] == code] for rows in both]
            hits[label] += count_hits(*own)[-1]
            segments[label] += sum(map(len, own))
    true, predicted, correct = np.zeros((3, classes), np.int64)
    for (label, other), count in pairs.items():
        true[label] += count
        predicted[other] += count
        correct[label] += count * (label == other)
    with np.errstate(invalid="ignore"):
        return ClassScores(
            true,
            100 * correct / predicted,
            100 * correct / true,
            200 * correct / (true + predicted),
            200 * hits / segments,
            pairs,
        )
