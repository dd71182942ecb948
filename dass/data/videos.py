"""A recording's features with its labels, and the parts that a long one is cut into."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dass.data.features import Features
from dass.errors import DassError
from dass.metrics.labelling import Labels, known_frames


@dataclass(frozen=True)
class Video:
    """One recording's features and labels.

    Attributes:
        name: The name of its files, without their endings.
        stored: Its features on disk; `features()` reads them.
        labels: (frames,) class numbers, which index the data set's `classes.names`. With
            `multi_label` they are 0 and 1 as (frames, classes). An unknown label is −100.
    """

    name: str
    stored: Features
    labels: Labels

    @property
    def path(self) -> Path:
        """The file that holds the features."""
        return Path(self.stored.source)

    def features(self) -> NDArray[np.float32]:
        """Returns (channels, frames), memory-mapped, so a data set need not fit in memory."""
        return self.stored.read()

    def every(self, step: int) -> "Video":
        """Returns the video with only every `step`-th frame, starting with the first."""
        return Video(self.name, self.stored.every(step), self.labels[::step].copy())

    def in_parts(self, count: int) -> list["Video"]:
        """Consecutive parts, which have equal shares of the known frames."""
        known = np.flatnonzero(known_frames(self.labels))
        known = known if len(known) else np.arange(len(self.labels))
        if len(known) < count:
            raise DassError(
                f"{self.path}: has too few labelled frames to be cut into {count} parts"
            )
        cuts = [0, *known[np.arange(1, count) * len(known) // count].tolist(), len(self.labels)]
        return [
            Video(
                part_name(self.name, number, count),
                replace(self.stored.between(a, b), digest=f"{self.stored.digest}:{a}-{b}"),
                self.labels[a:b],
            )
            for number, (a, b) in enumerate(itertools.pairwise(cuts), start=1)
        ]


def part_name(video: str, number: int, count: int) -> str:
    return f"{video}_part{number}of{count}"


class SeenFrames:
    """Finds a video among others by its digest, also if either is only a part of a recording."""

    def __init__(self, names_by_digest: dict[str, str]) -> None:
        self._seen: dict[str, list[tuple[float, float, str]]] = {}
        for digest, name in names_by_digest.items():
            recording, start, stop = _extent(digest)
            self._seen.setdefault(recording, []).append((start, stop, name))

    def name_of(self, digest: str) -> str | None:
        recording, start, stop = _extent(digest)
        return next(
            (n for a, b, n in self._seen.get(recording, ()) if a < stop and start < b), None
        )


def _extent(digest: str) -> tuple[str, float, float]:
    recording, _, frames = digest.partition(":")
    start, stop = map(float, (frames or "0-inf").split("-"))
    return recording, start, stop
