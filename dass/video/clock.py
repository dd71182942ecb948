"""From a file's timestamps, with all their faults, to a start and an end for each frame."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item")

# H.264 and H.265 move a frame no further than this.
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
    """Items keep their order, and get the stamps in rising order, counted from `zero`.

    That is by default the first stamp. `step` is the usual time between two, and the last item's.
    """
    held = None
    for item, stamp in _sorted(_unbroken(stamped, step)):
        if held is None or zero is None:
            zero = stamp if zero is None else min(zero, stamp)
            start = round(stamp - zero, 5)
        else:
            start = max(held.start, round(stamp - zero, 6))
            yield held._replace(end=start)
        held = Timed(item, start, round(start + step, 6))
    if held is not None:
        yield held


def _unbroken(
    stamped: Iterable[tuple[Item, float | None]], step: float
) -> Iterator[tuple[Item, float]]:
    """A stamp that is missing, or that starts over as in joined recordings, follows the others."""
    shift, latest = 0.0, None
    recent: deque[float] = deque(maxlen=_REORDERED + 1)
    for item, stamp in stamped:
        following = 0.0 if latest is None else latest + step
        if stamp is not None and recent:
            # A stream's first frames may lie before the one that it starts with.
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
    """How many of the times 0, 1/fps, 2/fps, ... come before `seconds`. The first always does."""
    return max(1, math.ceil((seconds - min(_ROUNDING_SECONDS, 0.25 / fps)) * fps))
