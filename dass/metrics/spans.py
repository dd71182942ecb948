"""Scores of ranked spans in time. Spans are (..., 2) arrays of starts and ends."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Spans = NDArray[np.float64]

# ActivityNet's IoU thresholds and number of proposals.
THRESHOLDS = tuple(n / 100 for n in range(50, 100, 5))
MAX_PROPOSALS = 100


def iou(spans: ArrayLike, others: ArrayLike) -> NDArray[np.float64]:
    """Returns the (spans, others) matrix of intersection over union."""
    first = np.asarray(spans, np.float64).reshape(-1, 1, 2)
    second = np.asarray(others, np.float64).reshape(1, -1, 2)
    low, high = np.minimum(first, second), np.maximum(first, second)
    shared: Spans = (low[..., 1] - high[..., 0]).clip(0) / (high[..., 1] - low[..., 0])
    return shared


def suppress(spans: Spans, scores: ArrayLike, threshold: float, most: int) -> list[int]:
    """Non-maximum suppression. Returns the indices of up to `most` spans, best first."""
    order, kept = np.argsort(np.negative(scores), kind="stable"), list[int]()
    while len(order) and len(kept) < most:
        kept.append(int(order[0]))
        order = order[1:][iou(spans[order[0]], spans[order[1:]])[0] <= threshold]
    return kept


def grounding_scores(
    ranked: Sequence[Spans], truths: Sequence[ArrayLike], thresholds: Sequence[float]
) -> dict[str, float]:
    """Returns R@1 and R@5 for an IoU strictly above each threshold, and the top span's mean IoU."""
    overlaps = [iou(own, truth)[:, 0] for own, truth in zip(ranked, truths, strict=True)]
    scores = {
        f"R@{n} IoU>{m:g}": np.mean([own[:n].max(initial=0) > m for own in overlaps])
        for n in (1, 5)
        for m in thresholds
    }
    scores["mIoU"] = np.mean([own[:1].sum() for own in overlaps])
    return {name: 100 * float(value) for name, value in scores.items()}


class Instance(NamedTuple):
    label: Hashable
    start: float
    end: float
    score: float = 1.0


# Keyed by video name.
Instances = Mapping[str, Sequence[Instance]]


def average_precision(hits: NDArray[np.bool_], truths: int) -> float:
    """Returns interpolated average precision. `hits` is sorted from the best detection down."""
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return float(np.maximum.accumulate(precision[::-1])[::-1] @ np.asarray(hits, float) / truths)


def mean_average_precision(found: Instances, truths: Instances) -> list[float]:
    """Returns mAP in percent at each of `THRESHOLDS`, over the classes that have a true span."""
    precisions = []
    for label in dict.fromkeys(each.label for own in truths.values() for each in own):
        true = {video: [t[1:3] for t in own if t.label == label] for video, own in truths.items()}
        ranked = [(d, video) for video, own in found.items() for d in own if d.label == label]
        ranked.sort(key=lambda pair: -pair[0].score)
        hits = np.zeros((len(THRESHOLDS), len(ranked)), bool)
        claimed = {
            video: np.zeros((len(THRESHOLDS), len(own)), bool) for video, own in true.items()
        }
        for rank, (detection, video) in enumerate(ranked):
            if true.get(video):
                overlaps = np.where(claimed[video], -1, iou(detection[1:3], true[video]))
                hits[:, rank] = hit = overlaps.max(1) >= THRESHOLDS
                claimed[video][hit, overlaps.argmax(1)[hit]] = True
        count = sum(map(len, true.values()))
        precisions.append([average_precision(own, count) for own in hits])
    return [100 * float(value) for value in np.mean(precisions, 0)]


def average_recall(found: Instances, truths: Instances) -> list[float]:
    """Returns average recall in percent, for a mean of 1 to 100 proposals a video.

    Every video keeps the same fraction of its proposals. Classes are ignored.
    """
    total = max(1, sum(len(found.get(video, ())) for video in truths))
    numbers, reached = np.arange(1, MAX_PROPOSALS + 1), np.zeros(MAX_PROPOSALS)
    for video, true in truths.items():
        ranked = sorted(found.get(video, ()), key=lambda each: -each.score)
        if ranked and true:
            best = np.maximum.accumulate(iou([d[1:3] for d in ranked], [t[1:3] for t in true]))
            recalled = (best[..., None] >= THRESHOLDS).mean(2).sum(1)
            kept = np.minimum(len(ranked) * numbers * len(truths) // total, len(ranked))
            reached += np.append(0, recalled)[kept]
    return [100 * float(value) for value in reached / sum(map(len, truths.values()))]


def detection_scores(found: Instances, truths: Instances) -> dict[str, float]:
    precisions, recalls = mean_average_precision(found, truths), average_recall(found, truths)
    return {
        "mAP@0.5": precisions[THRESHOLDS.index(0.5)],
        "mAP@0.75": precisions[THRESHOLDS.index(0.75)],
        "mAP": float(np.mean(precisions)),
        "AR@10": recalls[9],
        "AR@100": recalls[-1],
        "AUC": (sum(recalls) - (recalls[0] + recalls[-1]) / 2) / MAX_PROPOSALS,
    }
