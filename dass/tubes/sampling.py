"""Draws augmented training clips from videos whose frames are kept on disk as JPEG."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dass.errors import DassError
from dass.tubes.boxes import as_annotated
from dass.tubes.config import ANNOTATED, Config
from dass.tubes.corpus import Annotated
from dass.tubes.network import Truth
from dass.video.colours import Picture
from dass.video.pipeline import resized
from dass.video.store import Store

_JITTER, _HUE, _SCALE = 0.2, 0.1, 1.5
# A true box is dropped if the crop leaves no more than this fraction of its area.
_MIN_VISIBLE = 0.25


class StoredVideo:
    def __init__(self, video: Annotated, classes: list[str], config: Config, store: Store) -> None:
        self.store, self.config = store, config
        # Frames are stored larger than the input, so that crops keep their resolution.
        side = round(config.size * (1 + _JITTER))
        self.frames = [store.put(resized(picture, side, side)) for picture in video.pictures()]
        rows, is_sparse = [np.zeros((0, 6))], config.frames == ANNOTATED
        for tube in as_annotated(video.tubes) if is_sparse else video.tubes:
            if tube.end > len(self.frames):
                raise DassError(f"{video.path}: has a box in frame {tube.end}, but ends before it")
            frames, boxes = np.arange(tube.start, tube.end), tube.boxes / (video.shape[::-1] * 2)
            rows.append(np.c_[frames, np.full(len(frames), classes.index(tube.label)), boxes])
        table = np.concatenate(rows)
        table = table[table[:, 0].argsort(kind="stable")]
        self.box_frames, self.classes = table[:, :2].astype(np.int64).T
        self.boxes = table[:, 2:]
        self.key_frames = np.unique(self.box_frames) if is_sparse else np.arange(len(self.frames))

    def sample(self, key: int, random: np.random.Generator) -> tuple[NDArray[np.uint8], Truth]:
        """Returns the clip that ends at frame `key`, with one random crop, flip and tint."""
        size, step = self.config.size, 1 + random.integers(self.config.most_frame_step)
        numbers = (key - step * np.arange(self.config.length)[::-1]).clip(0)
        left, top, right, bottom = random.uniform(-_JITTER, _JITTER, 4) + np.array([0, 0, 1, 1])
        if random.random() < 0.5:
            left, right = right, left
        origin, extent = np.array([left, top]), np.array([right - left, bottom - top])
        pictures = [self.store.get(self.frames[number]) for number in numbers]
        # The matrix maps pixel centres of the clip to pixel centres of the stored frames.
        side = len(pictures[0])
        scale = extent * side / size
        matrix = np.c_[np.diag(scale), origin * side + (scale - 1) / 2]
        options: Any = {"flags": cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP}
        clip = np.concatenate(
            [cv2.warpAffine(p, matrix, (size, size), **options) for p in pictures]
        )

        own = slice(*self.box_frames.searchsorted([key, key + 1]))
        corners = np.sort((self.boxes[own].reshape(-1, 2, 2) - origin) / extent, 1)
        inside = corners.clip(0, 1)
        is_kept = np.diff(inside, axis=1).prod(2) > _MIN_VISIBLE * np.diff(corners, axis=1).prod(2)
        truth = Truth(inside.reshape(-1, 4)[is_kept[:, 0]], self.classes[own][is_kept[:, 0]])
        return _recoloured(clip, random).reshape(-1, size, size, 3), truth


def _recoloured(picture: NDArray[Any], random: np.random.Generator) -> Picture:
    levels = np.arange(256)
    hue = (levels + round(256 * random.uniform(-_HUE, _HUE))) % 256
    saturation, value = (levels * _SCALE ** random.uniform(-1, 1) for _ in range(2))
    table = np.stack([hue, saturation, value], 1).clip(0, 255).astype(np.uint8)[None]
    changed = cv2.LUT(cv2.cvtColor(picture, cv2.COLOR_RGB2HSV_FULL), table)
    return np.asarray(cv2.cvtColor(changed, cv2.COLOR_HSV2RGB_FULL), np.uint8)


class Sampler:
    """Draws key frames uniformly. A batch depends only on the seed and the step."""

    def __init__(self, videos: Sequence[StoredVideo], config: Config) -> None:
        self.videos, self.config = videos, config
        self.starts = np.cumsum([0, *(len(video.key_frames) for video in videos)])

    def batch(self, step: int) -> tuple[NDArray[np.uint8], list[Truth]]:
        random, samples = np.random.default_rng([self.config.seed, step]), []
        for drawn in random.integers(self.starts[-1], size=self.config.batch_size):
            number = self.starts.searchsorted(drawn, "right") - 1
            video = self.videos[number]
            samples.append(video.sample(video.key_frames[drawn - self.starts[number]], random))
        return np.stack([clip for clip, _ in samples]), [truth for _, truth in samples]
