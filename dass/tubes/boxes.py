"""Boxes, tubes and anchors. A box is (x1, y1, x2, y2) in pixels from 0; x2 and y2 are exclusive."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

Floats = NDArray[np.float64]
_MAX_ITERATIONS = 100


@dataclass(frozen=True, eq=False)
class Tube:
    """One action of one person, with a box in each of a run of consecutive frames.

    Attributes:
        label: The action's class.
        start: The first frame, counted from 0.
        boxes: The (frames, 4) boxes as x1, y1, x2, y2, in pixels from 0. x2 and y2 are exclusive.
        scores: The (frames,) scores of the boxes.
    """

    label: str
    start: int
    boxes: Floats
    scores: Floats

    @property
    def end(self) -> int:
        """The frame after the last one."""
        return self.start + len(self.boxes)

    @property
    def score(self) -> float:
        """The mean of `scores`."""
        return float(self.scores.mean())


class Detections(NamedTuple):
    """The boxes (boxes, 4) that were detected in one frame, with their objectness and classes."""

    boxes: Floats
    objectness: Floats
    probabilities: Floats  # (boxes, classes)

    @property
    def scores(self) -> Floats:
        return self.objectness[:, None] * self.probabilities


class Mark(NamedTuple):
    """An annotated box."""

    frame: int
    label: str
    box: tuple[float, ...]
    track: Hashable = None


def box_iou(first: Floats, second: Floats) -> Floats:
    """Computes the IoU of two arrays of boxes (..., 4), with broadcasting."""
    top_left = np.maximum(first[..., :2], second[..., :2])
    shared = (np.minimum(first[..., 2:], second[..., 2:]) - top_left).clip(0).prod(-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first, second)]
    overlap: Floats = shared / np.maximum(areas[0] + areas[1] - shared, np.finfo(float).tiny)
    return overlap


def tube_iou(first: Tube, second: Tube) -> float:
    """The IoU in time, times the boxes' mean IoU on the frames that both have."""
    start, end = max(first.start, second.start), min(first.end, second.end)
    if end <= start:
        return 0.0
    boxes = (tube.boxes[start - tube.start : end - tube.start] for tube in (first, second))
    span = max(first.end, second.end) - min(first.start, second.start)
    return float(box_iou(*boxes).sum() / span)


def suppress_boxes(boxes: Floats, scores: Floats, threshold: float, limit: int) -> list[int]:
    """Non-maximum suppression. Returns the indices of up to `limit` boxes, best first."""
    order, kept = np.argsort(-scores, kind="stable"), list[int]()
    while len(order) and len(kept) < limit:
        kept.append(int(order[0]))
        order = order[1:][box_iou(boxes[order[0]], boxes[order[1:]]) <= threshold]
    return kept


def match_boxes(earlier: Floats, later: Floats, above: float) -> list[tuple[int, int]]:
    """Pairs boxes to maximise the total IoU. Each pair has an IoU greater than `above`."""
    overlaps = box_iou(earlier.reshape(-1, 1, 4), later.reshape(1, -1, 4))
    overlaps[overlaps <= above] = 0
    pairs = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
    return [(int(row), int(column)) for row, column in pairs if overlaps[row, column]]


def tubes_of(marks: Iterable[Mark]) -> list[Tube]:
    """Joins annotated boxes into tubes.

    A tube continues while the next frame has a box of its class and track. Boxes without a track
    must also overlap.
    """
    groups: dict[tuple[str, Hashable], dict[int, list[tuple[float, ...]]]]
    groups = defaultdict(lambda: defaultdict(list))
    for mark in marks:
        groups[mark.label, mark.track][mark.frame].append(mark.box)
    tubes = []
    for (label, track), frames in groups.items():
        runs: list[tuple[int, list[Sequence[float]]]] = []
        active: list[list[Sequence[float]]] = []
        for frame in sorted(frames):
            boxes, active = frames[frame], active if frame - 1 in frames else []
            if track is not None and len(active) == len(boxes) == 1:
                pairs = [(0, 0)]
            else:
                pairs = match_boxes(np.array([run[-1] for run in active]), np.array(boxes), 0)
            continued = {later: active[earlier] for earlier, later in pairs}
            active = [continued.get(number, []) for number in range(len(boxes))]
            runs += [(frame, run) for run in active if not run]
            for run, box in zip(active, boxes, strict=True):
                run.append(box)
        tubes += [
            Tube(label, start, np.array(run, float), np.ones(len(run))) for start, run in runs
        ]
    return sorted(tubes, key=lambda tube: tube.start)


def shape_iou(sides: Floats, anchors: Floats) -> Floats:
    """Computes the IoU of each (width, height) with each anchor, as if they shared a centre."""
    first, second = (np.concatenate([np.zeros_like(own), own], 1) for own in (sides, anchors))
    return box_iou(first[:, None], second)


def fit_anchors(sides: Floats, count: int) -> Floats:
    """Runs k-means with the distance 1 − IoU from quantiles of area. Returns smallest first."""
    by_area = sides[sides.prod(1).argsort(kind="stable")]
    anchors = by_area[((np.arange(count) + 0.5) * len(sides) / count).astype(int)]
    owners = None
    for _ in range(_MAX_ITERATIONS):
        before, owners = owners, shape_iou(sides, anchors).argmax(1)
        if before is not None and (owners == before).all():
            break
        for anchor in np.unique(owners):
            anchors[anchor] = sides[owners == anchor].mean(0)
    return np.asarray(anchors[anchors.prod(1).argsort(kind="stable")])
