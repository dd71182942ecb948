"""A data set's classes, splits and videos. Every file is checked as it is read."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.data.classes import ClassNames, class_of, classes_of, read_mapping, resolve_labels
from dass.data.columns import chosen_by_user, find_non_features
from dass.data.division import Division
from dass.data.feature_files import FeatureFile, open_features
from dass.data.features import Features, Scratch
from dass.data.folder import DataFolder, Problems
from dass.data.notes import common_rate, describe_recordings
from dass.data.options import FRAMES_FIRST, ReadOptions
from dass.data.orientation import Alignment, LayoutVote, Recording, align
from dass.data.origins import Extraction
from dass.data.readers.tables import matches_any
from dass.data.splits import Fold
from dass.errors import DassError

# Called with (steps done, steps in all). Each video takes two steps.
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Video:
    """One recording's features and labels.

    Attributes:
        name: The name of its files, without their endings.
        stored: Its features on disk; `features()` reads them.
        labels: (frames,) class numbers, which index the data set's `classes.names`.
    """

    name: str
    stored: Features
    labels: NDArray[np.int64]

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


@dataclass(frozen=True)
class Split:
    """The training and test videos of one split.

    Attributes:
        data: The data set, which also gives the split's `classes`, `channels` and `notes`.
        train: The training videos.
        test: The test videos.
    """

    data: "DataSet"
    train: list[Video]
    test: list[Video]

    @property
    def classes(self) -> ClassNames:
        return self.data.classes

    @property
    def channels(self) -> int:
        return self.data.channels

    @property
    def notes(self) -> list[str]:
        return self.data.notes


def read_split(
    root: Path | str,
    split: int,
    *,
    test_only: bool = False,
    on_progress: OnProgress | None = None,
    **options: Any,
) -> Split:
    """Reads one split of a data set, and checks every file that it uses. It writes nothing.

    Args:
        root: The data set's folder.
        split: The split's number, from 1.
        test_only: Whether to skip the split's list of training videos.
        on_progress: Called with (steps done, steps in all) as the files are read.
        **options: Fields of `ReadOptions`, such as `fps=30`.

    Returns:
        The split's videos. Each has (channels, frames) features and (frames,) labels.

    Raises:
        DassError: At the first problem with a file. `check` lists them all.
    """
    data = DataSet(
        root, ReadOptions(**options), [split], test_only=test_only, on_progress=on_progress
    )
    return data.split(split)


class DataSet:
    """A folder of features and labels, read and checked.

    A missing mapping or missing splits are made in memory, and written only by `save`. So are the
    places of new videos in splits that DASS made.

    Args:
        root: The data set's folder.
        options: How to read its files.
        numbers: The splits whose videos are read; by default all.
        test_only: Whether to skip the splits' lists of training videos.
        whole: If the folder has no splits, make none: all its videos are for training or, with
            `test_only`, for testing.
        channels, columns: Those of a trained run, which feature tables must then give. By default
            the columns are chosen from the tables.
        additions: Those of an earlier run or study. Videos that were labelled since are left out.
        collect_problems: Whether to list problems in `problems.found` instead of raising the first.
        on_progress: Called with (steps done, steps in all) as the files are read.

    Attributes:
        videos: The videos that were read, by name.
        folds: The names of the training and test videos, by split number.
        division: How the videos are divided, and how that came about.
        classes: The classes; `classes.names` lists them in order.
        channels: The length of a frame's feature vector.
        fps: The features' frame rate, or None if it is unknown or differs between videos.
        extraction: How `dass extract` made the features, or None if it did not make them.
        notes: Remarks for the user, such as columns that were left out.
    """

    def __init__(
        self,
        root: Path | str,
        options: ReadOptions,
        numbers: Sequence[int] | None = None,
        *,
        test_only: bool = False,
        whole: bool = False,
        channels: int | None = None,
        columns: list[str] | None = None,
        additions: Collection[str] | None = None,
        collect_problems: bool = False,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.root, self.options, self._test_only = Path(root), options, test_only
        self.problems = Problems(collect_problems)
        self.folder = DataFolder(self.root, options, self.problems)
        self.notes: list[str] = []
        self.videos: dict[str, Video] = {}
        self.classes, self.channels, self.fps = ClassNames([], ""), 0, options.fps
        self.columns, self._run_channels = columns, channels or (columns and len(columns)) or None
        self._left_out: dict[str, str] = {}
        self.extraction: Extraction | None = None
        self.division = division = Division(
            self.root, self.folder, self.problems, numbers, test_only, whole, additions
        )
        self.makes_mapping = not (self.root / "mapping.txt").exists()
        if not self.makes_mapping:
            with self.problems.catch():
                self.classes = division.classes_in_use(read_mapping(self.root / "mapping.txt"))
        # New videos may add classes to a mapping that DASS made.
        is_own = division.made and division.made.classes == self.classes.names
        self._brought: dict[str, list[str]] = {v: [] for v in division.new if is_own}
        wanted = [n for k in numbers or self.folds for part in self.folds.get(k, ()) for n in part]
        # A mapping that is made must have the classes of every video.
        if self.makes_mapping or division.is_new or collect_problems:
            wanted += self.folder.videos
        self._read_videos(list(dict.fromkeys(wanted)), on_progress)
        digests = {name: video.stored.digest for name, video in self.videos.items()}
        self.notes += division.settle(digests, self._brought)

    @property
    def folds(self) -> dict[int, Fold]:
        return self.division.folds

    def split(self, number: int) -> Split:
        """Returns the videos of a split that was read."""
        return Split(self, *([self.videos[name] for name in part] for part in self.folds[number]))

    def save(self) -> list[str]:
        """Writes any mapping and splits that were made, so that new videos cannot change them.

        Returns:
            A line for the user about each thing that was written.
        """
        written = self.division.save(self.classes.names, self.makes_mapping)
        self.makes_mapping = False
        return written

    def _read_videos(self, names: list[str], on_progress: OnProgress | None) -> None:
        scratch, recordings = Scratch(), {}
        for done, name in enumerate(names, start=1):
            file = annotation = None
            with self.problems.catch():
                file = self._open(self.folder.features.find(name), scratch)
            with self.problems.catch():
                annotation = self.folder.annotation(name)
            if annotation and self.classes.names and name not in self._brought:
                # Report each unknown label once, at its first occurrence.
                for span in reversed({s.label: s for s in reversed(annotation.spans)}.values()):
                    with self.problems.catch():
                        class_of(span, self.classes, annotation.path)
            if file and annotation:
                with self.problems.catch():
                    recordings[name] = align(file, annotation, self.options)
            if file and name not in recordings and not self.options.fill_gaps:
                with self.problems.catch():
                    longest = max(file.orientations(self.options.layout), key=lambda f: f.frames)
                    file.checked(longest, None, False, scratch)
            if on_progress:
                on_progress(done, 2 * len(names))
        if not names:
            unread = "".join(
                f"; {path} is not read, because of its ending" for path in self.folder.skipped[:1]
            )
            self.problems.add(f"{self.root}: no video has both features and labels{unread}")
        if recordings:
            with self.problems.catch():
                self._build_videos(recordings, scratch, on_progress)

    def _open(self, path: Path, scratch: Scratch) -> FeatureFile:
        if self._run_channels is None:
            return chosen_by_user(open_features(path, self.options, scratch), self.options)
        file = open_features(path, self.options.for_run(self.columns), scratch)
        return file.for_run(self._run_channels, self.columns)

    def _choose_columns(self, recordings: dict[str, Recording]) -> None:
        """Leaves the answers and counters out of each recording's table."""
        headings = {name: None for r in recordings.values() for name in r.file.left_out}
        for pattern in self.options.drop_columns or ():
            if not any(matches_any(name, [pattern]) for name in headings):
                self.problems.add(
                    f"{self.root}: no table has a column for --drop-column {pattern!r}"
                )
        trainings = [fold.train or list(recordings) for fold in self.folds.values()]
        self._left_out = find_non_features(recordings, trainings or [recordings], self.options)
        for name, (file, annotation, alignments) in recordings.items():
            if alignments[0].features.layout == FRAMES_FIRST and self._left_out.keys() & set(
                file.names
            ):
                recordings[name] = align(file.without(self._left_out), annotation, self.options)

    def _build_videos(
        self, recordings: dict[str, Recording], scratch: Scratch, on_progress: OnProgress | None
    ) -> None:
        """Decides the layout and the classes from all the recordings, then checks each one."""
        with self.problems.catch():
            origins = {r.file.source: r.file.origin for r in recordings.values()}
            self.extraction = Extraction.shared_by(origins)
        if self._run_channels is None:
            self._choose_columns(recordings)
        vote, alignments = LayoutVote(list(recordings.values())), {}
        self.channels, self.columns = vote.channels, self.columns or vote.columns
        for name, recording in recordings.items():
            with self.problems.catch():
                alignments[name] = vote.choose(recording)
        if self.makes_mapping or not self.classes.names:
            with self.problems.catch():
                spans = [(recordings[n].annotation.path, a.spans) for n, a in alignments.items()]
                self.classes = classes_of(spans, str(self.root))
        for name in filter(alignments.__contains__, self._brought):
            with self.problems.catch():
                self._add_classes(name, recordings[name], alignments[name])
        for done, (name, alignment) in enumerate(alignments.items(), start=1):
            self._add_video(name, recordings[name], alignment, scratch)
            if on_progress:
                on_progress(len(alignments) + done, 2 * len(alignments))
        division = self.division
        has_all = division.is_new or division.made or self._test_only
        self.notes = [
            *describe_recordings(recordings, alignments, self._left_out, self.options),
            *self.folder.describe_unused(None if has_all else self.folds),
        ]
        self.fps = self.options.fps or common_rate(recordings.values(), self.options)
        if made := self.extraction:
            self.fps = made.fps
            if made.fps is None:
                self.notes.append(
                    f"The videos have {made.lowest_fps:g} to {made.highest_fps:g} frames a "
                    "second; pass --fps to dass extract to resample them to one rate."
                )

    def _add_classes(self, name: str, recording: Recording, alignment: Alignment) -> None:
        """Appends a new video's unknown classes, so that the others keep their numbers."""
        own = classes_of([(recording.annotation.path, alignment.spans)], "").names
        self._brought[name] = [label for label in own if self.classes.find(label) is None]
        self.classes = ClassNames([*self.classes.names, *self._brought[name]], self.classes.source)

    def _add_video(
        self, name: str, recording: Recording, alignment: Alignment, scratch: Scratch
    ) -> None:
        labels = stored = None
        with self.problems.catch():
            if self.makes_mapping or self._brought.get(name):
                _refuse_title(recording, alignment)
            if self.classes.names:
                labels = resolve_labels(alignment.spans, self.classes, recording.annotation.path)
        with self.problems.catch():
            frames, fills = int(alignment.spans[-1].end), self.options.fill_gaps
            stored = recording.file.checked(
                alignment.features, self.columns, fills, scratch, frames
            )
        if labels is not None and stored is not None:
            self.videos[name] = Video(name, stored, labels)


def _refuse_title(recording: Recording, alignment: Alignment) -> None:
    """Refuses a first line that looks like a title: without a mapping it would become a class."""
    annotation, (first, *others) = recording.annotation, alignment.spans
    is_surplus = (annotation.count or 0) > alignment.frames
    if is_surplus and first.end == 1 and all(span.label != first.label for span in others):
        raise DassError(
            f"{annotation.path}, {first.where}: {first.label[:60]!r} looks like a title; start the "
            "line with #, or write a mapping.txt if it is a class"
        )
