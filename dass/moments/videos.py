"""A video's features in 256 bins, and the way between its times and its place in them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dass.data.features import Features
from dass.moments.config import BINS

_VALUES_AT_ONCE = 2**22


def binned(features: Features) -> NDArray[np.float32]:
    """(256, channels): means of unit vectors. As published, the edges stop at the last vector."""
    frames, step = features.frames, max(1, _VALUES_AT_ONCE // features.channels)
    edges = np.minimum(np.round(np.arange(BINS + 1) * frames / BINS).astype(int), frames - 1)
    starts, stops = edges[:-1], np.maximum(edges[1:], edges[:-1] + 1)
    sums = np.zeros((BINS, features.channels))
    for first in range(0, frames, step):
        part = features.read(first, first + step).T.astype(np.float64)
        part /= np.linalg.norm(part, axis=1, keepdims=True).clip(1e-12)
        for index in np.flatnonzero((starts < first + step) & (stops > first)):
            sums[index] += part[max(starts[index] - first, 0) : stops[index] - first].sum(0)
    return np.asarray(sums / (stops - starts)[:, None], np.float32)


@dataclass(frozen=True)
class Clock:
    """Between places among a video's vectors, from 0 to their number, and seconds."""

    places: NDArray[np.float64]
    times: NDArray[np.float64]

    @staticmethod
    def of(features: Features, duration: float | None) -> "Clock | None":
        """Without timestamps, the vectors are spread evenly over the duration."""
        if origin := features.origin:
            times = origin.times[origin.edges]
            return Clock(np.arange(features.frames + 1.0), times)
        return (
            Clock(np.array([0.0, features.frames]), np.array([0, duration])) if duration else None
        )

    def seconds(self, places: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(np.interp(np.asarray(places, float), self.places, self.times))

    def place(self, seconds: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(np.interp(np.asarray(seconds, float), self.times, self.places))
