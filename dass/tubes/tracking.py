"""Tracks each person from frame to frame, regardless of their action."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dass.tubes.boxes import Detections, Floats, match_boxes

# The objectness that a box needs to continue a track, and to start one.
_TO_CONTINUE, _TO_START = 0.1, 0.25
_MIN_IOU = 0.1
_MAX_MISSED, _MIN_FRAMES = 5, 4

# A frame number, and one row that holds the box, its objectness and its class probabilities.
_Observation = tuple[int, Floats]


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
