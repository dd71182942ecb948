"""A data set's classes, splits and videos. Every file is checked as it is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.data import splits
from dass.data.classes import (
    ClassNames,
    class_of,
    classes_of,
    read_mapping,
    resolve_labels,
    write_mapping,
)
from dass.data.columns import chosen_by_user, find_non_features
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

    A missing mapping or missing splits are made in memory, and written only by `save`.

    Args:
        root: The data set's folder.
        options: How to read its files.
        numbers: The splits whose videos are read; by default all.
        test_only: Whether to skip the splits' lists of training videos.
        whole: If the folder has no splits, make none: all its videos are for training or, with
            `test_only`, for testing.
        channels, columns: Those of a trained run, which feature tables must then give. By default
            the columns are chosen from the tables.
        collect_problems: Whether to list problems in `problems.found` instead of raising the first.
        on_progress: Called with (steps done, steps in all) as the files are read.

    Attributes:
        videos: The videos that were read, by name.
        folds: The names of the training and test videos, by split number.
        numbers: The numbers of all the splits, including those that were not read.
        groups: Each video's subject, from `options.group_by`; without it, the video's own name.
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
        collect_problems: bool = False,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.root, self.options, self._test_only = Path(root), options, test_only
        self.problems = Problems(collect_problems)
        self.folder = DataFolder(self.root, options, self.problems)
        self.notes: list[str] = []
        self.videos: dict[str, Video] = {}
        self.folds: dict[int, Fold] = {}
        self.groups: dict[str, str] = {}
        self.classes, self.channels, self.fps = ClassNames([], ""), 0, options.fps
        self.columns, self._run_channels = columns, channels or (columns and len(columns)) or None
        self._left_out: dict[str, str] = {}
        self.extraction: Extraction | None = None
        self.mapping = self.root / "mapping.txt"
        self.makes_mapping = not self.mapping.exists()
        self.makes_splits = not any((self.root / "splits").glob("*"))
        self.numbers = splits.listed_splits(self.root)

        if not self.makes_mapping:
            with self.problems.catch():
                self.classes = read_mapping(self.mapping)
        with self.problems.catch():
            self.groups = splits.read_groups(options.group_by, self.folder.videos)
        for name in self.folder.without_features if self.makes_splits else ():
            with self.problems.catch():
                self.folder.features.find(name, str(self.folder.labels.paths[name][0]))
        if self.makes_splits and whole:
            fold = Fold([], self.folder.videos) if test_only else Fold(self.folder.videos, [])
            self.folds = dict.fromkeys(numbers or [1], fold)
        elif self.makes_splits:
            with self.problems.catch():
                self.folds = splits.make_folds(self.root, self.groups, options.folds, numbers or ())
                self.numbers = list(self.folds)
        else:
            self._read_folds(numbers, test_only)
        wanted = [n for k in numbers or self.folds for part in self.folds.get(k, ()) for n in part]
        # A mapping that is made must have the classes of every video.
        if self.makes_mapping or self.makes_splits or collect_problems:
            wanted += self.folder.videos
        self._read_videos(list(dict.fromkeys(wanted)), on_progress)

    def split(self, number: int) -> Split:
        """Returns the videos of a split that was read."""
        return Split(self, *([self.videos[name] for name in part] for part in self.folds[number]))

    def save(self) -> list[str]:
        """Writes any mapping and splits that were made, so that new videos cannot change them.

        Returns:
            A line for the user about each thing that was written.
        """
        written = []
        if self.makes_mapping:
            write_mapping(self.mapping, self.classes.names)
            written.append(f"Wrote {self.mapping}, with {len(self.classes.names)} classes.")
        if self.makes_splits:
            splits.write_folds(self.root, self.folds)
            hint = "--group-by would keep each subject's videos in one fold"
            by = "subject" if self.options.group_by else f"video; {hint}"
            written.append(f"Wrote {self.root / 'splits'}: {len(self.folds)} folds by {by}.")
        self.makes_mapping = self.makes_splits = False
        return written

    def _read_folds(self, numbers: Sequence[int] | None, test_only: bool) -> None:
        where = self.root / "splits"
        if self.options.folds not in (None, len(self.numbers)):
            self.problems.add(
                f"{where}: has {len(self.numbers)} splits, not {self.options.folds} as "
                "--folds asks; move the folder away to have new splits made"
            )
        for number in numbers or self.numbers or [1]:
            train = {} if test_only else self._read_list("train", number)
            test = self._read_list("test", number)
            trained = {self.groups.get(name, name): name for name in train}
            for name, at in test.items():
                if name in train:
                    self.problems.add(f"{at}: {name} is in the training list too")
                elif other := trained.get(self.groups.get(name, name)):
                    self.problems.add(
                        f"{at}: {name} has the same subject as the training video {other}; "
                        f"move {where} away to have folds made by subject"
                    )
            self.folds[number] = Fold(list(train), list(test))

    def _read_list(self, part: str, number: int) -> dict[str, str]:
        """Returns the videos of a split list, each with the file and line that names it."""
        found: dict[str, str] = {}
        with self.problems.catch():
            for written, at in splits.read_list(self.root, part, number):
                with self.problems.catch():
                    name = self.folder.find_video(written, at)
                    if found.setdefault(name, at) != at:
                        line = found[name].rpartition(", ")[2]
                        raise DassError(f"{at}: {written} is listed on {line} already")
        return found

    def _read_videos(self, names: list[str], on_progress: OnProgress | None) -> None:
        scratch, recordings = Scratch(), {}
        for done, name in enumerate(names, start=1):
            file = annotation = None
            with self.problems.catch():
                file = self._open(self.folder.features.find(name), scratch)
            with self.problems.catch():
                annotation = self.folder.annotation(name)
            if annotation and self.classes.names:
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
        for done, (name, alignment) in enumerate(alignments.items(), start=1):
            self._add_video(name, recordings[name], alignment, scratch)
            if on_progress:
                on_progress(len(alignments) + done, 2 * len(alignments))
        self.notes = [
            *describe_recordings(recordings, alignments, self._left_out, self.options),
            *self.folder.describe_unused(
                None if self.makes_splits or self._test_only else self.folds
            ),
        ]
        self.fps = self.options.fps or common_rate(recordings.values(), self.options)
        if made := self.extraction:
            self.fps = made.fps
            if made.fps is None:
                self.notes.append(
                    f"The videos have {made.lowest_fps:g} to {made.highest_fps:g} frames a "
                    "second; pass --fps to dass extract to resample them to one rate."
                )

    def _add_video(
        self, name: str, recording: Recording, alignment: Alignment, scratch: Scratch
    ) -> None:
        labels = stored = None
        with self.problems.catch():
            if self.makes_mapping:
                _refuse_title(recording, alignment)
            if self.classes.names:
                labels = resolve_labels(alignment.spans, self.classes, recording.annotation.path)
        with self.problems.catch():
            cut = replace(alignment.features, frames=int(alignment.spans[-1].end))
            stored = recording.file.checked(cut, self.columns, self.options.fill_gaps, scratch)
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
