"""Joins boxes through time: into a track for each person, or into YOWO's tubes for each class."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dass.tubes.boxes import Detections, Floats, Tube, box_iou, match_boxes, tube_iou

# The objectness that a box needs to continue a track, and to start one.
_TO_CONTINUE, _TO_START = 0.1, 0.25
_MIN_IOU = 0.1
_MAX_MISSED, _MIN_FRAMES = 5, 4

# A frame number, and one row that holds the box, its objectness and its class probabilities.
_Observation = tuple[int, Floats]
_ALPHA, _BETA = 0.5, 1.0
_MAX_TUBES, _NMS_IOU = 3, 0.3


class Track(NamedTuple):
    """One person from frame `start` on. Missed frames are interpolated, with objectness 0."""

    start: int
    boxes: Floats
    objectness: Floats
    probabilities: Floats


def find_tracks(frames: Iterable[Detections]) -> list[Track]:
    """Matches each frame's boxes to the tracks whose last boxes they overlap most."""
    tracks: list[list[_Observation]] = []
    active: list[list[_Observation]] = []
    seen = 0
    for number, found in enumerate(frames):
        rows, seen = np.column_stack(found)[found.objectness >= _TO_CONTINUE], number + 1
        active = [track for track in active if number - track[-1][0] <= _MAX_MISSED + 1]
        waiting = list(active)
        # Match confident boxes first, so that a doubtful box cannot divert a track.
        for is_confident in (True, False):
            own = rows[(rows[:, 4] >= _TO_START) == is_confident]
            last = np.array([track[-1][1][:4] for track in waiting])
            owners = {box: waiting[track] for track, box in match_boxes(last, own[:, :4], _MIN_IOU)}
            for box, row in enumerate(own):
                if box in owners:
                    owners[box].append((number, row))
                elif is_confident:
                    tracks.append([(number, row)])
                    active.append(tracks[-1])
            waiting = [track for track in waiting if track[-1][0] < number]
    return [_filled(track) for track in tracks if len(track) >= min(_MIN_FRAMES, seen)]


def _filled(observations: list[_Observation]) -> Track:
    numbers, rows = map(np.array, zip(*observations, strict=True))
    every = np.arange(numbers[0], numbers[-1] + 1)
    table = np.stack([np.interp(every, numbers, column) for column in rows.T], 1)
    return Track(int(every[0]), table[:, :4], table[:, 4] * np.isin(every, numbers), table[:, 5:])


def link(frames: Sequence[Detections], classes: Sequence[str]) -> list[Tube]:
    """Finds up to three tubes of each class, in time linear in the number of frames."""
    filled = _without_empty(frames)
    boxes, scores = [own.boxes for own in filled], [own.scores.T for own in filled]
    is_taken, every = [np.zeros(own.shape, bool) for own in scores], np.arange(len(classes))
    tubes: list[list[Tube]] = [[] for _ in classes]
    for _ in range(min(_MAX_TUBES, min(map(len, boxes), default=0))):
        paths = best_paths(boxes, scores, is_taken)
        steps = list(zip(paths, boxes, scores, is_taken, strict=True))
        own_boxes = np.stack([frame[chosen] for chosen, frame, _, _ in steps], 1)
        own_scores = np.stack([frame[every, chosen] for chosen, _, frame, _ in steps], 1)
        for chosen, _, _, taken in steps:
            taken[every, chosen] = True
        for number, label in enumerate(classes):
            tubes[number].append(Tube(label, 0, own_boxes[number], own_scores[number]))
    return [tube for own in tubes for tube in _suppressed(own)]


def best_paths(
    boxes: Sequence[Floats], scores: Sequence[Floats], is_taken: Sequence[NDArray[np.bool_]]
) -> list[NDArray[np.intp]]:
    """Chooses each frame's box for each class with the Viterbi algorithm.

    Each frame's `scores` and `is_taken` are (classes, boxes). A link between boxes of adjacent
    frames scores s + s′ + α·s·s′ + β·IoU if they overlap, and otherwise 0.
    """
    values, choices = np.where(is_taken[-1], -np.inf, 0), []
    for frame in reversed(range(len(boxes) - 1)):
        overlaps = box_iou(boxes[frame][:, None], boxes[frame + 1])
        own, later = scores[frame][:, :, None], scores[frame + 1][:, None]
        links = (overlaps > 0) * (own + later + _ALPHA * own * later + _BETA * overlaps)
        totals = links + values[:, None]
        choices.append(totals.argmax(2))
        values = np.where(is_taken[frame], -np.inf, totals.max(2))
    # A video of one frame has no links, so its boxes' own scores decide.
    path = [(values + scores[0] * (len(boxes) == 1)).argmax(1)]
    for choice in reversed(choices):
        path.append(choice[np.arange(len(choice)), path[-1]])
    return path


def _without_empty(frames: Sequence[Detections]) -> list[Detections]:
    """Fills each empty frame with the boxes of the nearest other frame; the earlier on a tie."""
    full = np.flatnonzero([len(own.boxes) for own in frames])
    nearest = ((full[:-1] + full[1:]) / 2).searchsorted(np.arange(len(frames)))
    return [frames[number] for number in full[nearest]] if len(full) else []


def _suppressed(tubes: list[Tube]) -> list[Tube]:
    kept: list[Tube] = []
    for tube in sorted(tubes, key=lambda tube: -tube.score):
        if all(tube_iou(tube, better) <= _NMS_IOU for better in kept):
            kept.append(tube)
    return kept
