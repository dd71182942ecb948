"""Boxes and tubes. A box is x1, y1, x2, y2 in pixels from 0, and ends before x2 and y2."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Tube:
    """One action of one person: a box in each frame from `start`, counted from 0."""

    label: str
    start: int
    boxes: Floats
    scores: Floats

    @property
    def end(self) -> int:
        return self.start + len(self.boxes)

    @property
    def score(self) -> float:
        return float(self.scores.mean())


class Found(NamedTuple):
    """One frame's boxes."""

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
    """Of boxes (..., 4) that broadcast."""
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(
        first[..., :2], second[..., :2]
    )
    shared = sides.clip(0).prod(-1)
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


def suppress_boxes(boxes: Floats, scores: Floats, threshold: float, most: int) -> list[int]:
    """The best, without those whose IoU with a better one is above the threshold."""
    order, kept = np.argsort(-scores, kind="stable"), list[int]()
    while len(order) and len(kept) < most:
        kept.append(int(order[0]))
        order = order[1:][box_iou(boxes[order[0]], boxes[order[1:]]) <= threshold]
    return kept


def match_boxes(earlier: Floats, later: Floats, above: float) -> list[tuple[int, int]]:
    """The pairs with the most IoU in all, each with more than `above`."""
    overlaps = box_iou(earlier.reshape(-1, 1, 4), later.reshape(1, -1, 4))
    overlaps[overlaps <= above] = 0
    pairs = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
    return [(int(row), int(column)) for row, column in pairs if overlaps[row, column]]


def tubes_of(marks: Iterable[Mark]) -> list[Tube]:
    """A tube goes on while the next frame has its class and track. Without tracks, the boxes must
    also overlap."""
    groups: dict[tuple[str, Hashable], dict[int, list[tuple[float, ...]]]]
    groups = defaultdict(lambda: defaultdict(list))
    for mark in marks:
        groups[mark.label, mark.track][mark.frame].append(mark.box)
    tubes = []
    for (label, track), frames in groups.items():
        runs: list[tuple[int, list[Sequence[float]]]] = []
        going: list[list[Sequence[float]]] = []
        for frame in sorted(frames):
            boxes, going = frames[frame], going if frame - 1 in frames else []
            if track is not None and len(going) == len(boxes) == 1:
                pairs = [(0, 0)]
            else:
                pairs = match_boxes(np.array([run[-1] for run in going]), np.array(boxes), 0)
            continued = {later: going[earlier] for earlier, later in pairs}
            going = [continued.get(number, []) for number in range(len(boxes))]
            runs += [(frame, run) for run in going if not run]
            for run, box in zip(going, boxes, strict=True):
                run.append(box)
        tubes += [
            Tube(label, start, np.array(run, float), np.ones(len(run))) for start, run in runs
        ]
    return sorted(tubes, key=lambda tube: tube.start)
