"""Follows each person through time, whatever they do."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dass.tubes.boxes import Floats, Found, match_boxes

# A box of that much objectness may continue a track, and may start one.
_TO_CONTINUE, _TO_START = 0.1, 0.25
_MIN_IOU = 0.1
_MAX_MISSED, _MIN_FRAMES = 5, 4

# A frame's number, and its box, objectness and probabilities in a row.
_Sighting = tuple[int, Floats]


class Track(NamedTuple):
    """A row for each frame from `start`. Where the person was missed, objectness is 0."""

    start: int
    boxes: Floats
    objectness: Floats
    probabilities: Floats


def find_tracks(frames: Iterable[Found]) -> list[Track]:
    """Frame by frame, the tracks take the boxes that overlap their last ones most."""
    tracks: list[list[_Sighting]] = []
    going: list[list[_Sighting]] = []
    seen = 0
    for number, found in enumerate(frames):
        rows, seen = np.column_stack(found)[found.objectness >= _TO_CONTINUE], number + 1
        going = [track for track in going if number - track[-1][0] <= _MAX_MISSED + 1]
        waiting = list(going)
        # The sure boxes choose first, so that a doubtful one cannot lead a track away.
        for is_sure in (True, False):
            own = rows[(rows[:, 4] >= _TO_START) == is_sure]
            last = np.array([track[-1][1][:4] for track in waiting])
            owners = {box: waiting[track] for track, box in match_boxes(last, own[:, :4], _MIN_IOU)}
            for box, row in enumerate(own):
                if box in owners:
                    owners[box].append((number, row))
                elif is_sure:
                    tracks.append([(number, row)])
                    going.append(tracks[-1])
            waiting = [track for track in waiting if track[-1][0] < number]
    return [_filled(track) for track in tracks if len(track) >= min(_MIN_FRAMES, seen)]


def _filled(sightings: list[_Sighting]) -> Track:
    numbers, rows = map(np.array, zip(*sightings, strict=True))
    every = np.arange(numbers[0], numbers[-1] + 1)
    table = np.stack([np.interp(every, numbers, column) for column in rows.T], 1)
    return Track(int(every[0]), table[:, :4], table[:, 4] * np.isin(every, numbers), table[:, 5:])
