"""Finds and stores clips, and cuts them into frames with stacks of optical flow."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from dass.data.video_files import videos_in
from dass.errors import DassError
from dass.video.colours import Picture
from dass.video.decoding import read_pictures
from dass.video.flow import Field, with_flow
from dass.video.pipeline import with_short_side
from dass.video.store import Store, Stored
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
    """Stacks flow fields as channels. Both lists start at the sample's frame and lead away."""
    fields = [*forward, *backward]
    if config.stacking == TRAJECTORY:
        fields = along_trajectories(forward) + along_trajectories(backward)
    stack = np.asarray(cv2.merge(fields), np.float32)
    if config.subtract_mean:
        stack -= np.array([cv2.mean(field)[:2] for field in fields], np.float32).ravel()
    return stack


def along_trajectories(fields: Sequence[Field]) -> list[Field]:
    """Resamples field k at the position that each pixel has reached after k frames."""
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


def find_clips(root: Path) -> dict[str, list[Path]]:
    """Returns the clips of each class, from a folder with a subfolder per class."""
    if not root.is_dir():
        raise DassError(f"{root}: no such folder")
    folders = sorted(p for p in root.iterdir() if p.is_dir() and not p.name.startswith((".", "__")))
    if not folders:
        raise DassError(f"{root}: needs a folder of clips for each class")
    found = {folder.name: videos_in(folder) for folder in folders}
    for name, paths in found.items():
        if not paths:
            raise DassError(f"{root / name}: holds no clips; each folder in {root} is a class")
    return found


class Clip:
    """A clip whose frames and flow are computed once and stored as JPEG, as in the paper."""

    def __init__(self, path: Path, config: Config, store: Store) -> None:
        self.config, self.store = config, store
        self.pictures: list[Stored] = []
        self.forward: list[Stored] = []
        self.backward: list[Stored] = []
        scaled = (with_short_side(picture, config.short_side) for picture in read_pictures(path))
        for picture, forward, backward in with_flow(scaled, config.flow, config.bidirectional):
            self.pictures.append(store.put(picture))
            self.forward.append(store.put_field(forward))
            self.backward += [] if backward is None else [store.put_field(backward)]
        self.behind = config.length // 2 if config.bidirectional else 0
        self.ahead = config.length - self.behind

    @property
    def starts(self) -> range:
        """The frames with room for a whole flow stack, or the best frame of a shorter clip."""
        frames = len(self.pictures)
        first = min(self.behind, frames // 2)
        return range(first, max(first + 1, frames - self.ahead))

    def sample(self, frame: int) -> Sample:
        # The field at each end is zero, so repeating it pads the stack with zeros.
        last = len(self.pictures) - 1
        forward = [self.forward[min(frame + k, last)] for k in range(self.ahead)]
        backward = [self.backward[max(frame - k, 0)] for k in range(self.behind)]
        fields = ([self.store.get_field(p) for p in places] for places in (forward, backward))
        stack = stacked(next(fields), next(fields), self.config)
        return Sample(self.store.get(self.pictures[frame]), stack)
