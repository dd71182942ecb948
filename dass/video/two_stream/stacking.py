"""The temporal network's input, and the crops of both networks' inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from dass.video.decoding import Picture
from dass.video.flow import Field
from dass.video.two_stream.config import TRAJECTORY, Config


class Sample(NamedTuple):
    picture: Picture
    # (height, width, 2·length), as x, y, x, y, ...
    stack: NDArray[np.float32]

    def cropped(self, top: int, left: int, side: int) -> "Sample":
        place = slice(top, top + side), slice(left, left + side)
        return Sample(self.picture[place], self.stack[place])

    def mirrored(self) -> "Sample":
        signs = np.resize(np.array([-1, 1], np.float32), self.stack.shape[2])
        return Sample(self.picture[:, ::-1], self.stack[:, ::-1] * signs)

    def ten_crops(self, side: int) -> list["Sample"]:
        low, right = (size - side for size in self.picture.shape[:2])
        corners = (0, 0), (0, right), (low, 0), (low, right), (low // 2, right // 2)
        crops = [self.cropped(top, left, side) for top, left in corners]
        return crops + [crop.mirrored() for crop in crops]


def stacked(
    forward: Sequence[Field], backward: Sequence[Field], config: Config
) -> NDArray[np.float32]:
    """Each direction's fields start at the sample's frame, and lead away from it."""
    fields = [*forward, *backward]
    if config.stacking == TRAJECTORY:
        fields = along_trajectories(forward) + along_trajectories(backward)
    stack = np.asarray(cv2.merge(fields), np.float32)
    if config.subtract_mean:
        stack -= np.array([cv2.mean(field)[:2] for field in fields], np.float32).ravel()
    return stack


def along_trajectories(fields: Sequence[Field]) -> list[Field]:
    """Field k at each pixel is the motion where that pixel has got to after k frames."""
    if not fields:
        return []
    traced = [fields[0]]
    points = np.indices(fields[0].shape[:2], np.float32)[::-1].transpose(1, 2, 0)
    for field in fields[1:]:
        points = points + traced[-1]
        moved = cv2.remap(
            field, points[..., 0], points[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
        traced.append(np.asarray(moved, np.float32))
    return traced


def as_batch(samples: Sequence[Sample]) -> list[NDArray[np.generic]]:
    return [np.stack(stream) for stream in zip(*samples, strict=True)]
