"""Streaming steps over frames, each with bounded memory, and the interface of a backbone."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dass.video.colours import Picture

Item = TypeVar("Item")
Number = TypeVar("Number", np.uint8, np.float32)

_PREFETCHED = 2
# One array per input stream (such as RGB and flow), with a row for each frame.
Batch = list[NDArray[Any]]


def prefetch(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Produces the next items in another thread while the caller works on the current one."""
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(next, items, None) for _ in range(_PREFETCHED))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    items = iter(items)
    while batch := list(itertools.islice(items, size)):
        yield batch


def windows(
    items: Iterable[Item], before: int, after: int, outside: Callable[[Item], Item]
) -> Iterator[list[Item]]:
    """Yields a window around each item, padded at the ends with `outside(first or last item)`."""

    def padded() -> Iterator[Item]:
        item = None
        for index, item in enumerate(items):
            if index == 0:
                yield from [outside(item)] * before
            yield item
        if item is not None:
            yield from [outside(item)] * after

    window: deque[Item] = deque(maxlen=before + 1 + after)
    for item in padded():
        window.append(item)
        if len(window) == window.maxlen:
            yield list(window)


def resized(
    image: NDArray[Number], height: int, width: int, smooth: bool = True
) -> NDArray[Number]:
    """Resizes bilinearly. With `smooth`, shrinking averages all pixels to avoid aliasing."""
    # OpenCV halves several times faster than it shrinks by any other factor.
    rows, columns = image.shape[:2]
    if smooth and rows % 2 == columns % 2 == 0 and rows > 2 * height and columns > 2 * width:
        return resized(resized(image, rows // 2, columns // 2), height, width)
    shrinks = smooth and height <= rows and width <= columns
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(image, (width, height), interpolation=method), image.dtype)


def with_short_side(image: NDArray[Number], side: int, smooth: bool = True) -> NDArray[Number]:
    height, width = (round(n * side / min(image.shape[:2])) for n in image.shape[:2])
    return resized(image, height, width, smooth)


class Backbone(Protocol):
    """The interface of a network that turns frames into feature vectors."""

    channels: int
    # Everything that affects the features, and the weights' location. Stored beside the features.
    settings: dict[str, Any]
    uses_motion: bool

    def prepare(self, pictures: Iterable[Picture]) -> Iterator[Batch]:
        """Turns pictures into batches. It runs in a second thread, in parallel with `embed`."""

    def embed(self, batch: Batch) -> Tensor:
        """Returns the batch's features as (frames, channels)."""


def as_batch(samples: Iterable[Sequence[NDArray[Any]]]) -> Batch:
    """Stacks samples that each hold one array per stream."""
    return [np.stack(stream) for stream in zip(*samples, strict=True)]


def channels_first(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device).movedim(-1, 1).float()
