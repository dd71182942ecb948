"""A feature file as it is stored, before its time axis and its columns are chosen."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dass.data import limits
from dass.data.features import ASK_FOR_LAYOUT, Features, Scratch, column_order
from dass.data.options import CHANNELS_FIRST, FRAMES_FIRST, LAYOUTS, ReadOptions
from dass.data.origins import Origin, origin_path, read_origin
from dass.data.poses import PoseRecipe
from dass.data.readers import tables
from dass.data.readers.arrays import Column, Opener, StoredArray
from dass.data.readers.registry import read_features
from dass.data.readers.timeline import Timeline
from dass.errors import DassError


@dataclass(frozen=True)
class FeatureFile:
    source: str
    opener: Opener
    shape: tuple[int, int]
    origin: Origin | None = None
    # The rest is for tables, as in `StoredArray`.
    table: list[Column] | None = None
    has_names: bool = False
    left_out: Sequence[str] = ()
    timeline: Timeline | None = None
    unplaced: "FeatureFile | None" = None
    # The stored columns that `table` and `shape` are narrowed to.
    picked: list[int] | None = None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.table or ()]

    @property
    def columns(self) -> list[str] | None:
        """The names that a run stores, and matches other tables by."""
        return self.names if self.has_names else None

    @property
    def is_tracked(self) -> bool:
        """Whether it has the form of a pose tracker's file."""
        return any(column.is_tracked for column in self.table or ())

    def orientations(self, layout: str | None) -> list[Features]:
        """Returns the features in each possible layout. Named columns mean a row for each frame."""
        if self.origin or self.has_names:
            layout = CHANNELS_FIRST if self.origin else FRAMES_FIRST
        sizes = {CHANNELS_FIRST: self.shape, FRAMES_FIRST: self.shape[::-1]}
        times, rate = (self.timeline.times, self.timeline.rate) if self.timeline else (None, None)
        if times is not None and 2 * times[0] > times[-1]:
            # A clock that started long before the recording, such as Unix time.
            times = times - times[0]
        return [
            Features(
                self.source,
                self.opener,
                each,
                *sizes[each],
                1,
                self.picked,
                self.origin,
                times,
                rate,
            )
            for each in (LAYOUTS if layout is None else [layout])
        ]

    def narrowed(self, indices: Sequence[int]) -> "FeatureFile":
        """The table with only those columns, in that order."""
        table = self.table or []
        if list(indices) == list(range(len(table))):
            return self
        if not indices:
            raise DassError(f"{self.source}: none of its columns is left; name some with --column")
        return replace(
            self,
            shape=(self.shape[0], len(indices)),
            table=[table[index] for index in indices],
            has_names=True,
            picked=[self.picked[index] if self.picked else index for index in indices],
            unplaced=self.unplaced and self.unplaced.narrowed(indices),
        )

    def without(self, names: Collection[str]) -> "FeatureFile":
        return self.narrowed([index for index, own in enumerate(self.names) if own not in names])

    def for_run(self, channels: int | None, columns: Sequence[str] | None) -> "FeatureFile":
        """The table with the columns that a run was trained on, in the run's order."""
        if self.table is None or (not self.has_names and channels in self.shape):
            return self
        if not columns:
            doubtful = [column.name for column in self.table if column.doubt]
            return self.without(doubtful) if len(self.table) - len(doubtful) == channels else self
        if not self.has_names and not set(columns) <= set(self.names):
            return self
        # Exact names if they all fit, since two names may differ only in their punctuation.
        key: Callable[[str], object] = str if set(columns) <= set(self.names) else tables.words
        places = defaultdict(list)
        for index, name in enumerate(self.names):
            places[key(name)].append(index)
        indices = []
        for name in columns:
            if not places[key(name)]:
                raise DassError(f"{self.source}: needs the column {name!r}, which the run uses")
            indices.append(places[key(name)].pop(0))
        return self.narrowed(indices)

    def checked(
        self,
        features: Features,
        columns: Sequence[str] | None,
        fill_gaps: bool,
        scratch: Scratch,
        used_frames: int | None = None,
        poses: PoseRecipe | None = None,
        pace: float = 1,
    ) -> Features:
        """Orders the channels like `columns`, fills gaps if asked, and refuses NaN and infinity.

        With `used_frames`, the result is cut to that length and has a digest. The digest covers
        the uncut features, so that it does not depend on the labels. With `poses`, the result is
        what that recipe derives at that `pace`, and points may be missing.
        """
        table, order = self.table or [], column_order(self.columns, columns, self.source)
        whole, gappy = features.reordered(order), [] if fill_gaps else table
        if poses and gappy:
            gappy = [gappy[order[index] if order else index] for index in poses.others]
        problems = [own.fault for own in table] + [own.gap for own in gappy]
        if problem := next(filter(None, problems), None):
            raise DassError(problem)
        cut = replace(whole, frames=used_frames or whole.frames)
        features = poses.applied(cut, scratch, pace) if poses else cut
        features = features.without_gaps(scratch) if fill_gaps else features
        if not used_frames or features is not cut:
            features.check_finite()
        if not used_frames:
            return features
        return replace(features, digest=whole.content_digest(used_frames if features is cut else 0))

    def unlabelled(self, fill_gaps: bool) -> "FeatureFile":
        """The table to predict on. Rows that an index skips are gaps only if they are filled."""
        counter = self.timeline and self.timeline.counter
        is_filtered = counter and not (counter.of_frames or fill_gaps)
        return self.unplaced if self.unplaced and is_filtered else self

    def for_width(self, channels: int, layout: str | None) -> Features:
        """Chooses the layout that gives a model's number of channels, for unlabelled features."""
        fitting = [each for each in self.orientations(layout) if each.channels == channels]
        if not fitting:
            raise DassError(
                f"{self.source}: has shape {self.shape}, but the model takes {channels} channels"
            )
        if len(fitting) > 1 and channels > 1:
            raise self.layout_error()
        return fitting[0]

    def layout_error(self) -> DassError:
        return DassError(
            f"{self.source}: either axis of {self.shape} could be time; {ASK_FOR_LAYOUT}"
        )


