"""Scores for each class, pooled over videos, and the scores of classes that may overlap."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.errors import DassError
from dass.metrics.labelling import UNKNOWN, Labels, present_classes, stretches, track_of
from dass.metrics.scores import check_protocol
from dass.metrics.segments import OVERLAPS, count_hits

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class ClassScores:
    """Arrays of shape (classes,). Scores are in percent, and NaN if there is nothing to score."""

    frames: NDArray[np.int64]
    precision: Floats
    recall: Floats
    frame_f1: Floats
    segment_f1: Floats  # (overlaps, classes), for each IoU threshold in `OVERLAPS`
    average_precision: Floats  # NaN without probabilities

    def of(self, index: int) -> dict[str, float]:
        """One class's scores, by their keys in `HEADINGS`."""
        scores = {name: getattr(self, name)[index] for name in ("precision", "recall", "frame_f1")}
        scores |= dict(zip(("f1_10", "f1_25", "f1_50"), self.segment_f1[:, index], strict=True))
        if not np.isnan(self.average_precision).all():
            scores["ap"] = self.average_precision[index]
        return {name: float(value) for name, value in scores.items()}


def class_scores(
    videos: Iterable[tuple[Labels, Labels]],
    classes: int,
    protocol: str,
    probabilities: Sequence[NDArray[np.float32]] | None = None,
) -> ClassScores:
    """Scores each class on the frames where the truth knows it.

    Args:
        videos: Each video's true and predicted labels of equal length, as `Labelling.values`.
        classes: The number of classes.
        protocol: As for `evaluate`.
        probabilities: For overlapping classes, each video's (frames, classes).
    """
    videos = list(videos)
    true, predicted, correct, segments = np.zeros((4, classes), np.int64)
    hits, ranking = np.zeros((len(OVERLAPS), classes)), np.full(classes, np.nan)
    for truth, prediction in videos:
        for label in {*present_classes(truth), *present_classes(prediction)}:
            track = track_of(truth, label)
            is_true, is_found = track == 1, (track_of(prediction, label) == 1) & (track != UNKNOWN)
            true[label] += is_true.sum()
            predicted[label] += is_found.sum()
            correct[label] += (is_true & is_found).sum()
            both = [_segments(mask, protocol) for mask in (is_true, is_found)]
            hits[:, label] += count_hits(*both)
            segments[label] += sum(map(len, both))
    for label in np.flatnonzero(true).tolist() if probabilities else ():
        track = np.concatenate([truth[:, label] for truth, _ in videos])
        scores = np.concatenate([own[:, label] for own in probabilities or ()])
        ranking[label] = _average_precision(track[track != UNKNOWN], scores[track != UNKNOWN])
    with np.errstate(invalid="ignore"):
        return ClassScores(
            true,
            100 * correct / predicted,
            100 * correct / true,
            200 * correct / (true + predicted),
            200 * hits / segments,
            ranking,
        )


def _segments(mask: NDArray[np.bool_], protocol: str) -> NDArray[np.int64]:
    rows = stretches(mask).clip(max=len(mask) - (protocol == "legacy"))
    return np.insert(rows, 0, 0, axis=1)


def _average_precision(track: Labels, scores: NDArray[np.float32]) -> float:
    # Imported here because it takes a second.
    from sklearn.metrics import average_precision_score

    return 100 * float(average_precision_score(track, scores))


def confusion(videos: Iterable[tuple[Labels, Labels]], shown: Sequence[int]) -> NDArray[np.int64]:
    """Frame counts among some classes: a row for each true one, and a column for each predicted."""
    counts = np.zeros((len(shown), len(shown)), np.int64)
    for truth, prediction in videos:
        for row, label in enumerate(shown):
            counts[row] += np.bincount(prediction[truth == label], minlength=max(shown) + 1)[shown]
    return counts


@dataclass(frozen=True)
class TrackScores:
    """The scores of overlapping classes, in percent. Each is a mean over the classes that occur.

    Attributes:
        f1: Segmental F1, for each IoU threshold in `OVERLAPS`.
        frame_f1: F1 over frames.
        map: The mean average precision over frames, or None without probabilities.
        videos: The number of videos.
        protocol: The protocol that was used; see `evaluate`.
    """

    f1: list[float]
    frame_f1: float
    map: float | None
    videos: int
    protocol: str

    def headline(self) -> dict[str, float]:
        """Returns the scores by their keys in `HEADINGS`."""
        keys, values = ("f1_10", "f1_25", "f1_50", "frame_f1", "map"), (*self.f1, self.frame_f1)
        return dict(zip(keys, values if self.map is None else (*values, self.map), strict=False))


def evaluate_tracks(
    truths: Iterable[Any],
    predictions: Iterable[Any],
    probabilities: Iterable[Any] | None = None,
    *,
    protocol: str = "mstcn",
) -> TrackScores:
    """Computes frame F1, segmental F1 and mAP for classes that may overlap.

    Args:
        truths: For each video, 0 and 1 as (frames, classes). An entry of −100 is not counted.
        predictions: The predicted 0 and 1, in the same form and order.
        probabilities: The predicted probabilities in that form too, which mAP needs.
        protocol: As for `evaluate`.

    Returns:
        The scores, in percent.
    """
    check_protocol(protocol)
    sides = [
        [np.asarray(video) for video in side]
        for side in (truths, predictions, probabilities)
        if side is not None
    ]
    shapes = [[video.shape for video in side] for side in sides]
    widths = {shape[1:] for shape in shapes[0]}
    if any(own != shapes[0] for own in shapes) or len(widths) != 1 or len(shapes[0][0]) != 2:
        raise DassError(
            "truths, predictions and probabilities must be lists of the same videos, each as "
            "(frames, classes)"
        )
    pairs = list(zip(*sides[:2], strict=True))
    scores = class_scores(pairs, shapes[0][0][1], protocol, *sides[2:])

    def mean(values: Floats) -> float:
        return float(np.nansum(values) / max(1, np.isfinite(values).sum()))

    ranking = mean(scores.average_precision) if sides[2:] else None
    f1 = list(map(mean, scores.segment_f1))
    return TrackScores(f1, mean(scores.frame_f1), ranking, len(pairs), protocol)
