"""A data set's classes, splits and videos. Every file is checked as it is read."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dass.data.classes import ClassNames, class_of, classes_of, read_mapping, resolve_labels
from dass.data.columns import chosen_by_user, find_non_features
from dass.data.coverage import describe_coverage
from dass.data.division import Division
from dass.data.feature_files import FeatureFile, open_features
from dass.data.features import Scratch
from dass.data.folder import DataFolder, Problems
from dass.data.notes import common_rate, describe_recordings, describe_unmet
from dass.data.options import BACKGROUND, FRAMES_FIRST, ReadOptions, SplitName
from dass.data.orientation import Alignment, LayoutVote, Recording, align
from dass.data.origins import Extraction
from dass.data.overlaps import LabelRules
from dass.data.poses import PoseRecipe, find_poses
from dass.data.readers.tables import matches_any
from dass.data.spans import Span
from dass.data.splits import Fold
from dass.data.videos import Video
from dass.errors import DassError
from dass.metrics.labelling import UNKNOWN

# Called with (steps done, steps in all). Each video takes two steps.
OnProgress = Callable[[int, int], None]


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
    split: SplitName,
    *,
    test_only: bool = False,
    on_progress: OnProgress | None = None,
    **options: Any,
) -> Split:
    """Reads one split of a data set, and checks every file that it uses. It writes nothing.

    Args:
        root: The data set's folder.
        split: The split's number, from 1, or "all" for every video.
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
        channels, columns, poses: Those of a trained run, which feature tables must then give. By
            default the columns are chosen from the tables.
        additions: Those of an earlier run or study. Videos that were labelled since are left out.
        collect_problems: Whether to list problems in `problems.found` instead of raising the first.
        on_progress: Called with (steps done, steps in all) as the files are read.

    Attributes:
        videos: The videos that were read, by name.
        folds: The names of the training and test videos, by split number.
        division: How the videos are divided, and how that came about.
        mapping: The classes of mapping.txt.
        classes: Those of them that a model learns; `classes.names` lists them in order.
        channels: The length of a frame's feature vector.
        poses: How the features were derived from tracked points, or None if they were not.
        fps: The features' frame rate, or None if it is unknown or differs between videos.
        extraction: How `dass extract` made the features, or None if it did not make them.
        notes: Remarks for the user, such as columns that were left out.
        coverage: Remarks on the frames that have no label, for the tasks that can leave them out.
    """

    def __init__(
        self,
        root: Path | str,
        options: ReadOptions,
        numbers: Sequence[SplitName] | None = None,
        *,
        test_only: bool = False,
        whole: bool = False,
        channels: int | None = None,
        columns: list[str] | None = None,
        poses: PoseRecipe | None = None,
        additions: Collection[str] | None = None,
        collect_problems: bool = False,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.root, self.options, self._test_only = Path(root), options, test_only
        self.problems = Problems(collect_problems)
        self.folder = DataFolder(self.root, options, self.problems)
        self.notes: list[str] = []
        self.coverage: list[str] = []
        self.videos: dict[str, Video] = {}
        self.classes = self.mapping = ClassNames([], "")
        self.channels, self.fps, self.columns, self.poses = 0, options.fps, columns, poses
        self._run_channels = len(columns) if columns else channels
        self._left_out: dict[str, str] = {}
        self.extraction: Extraction | None = None
        self.division = division = Division(
            self.root, self.folder, self.problems, numbers, test_only, whole, additions
        )
        self.makes_mapping = not (self.root / "mapping.txt").exists()
        if not self.makes_mapping:
            with self.problems.catch():
                self.mapping = division.classes_in_use(read_mapping(self.root / "mapping.txt"))
        self._rules = LabelRules(options.among(self.mapping.names))
        # New videos may add classes to a mapping that DASS made.
        is_own = division.made and division.made.classes == self.mapping.names
        self._brought: dict[str, list[str]] = {v: [] for v in division.new if is_own}
        wanted = [n for k in numbers or self.folds for part in self.folds.get(k, ()) for n in part]
        wanted = list(self.folder.videos) if division.parts else wanted
        # A mapping that is made must have the classes of every video.
        if self.makes_mapping or division.is_new or collect_problems:
            wanted += self.folder.videos
        self._read_videos(list(dict.fromkeys(wanted)), on_progress)
        digests = {name: video.stored.digest for name, video in self.videos.items()}
        self.notes += division.settle(digests, self._brought)
        if division.parts:
            with self.problems.catch():
                parts = (video.in_parts(division.parts) for video in self.videos.values())
                self.videos = {part.name: part for own in parts for part in own}

    @property
    def folds(self) -> dict[SplitName, Fold]:
        return self.division.folds

    def split(self, number: SplitName) -> Split:
        """Returns the videos of a split that was read."""
        return Split(self, *([self.videos[name] for name in part] for part in self.folds[number]))

    def save(self) -> list[str]:
        """Writes any mapping and splits that were made, so that new videos cannot change them.

        Returns:
            A line for the user about each thing that was written.
        """
        written = self.division.save(self.mapping.names, self.makes_mapping)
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
            if annotation and self.mapping.names and name not in self._brought:
                # Report each unknown label once, at its first occurrence.
                spans = self._rules.named(annotation.spans)
                for span in reversed({s.label: s for s in reversed(spans)}.values()):
                    with self.problems.catch():
                        if self._rules.is_class(span.label):
                            class_of(span, self.mapping, annotation.path)
            if file and annotation:
                with self.problems.catch():
                    recordings[name] = align(file, annotation, self._rules.options)
            if file and name not in recordings and not self.options.fill_gaps:
                with self.problems.catch():
                    longest = max(file.orientations(self.options.layout), key=lambda f: f.frames)
                    file.checked(longest, None, False, scratch, poses=self._poses_of(file))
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

    def _poses_of(self, file: FeatureFile) -> PoseRecipe | None:
        if self._run_channels:
            return self.poses
        return find_poses(file.columns, file.is_tracked, self.options, file.source)

    def _choose_columns(self, recordings: dict[str, Recording]) -> None:
        """Leaves the answers and counters out of each recording's table."""
        headings = {name: None for r in recordings.values() for name in r.file.left_out}
        for pattern in self.options.drop_columns or ():
            if not any(matches_any(name, [pattern]) for name in headings):
                self.problems.add(
                    f"{self.root}: no table has a column for --drop-column {pattern!r}"
                )
        folds = () if self.division.parts else self.folds.values()
        trainings = [fold.train or list(recordings) for fold in folds]
        self._left_out = find_non_features(recordings, trainings or [recordings], self.options)
        for name, (file, annotation, alignments) in recordings.items():
            if alignments[0].features.layout == FRAMES_FIRST and self._left_out.keys() & set(
                file.names
            ):
                file = file.without(self._left_out)
                recordings[name] = align(file, annotation, self._rules.options)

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
        if self._run_channels is None:
            is_tracked = any(recording.file.is_tracked for recording in recordings.values())
            self.poses = find_poses(self.columns, is_tracked, self.options, self.root)
        self.channels = self.poses.channels if self.poses else self.channels
        if self.makes_mapping or not self.mapping.names:
            with self.problems.catch():
                spans = [self._labelled(recordings[n], own) for n, own in alignments.items()]
                self.mapping = classes_of(spans, str(self.root))
        for name in filter(alignments.__contains__, self._brought):
            with self.problems.catch():
                self._add_classes(name, recordings[name], alignments[name])
        source = self.mapping.source
        self.classes = ClassNames(filter(self._rules.is_class, self.mapping.names), source)
        if alignments and self.mapping.names and not self.classes.names:
            self.problems.add(f"{source}: has no class but background and ignored ones")
        for done, (name, alignment) in enumerate(alignments.items(), start=1):
            self._add_video(name, recordings[name], alignment, scratch)
            if on_progress:
                on_progress(len(alignments) + done, 2 * len(alignments))
        division = self.division
        has_all = division.is_new or division.made or division.parts or self._test_only
        self.notes = [
            *describe_recordings(recordings, alignments, self._left_out, self.options),
            *self.folder.describe_unused(None if has_all else self.folds),
            *([] if self._test_only else describe_unmet(recordings.values(), self.options)),
            *([self.poses.describe()] if self.poses else []),
        ]
        self.coverage = describe_coverage(
            self.videos, alignments, len(self.classes.names), self.options
        )
        self.fps = self.options.fps or common_rate(recordings.values(), self.options)
        if made := self.extraction:
            self.fps = made.fps
            if made.fps is None:
                self.notes.append(
                    f"The videos have {made.lowest_fps:g} to {made.highest_fps:g} frames a "
                    "second; pass --fps to dass extract to resample them to one rate."
                )

    def _labelled(self, recording: Recording, alignment: Alignment) -> tuple[Path, list[Span]]:
        """The spans that give a new mapping its classes. It must suit other options too."""
        rules, annotation = self._rules, recording.annotation
        spans = rules.named(alignment.spans)
        if self.options.ignore_classes or self.options.prefer or self.options.gaps != BACKGROUND:
            gaps = [s._replace(label=self.options.gap_class) for s in alignment.spans if s.is_gap]
            spans += rules.named(annotation.spans, with_ignored=True) + gaps
        return annotation.path, spans

    def _add_classes(self, name: str, recording: Recording, alignment: Alignment) -> None:
        """Appends a new video's unknown classes, so that the others keep their numbers."""
        own = classes_of([self._labelled(recording, alignment)], "").names
        self._brought[name] = [label for label in own if self.mapping.find(label) is None]
        self.mapping = ClassNames([*self.mapping.names, *self._brought[name]], self.mapping.source)

    def _add_video(
        self, name: str, recording: Recording, alignment: Alignment, scratch: Scratch
    ) -> None:
        labels = stored = None
        with self.problems.catch():
            if self.makes_mapping or self._brought.get(name):
                _refuse_title(recording, alignment)
            if self.classes.names:
                path = recording.annotation.path
                labels = resolve_labels(alignment.spans, self.classes, path, self._rules)
        with self.problems.catch():
            frames, fills = int(alignment.spans[-1].end), self.options.fill_gaps
            stored = recording.file.checked(
                alignment.features, self.columns, fills, scratch, frames, self.poses
            )
        if labels is not None and stored is not None:
            self.videos[name] = Video(name, stored, labels)


