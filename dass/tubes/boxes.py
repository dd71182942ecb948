"""Boxes, tubes and anchors. A box is (x1, y1, x2, y2) in pixels from 0; x2 and y2 are exclusive."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

Floats = NDArray[np.float64]
_MAX_ITERATIONS = 100
# Fewer equal gaps between annotated frames could be chance.
_MIN_STEPS = 5


@dataclass(frozen=True, eq=False)
class Tube:
    """One action of one person, with a box in each of a run of consecutive frames.

    Attributes:
        label: The action's class.
        start: The first frame, counted from 0.
        boxes: The (frames, 4) boxes as x1, y1, x2, y2, in pixels from 0. x2 and y2 are exclusive.
        scores: The (frames,) scores of the boxes.
        step: In a true tube, every `step`th box was annotated, and the others are interpolated.
    """

    label: str
    start: int
    boxes: Floats
    scores: Floats
    step: int = 1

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


def annotation_step(videos: Iterable[Iterable[Mark]]) -> int:
    """N if these videos were plainly annotated at every Nth frame, and otherwise 1."""
    frames = (np.unique([mark.frame for mark in marks]) for marks in videos)
    gaps = Counter(gap for own in frames for gap in np.diff(own).tolist())
    step = min(gaps, default=1)
    return step if gaps[step] >= max(_MIN_STEPS, gaps.total() / 2) else 1


def as_annotated(tubes: Iterable[Tube]) -> list[Tube]:
    """The tubes without their interpolated boxes, so that such a tube falls into single frames."""
    parts = []
    for tube in tubes:
        size = len(tube.boxes) if tube.step == 1 else 1
        for n in range(0, len(tube.boxes), max(size, tube.step)):
            own = slice(n, n + size)
            parts.append(Tube(tube.label, tube.start + n, tube.boxes[own], tube.scores[own]))
    return parts


def tubes_of(marks: Iterable[Mark], step: int = 1) -> list[Tube]:
    """Joins boxes that were annotated at every `step`th frame into tubes.

    A tube continues while the next such frame has a box of its class and track. Boxes without a
    track must also overlap, unless `step` is above 1 and there is only one.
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
            boxes, active = frames[frame], active if frame - step in frames else []
            if (track is not None or step > 1) and len(active) == len(boxes) == 1:
                pairs = [(0, 0)]
            else:
                pairs = match_boxes(np.array([run[-1] for run in active]), np.array(boxes), 0)
            continued = {later: active[earlier] for earlier, later in pairs}
            active = [continued.get(number, []) for number in range(len(boxes))]
            runs += [(frame, run) for run in active if not run]
            for run, box in zip(active, boxes, strict=True):
                run.append(box)
        for start, run in runs:
            places = np.arange((len(run) - 1) * step + 1) / step
            sides = [np.interp(places, range(len(run)), own) for own in np.transpose(run)]
            tubes.append(Tube(label, start, np.stack(sides, 1), np.ones(len(places)), step))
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
