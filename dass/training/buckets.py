"""A CUDA graph has fixed shapes, so videos are padded to one of a few lengths."""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

MAX_BUCKETS = 6
# The kernels' tile: padding up to it is free.
GRANULE = 64


def choose_buckets(lengths: Iterable[int], most: int = MAX_BUCKETS) -> list[int]:
    """At most `most` sizes, ascending, that hold the videos in the fewest frames."""
    counts = Counter(-(-length // GRANULE) * GRANULE for length in lengths)
    sizes = sorted(counts)
    videos_below = np.cumsum([0, *(counts[size] for size in sizes)])
    # For the videos of the first n sizes: the fewest frames so far, and the buckets that give it.
    frames = np.array([0, *[np.inf] * len(sizes)])
    buckets: list[list[int]] = [[] for _ in frames]
    for _ in range(most):
        # Downwards, so that each n builds on the previous round's results.
        for n in range(len(sizes), 0, -1):
            totals = frames[:n] + (videos_below[n] - videos_below[:n]) * sizes[n - 1]
            best = int(totals.argmin())
            frames[n], buckets[n] = totals[best], [*buckets[best], sizes[n - 1]]
    return buckets[-1]


def bucket_for(length: int, buckets: Sequence[int]) -> int:
    return buckets[bisect.bisect_left(buckets, length)]
