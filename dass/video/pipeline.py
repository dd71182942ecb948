"""Steps over a stream of frames, each of which holds a bounded number of them."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")
Number = TypeVar("Number", np.uint8, np.float32)

_AHEAD = 2


def ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Makes the next ones in another thread, while the caller works on this one."""
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(next, items, None) for _ in range(_AHEAD))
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
    """One around each item. Past an end it holds `outside` of the item at that end."""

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
    """Bilinear. With `smooth`, shrinking averages all pixels and so does not alias."""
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
