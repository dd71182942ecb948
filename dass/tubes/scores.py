"""Frame-mAP and video-mAP, in percent, over the classes that have a true box."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dass.metrics.spans import average_precision
from dass.tubes.boxes import Detections, Floats, Tube, box_iou, tube_iou
from dass.tubes.detection import MIN_SCORE

FRAME_THRESHOLD = 0.5
VIDEO_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.75)


class Boxes(NamedTuple):
    """The boxes of one class in one video."""

    frames: NDArray[np.int64]
    boxes: Floats
    scores: Floats


def boxes_of_tubes(tubes: Iterable[Tube]) -> dict[str, Boxes]:
    parts = defaultdict(list)
    for tube in tubes:
        parts[tube.label].append((np.arange(tube.start, tube.end), tube.boxes, tube.scores))
    return {
        label: Boxes(*map(np.concatenate, zip(*own, strict=True))) for label, own in parts.items()
    }


def boxes_of_frames(frames: Sequence[Detections], classes: Sequence[str]) -> dict[str, Boxes]:
    """Groups detections by class. A box counts for each class with a score above `MIN_SCORE`."""
    numbers = np.arange(len(frames)).repeat([len(own.boxes) for own in frames])
    boxes = np.concatenate([own.boxes for own in frames])
    scores = np.concatenate([own.scores for own in frames]).T
    return {
        label: Boxes(numbers[kept], boxes[kept], own[kept])
        for label, own, kept in zip(classes, scores, scores > MIN_SCORE, strict=True)
    }


class MeanAP:
    """Accumulates the true and false positives of each class, one video at a time."""

    def __init__(self) -> None:
        self.truths: dict[str, int] = defaultdict(int)
        self.found: dict[str, list[tuple[Floats, NDArray[np.bool_]]]] = defaultdict(list)

    def add_frames(
        self, found: dict[str, Boxes], truths: Sequence[Tube], annotated_only: bool
    ) -> None:
        """Matches each box to the true box that it overlaps most, unless a better box took it."""
        true = boxes_of_tubes(truths)
        annotated = [frame for tube in truths for frame in range(tube.start, tube.end)]
        for label, own in true.items():
            self.truths[label] += len(own.frames)
        for label, own in found.items():
            order = np.argsort(-own.scores, kind="stable")
            order = order[np.isin(own.frames[order], annotated)] if annotated_only else order
            ranked = Boxes(own.frames[order], own.boxes[order], own.scores[order])
            hits = _hits(ranked, true[label]) if label in true else np.zeros(len(order), bool)
            self.found[label].append((ranked.scores, hits))

    def add_tubes(self, found: Sequence[Tube], truths: Sequence[Tube], threshold: float) -> None:
        """Matches each tube, best first, to the unmatched true tube that it overlaps most."""
        free = defaultdict(list)
        for tube in truths:
            self.truths[tube.label] += 1
            free[tube.label].append(tube)
        for tube in sorted(found, key=lambda tube: -tube.score):
            overlaps = [tube_iou(tube, truth) for truth in free[tube.label]]
            if is_hit := max(overlaps, default=0) >= threshold:
                del free[tube.label][int(np.argmax(overlaps))]
            self.found[tube.label].append((np.array([tube.score]), np.array([is_hit])))

    def precisions(self) -> dict[str, float]:
        precisions = dict.fromkeys(sorted(self.truths), 0.0)
        for label in precisions.keys() & self.found.keys():
            scores, hits = map(np.concatenate, zip(*self.found[label], strict=True))
            ranked = hits[np.argsort(-scores, kind="stable")]
            precisions[label] = 100 * average_precision(ranked, self.truths[label])
        return precisions

    def mean(self) -> float:
        return float(np.mean(list(self.precisions().values())))


def _hits(ranked: Boxes, true: Boxes) -> NDArray[np.bool_]:
    order = true.frames.argsort(kind="stable")
    first, last = (
        true.frames[order].searchsorted(ranked.frames, side) for side in ("left", "right")
    )
    # A column for each true box in the frame.
    places = first[:, None] + np.arange((last - first).max(initial=1))
    candidates = order[places.clip(max=len(order) - 1)]
    overlaps = box_iou(ranked.boxes[:, None], true.boxes[candidates]) * (places < last[:, None])
    is_best = overlaps >= overlaps.max(1, keepdims=True).clip(FRAME_THRESHOLD)
    hits, is_used = np.zeros(len(places), bool), np.zeros(len(order), bool)
    # Two true boxes can be the same, and then a box may hit either.
    for box, column in zip(*is_best.nonzero(), strict=True):
        if not hits[box] and not is_used[truth := candidates[box, column]]:
            hits[box] = is_used[truth] = True
    return hits
