"""Turns a file's timestamps, which may be faulty, into a start and an end for each frame."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item")

# H.264 and H.265 reorder a frame by at most this many positions.
_REORDERED = 16
# Matroska rounds times to milliseconds.
_ROUNDING_SECONDS = 1e-3


class Timed(NamedTuple, Generic[Item]):
    item: Item
    start: float
    end: float


def timed(
    stamped: Iterable[tuple[Item, float | None]], step: float, zero: float | None = None
) -> Iterator[Timed[Item]]:
    """Gives each item a start and an end in seconds, counted from `zero` or else the first stamp.

    The items keep their order and get the timestamps in rising order. `step` is the usual frame
    duration, and becomes the duration of the last item.
    """
    held = None
    for item, stamp in _sorted(_continuous(stamped, step)):
        if held is None or zero is None:
            zero = stamp if zero is None else min(zero, stamp)
            start = round(stamp - zero, 5)
        else:
            start = max(held.start, round(stamp - zero, 6))
            yield held._replace(end=start)
        held = Timed(item, start, round(start + step, 6))
    if held is not None:
        yield held


def _continuous(
    stamped: Iterable[tuple[Item, float | None]], step: float
) -> Iterator[tuple[Item, float]]:
    """Continues from the previous frame where a timestamp is missing or the clock restarts."""
    shift, latest = 0.0, None
    recent: deque[float] = deque(maxlen=_REORDERED + 1)
    for item, stamp in stamped:
        following = 0.0 if latest is None else latest + step
        if stamp is not None and recent:
            # Reordering can put a stream's early frames before its first timestamp.
            leading = _REORDERED * step if len(recent) <= _REORDERED else 0.0
            if stamp + shift < min(recent) - leading:
                shift = following - stamp
        time = following if stamp is None else stamp + shift
        latest = time if latest is None else max(latest, time)
        recent.append(time)
        yield item, time


def _sorted(stamped: Iterable[tuple[Item, float]]) -> Iterator[tuple[Item, float]]:
    items: deque[Item] = deque()
    stamps: list[float] = []
    for item, stamp in stamped:
        items.append(item)
        heapq.heappush(stamps, stamp)
        if len(items) > _REORDERED:
            yield items.popleft(), heapq.heappop(stamps)
    while items:
        yield items.popleft(), heapq.heappop(stamps)


def ticks_before(seconds: float, fps: float) -> int:
    """Counts the times 0, 1/fps, 2/fps, ... that come before `seconds`. The count is at least 1."""
    return max(1, math.ceil((seconds - min(_ROUNDING_SECONDS, 0.25 / fps)) * fps))
