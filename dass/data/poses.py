"""Turns tracked points into distances and speeds, which say more about behaviour than pixels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from dass.data.features import Features, Scratch
from dass.data.options import CHANNELS_FIRST, ReadOptions
from dass.data.readers.number_tables import CERTAINTIES
from dass.data.readers.tables import words
from dass.errors import DassError

# With more pairs of points than this, an even sample of them is measured.
_MAX_PAIRS = 512
_FRAMES_AT_ONCE = 2**14


@dataclass(frozen=True)
class PoseRecipe:
    """How a run derives its features from a table. The numbers are those of the table's columns.

    A frame's features depend on no later frame, so a causal model can stream them.
    """

    points: list[list[int]]  # each point's x, y and any z
    likelihoods: list[int | None]
    others: list[int]  # the columns that are passed on as they are
    pairs: list[tuple[int, int]]  # the points whose distance is measured
    min_likelihood: float

    @property
    def channels(self) -> int:
        return len(self.pairs) + 2 * len(self.points) + len(self.points[0]) + len(self.others)

    def describe(self) -> str:
        return (
            f"The features are poses of {len(self.points)} points, so the model gets their "
            "distances, speeds, likelihoods and centre. A point with a likelihood below "
            f"{self.min_likelihood:g} stays where it was last seen. --no-poses keeps the columns "
            "as they are."
        )

    def applied(self, table: Features, scratch: Scratch, pace: float = 1) -> Features:
        """The derived features. `pace` of the table's frames last as long as one in training."""
        derived, last = np.empty((self.channels, table.frames), np.float32), None
        for start in range(0, table.frames, _FRAMES_AT_ONCE):
            part = table.read(start, start + _FRAMES_AT_ONCE, frugal=False)
            derived[:, start : start + _FRAMES_AT_ONCE], last = self.continued(part, last, pace)
        opener = scratch.store(derived, table.source)
        stored = {"layout": CHANNELS_FIRST, "step": 1, "first": 0, "order": None}
        return replace(table, opener=opener, channels=self.channels, **stored)  # type: ignore[arg-type]

    def continued(self, table: Any, last: Any, pace: float = 1) -> tuple[Any, Any]:
        """The features of a recording's next frames, and the `last` for those after them."""
        joined = table if last is None else np.concatenate([last, table], 1)
        with np.errstate(over="ignore", invalid="ignore"):
            derived, positions = self.derive(joined, np, pace)
        final = joined[:, -1:].copy()
        final[self.points] = positions[..., -1:]
        return derived[:, joined.shape[1] - table.shape[1] :], final

    def derive(self, table: Any, xp: ModuleType, pace: float = 1) -> tuple[Any, Any]:
        """From (columns, frames): the features, and the (points, axes, frames) that they measure.

        `xp` is NumPy, or torch for an export. Square roots make small distances and speeds count.
        """
        frames, axes = xp.arange(table.shape[1]), len(self.points[0])
        points = table[xp.asarray(self.points)]
        is_there = ~xp.isnan(points.sum(1))
        points = xp.where(is_there[:, None], points, 0)
        # A point that the first frame lacks starts among the others.
        count = xp.asarray(is_there[:, :1].sum(0).clip(min=1), dtype=points.dtype)
        points = xp.where(is_there[:, None], points, points[..., :1].sum(0) / count)
        is_unrated = xp.asarray([column is None for column in self.likelihoods])[:, None]
        likelihoods = table[xp.asarray([column or 0 for column in self.likelihoods])]
        likelihoods = xp.where(is_unrated | xp.isnan(likelihoods), 1, likelihoods) * is_there
        is_seen = is_there & (likelihoods >= self.min_likelihood) | (frames == 0)
        # For each point and frame, the place in the flat array where the point was last seen.
        latest = xp.where(is_seen.reshape(-1))[0][is_seen.reshape(-1).cumsum(0) - 1]
        by_axis = [points[:, axis].reshape(-1)[latest] for axis in range(axes)]
        points = xp.stack([own.reshape(is_seen.shape) for own in by_axis], 1)

        first, second = xp.asarray(self.pairs).T
        distances = ((points[first] - points[second]) ** 2).sum(1) ** 0.25
        steps = (points - points[..., (frames - 1).clip(min=0)]) * pace
        # A point that is hidden, by the body or by another animal, says something too.
        parts = [distances, (steps**2).sum(1) ** 0.25, likelihoods, points.mean(0)]
        return xp.concatenate(parts + [table[self.others]] * bool(self.others)), points


def find_poses(
    columns: Sequence[str] | None, is_tracked: bool, options: ReadOptions, source: object
) -> PoseRecipe | None:
    """The recipe for a table with these columns, or None if they are used as they are."""
    places = {words(name): index for index, name in enumerate(columns or ())}
    names = [name[:-1] for name in places if name[-1:] == ("x",) and (*name[:-1], "y") in places]
    # A sensor has x and y too, but no likelihood.
    rated = [name for name in names if any((*name, word) in places for word in CERTAINTIES)]
    names = names if options.poses or is_tracked else rated
    if options.poses and len(names) < 2:
        raise DassError(
            f"{source}: --poses needs two or more points, with columns such as 'snout x' and "
            "'snout y'"
        )
    if options.poses is False or len(names) < 2:
        return None
    axes = "xyz" if all((*name, "z") in places for name in names) else "xy"
    points = [[places[(*name, axis)] for axis in axes] for name in names]
    likelihoods = [
        next((places[own] for word in CERTAINTIES if (own := (*name, word)) in places), None)
        for name in names
    ]
    # SLEAP also rates each whole animal.
    used = {*itertools.chain(*points), *likelihoods}
    used |= {index for name, index in places.items() if name[-2:] == ("instance", "score")}
    others = [index for index in range(len(columns or ())) if index not in used]
    first, second = np.triu_indices(len(names), 1)
    sample = np.linspace(0, len(first) - 1, min(len(first), _MAX_PAIRS)).round().astype(int)
    pairs = list(zip(first[sample].tolist(), second[sample].tolist(), strict=True))
    return PoseRecipe(points, likelihoods, others, pairs, options.min_likelihood)
