"""One recording's labels: a class for each frame, or a track for each class."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The label of a frame that nobody annotated. The losses ignore the same number.
UNKNOWN = -100

# A frame's class, or with overlapping classes all that it has. None if it is unknown.
FrameLabel = str | tuple[str, ...] | None
Labels = NDArray[np.signedinteger[Any]]


def track_of(labels: Labels, index: int) -> NDArray[np.int8]:
    """For each frame: 1 if it has the class, 0 if it has not, or `UNKNOWN`."""
    if labels.ndim == 2:
        return labels[:, index].astype(np.int8, copy=False)
    return np.where(labels == UNKNOWN, np.int8(UNKNOWN), labels == index)


def known_frames(labels: Labels) -> NDArray[np.bool_]:
    """Whether anything is known about each frame."""
    return np.asarray((labels != UNKNOWN).reshape(len(labels), -1).any(1))


def present_classes(labels: Labels) -> list[int]:
    if labels.ndim == 2:
        return [int(index) for index in np.flatnonzero((labels == 1).any(0))]
    return [int(index) for index in np.unique(labels) if index != UNKNOWN]


def stretches(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """A row of (start, end) for each run of true frames."""
    padded = np.zeros(len(mask) + 2, bool)
    padded[1:-1] = mask
    return np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2)


def renumbered(labels: Labels, numbers: Sequence[int] | NDArray[np.int64]) -> NDArray[np.int64]:
    """Class k of (frames,) labels becomes `numbers[k]`. Unknown frames stay unknown."""
    return np.where(labels == UNKNOWN, UNKNOWN, np.take(numbers, labels, mode="clip"))


@dataclass(frozen=True, eq=False)
class Labelling:
    """A recording's true or predicted labels.

    Attributes:
        classes: The names that `values` refer to.
        values: Class numbers as (frames,) or, if classes may overlap, 0 and 1 as (frames, classes).
            Either may hold `UNKNOWN`.
        times: The start of each frame and the end of the last, in seconds, if they are known.
        probabilities: For a prediction: of each frame's own class as (frames,), or of every class
            as (frames, classes).
    """

    classes: Sequence[str]
    values: Labels
    times: NDArray[np.float64] | None = None
    probabilities: NDArray[np.float32] | None = None

    @staticmethod
    def of(labels: "Labelling | Sequence[str]") -> "Labelling":
        """Takes a class name for each frame."""
        if isinstance(labels, Labelling):
            return labels
        numbers = {name: number for number, name in enumerate(dict.fromkeys(labels))}
        return Labelling(list(numbers), np.array([numbers[name] for name in labels]))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_multi_label(self) -> bool:
        return self.values.ndim == 2

    @property
    def edges(self) -> NDArray[np.float64]:
        """`times`, or the frame numbers if there are none."""
        return np.arange(len(self) + 1.0) if self.times is None else self.times

    def at_rate(self, fps: float | None) -> "Labelling":
        """With times from a frame rate, unless it has its own."""
        if self.times is not None or not fps:
            return self
        return replace(self, times=np.arange(len(self) + 1) / fps)

    def names(self) -> list[FrameLabel]:
        if not self.is_multi_label:
            return [None if k == UNKNOWN else self.classes[k] for k in self.values.tolist()]
        starts = np.flatnonzero(np.diff(self.values, axis=0, prepend=2).any(1))
        names: list[FrameLabel] = []
        for row, length in zip(self.values[starts], np.diff(starts, append=len(self)), strict=True):
            own = tuple(self.classes[index] for index in np.flatnonzero(row == 1).tolist())
            names += [None if (row == UNKNOWN).all() else own] * length
        return names

    def present(self) -> list[str]:
        """The classes that some frame has."""
        return [self.classes[index] for index in present_classes(self.values)]

    def track(self, name: str) -> NDArray[np.int8]:
        """As `track_of`. No known frame has a class that is not among `classes`."""
        if name in self.classes:
            return track_of(self.values, self.classes.index(name))
        return np.where(known_frames(self.values), np.int8(0), np.int8(UNKNOWN))

    def tracks(self, names: Iterable[str]) -> "Labelling":
        """With a track for each of these classes."""
        names = list(names)
        return Labelling(names, np.stack([self.track(name) for name in names], 1), self.times)