class PlainDataSet(DataSet):
    """For a task that needs one known class for each frame, whole videos, and their own columns."""

    def __init__(
        self, root: Path | str, options: ReadOptions, numbers: Sequence[int], **keywords: Any
    ) -> None:
        if options.multi_label or options.poses:
            raise DassError("multi_label and poses are only for dass train and dass study")
        super().__init__(root, replace(options, poses=False), numbers, **keywords)
        if self.division.parts:
            raise DassError(f"{root}: this needs at least 2 videos, and cannot split them in time")
        for video in self.videos.values():
            if (video.labels == UNKNOWN).any():
                raise DassError(
                    f"{self.folder.annotation(video.name).path}: marks frames as not annotated, "
                    "which only dass train and dass study can leave out"
                )


def _refuse_title(recording: Recording, alignment: Alignment) -> None:
    """Refuses a first line that looks like a title: without a mapping it would become a class."""
    annotation, (first, *others) = recording.annotation, alignment.spans
    is_surplus = (annotation.count or 0) > alignment.frames
    if is_surplus and first.end == 1 and all(span.label != first.label for span in others):
        raise DassError(
            f"{annotation.path}, {first.where}: {first.label[:60]!r} looks like a title; start the "
            "line with #, or write a mapping.txt if it is a class"
        )
