"""Optical flow between neighbouring frames, from OpenCV."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from dass.errors import MissingExtraError
from dass.video.colours import Picture
from dass.video.pipeline import windows

# (height, width, 2): how far each pixel moves to the right and down.
Field = NDArray[np.float32]

DIS, TV_L1 = METHODS = ("dis", "tv-l1")


class FlowFrame(NamedTuple):
    picture: Picture
    forward: Field  # flow to the next frame; zero for the last frame
    backward: Field | None  # flow to the previous frame; zero for the first frame


class Flow:
    def __init__(self, method: str) -> None:
        self.solver: cv2.DenseOpticalFlow
        if method == DIS:
            self.solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        elif hasattr(cv2, "optflow"):
            self.solver = cv2.optflow.DualTVL1OpticalFlow.create()
        else:
            raise MissingExtraError(
                "TV-L1 flow needs opencv-contrib-python-headless, but another OpenCV package "
                "shadows it; uninstall every OpenCV package, then install only that one"
            )

    def between(self, grey: Picture, later: Picture) -> Field:
        if np.array_equal(grey, later):
            return np.zeros((*grey.shape, 2), np.float32)
        return np.asarray(self.solver.calc(grey, later, None), np.float32)  # type: ignore[call-overload]


def with_flow(
    pictures: Iterable[Picture], method: str, backward: bool = False
) -> Iterator[FlowFrame]:
    """Pairs each picture with its optical flow. Each flow field is computed only once."""
    flow = Flow(method)
    greys = ((p, np.asarray(cv2.cvtColor(p, cv2.COLOR_RGB2GRAY), np.uint8)) for p in pictures)
    for (_, before), (picture, grey), (_, after) in windows(greys, 1, 1, lambda same: same):
        back = flow.between(grey, before) if backward else None
        yield FlowFrame(picture, flow.between(grey, after), back)