def open_features(path: Path, options: ReadOptions, scratch: Scratch) -> FeatureFile:
    """Opens a feature file of any format. One that cannot be mapped is unpacked into `scratch`."""

    def opened(stored: StoredArray) -> FeatureFile:
        shape = _checked_shape(stored.values, str(path))
        origin = read_origin(path) if stored.opener else None
        if origin and shape != (origin.channels, len(origin.picked)):
            raise DassError(
                f"{path}: has shape {shape}, unlike the features that {origin_path(path).name} "
                "describes; remove that file if you changed the features"
            )
        opener = stored.opener or scratch.store(stored.values, str(path))
        table = stored.columns, stored.has_names, stored.left_out, stored.timeline
        unplaced = opened(stored.unplaced) if stored.unplaced else None
        return FeatureFile(str(path), opener, shape, origin, *table, unplaced)

    file = opened(read_features(path, options))
    dropped = [name for name in file.names if tables.matches_any(name, options.drop_columns)]
    return replace(file.without(dropped), left_out=[*file.left_out, *dropped])


def wrap_features(array: NDArray[Any], source: str = "features") -> FeatureFile:
    return FeatureFile(source, lambda: array, _checked_shape(array, source))


def _checked_shape(array: NDArray[Any], source: str) -> tuple[int, int]:
    if array.dtype.kind not in "fiub":
        raise DassError(f"{source}: holds {array.dtype}, not real numbers")
    if array.ndim != 2 or array.size == 0:
        raise DassError(f"{source}: has shape {array.shape}; expected (channels, frames)")
    limits.check_extent(array.shape, source)
    return array.shape[0], array.shape[1]
