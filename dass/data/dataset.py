"""A data set: its classes, splits and videos. Alignment it checks every file that it uses."""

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
from dass.data.features import Features, Scratch, open_features
from dass.data.folder import DataFolder, Problems
from dass.data.options import ReadOptions
from dass.data.orientation import Alignment, LayoutVote, Recording, align
from dass.data.origins import Extraction
from dass.data.splits import Fold
from dass.errors import DassError

# Called with (files checked, files in all).
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Video:
    name: str
    stored: Features
    labels: NDArray[np.int64]

    @property
    def path(self) -> Path:
        return Path(self.stored.source)

    def features(self) -> NDArray[np.float32]:
        """(channels, frames), mapped on each call, so a data set need not fit in memory."""
        return self.stored.read()

    def every(self, step: int) -> "Video":
        return Video(self.name, self.stored.every(step), self.labels[::step].copy())


@dataclass(frozen=True)
class Split:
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
    """`options` are those of `ReadOptions`."""
    data = DataSet(
        root, ReadOptions(**options), [split], test_only=test_only, on_progress=on_progress
    )
    return data.split(split)


class DataSet:
    """Makes the mapping and the splits where there are none, but writes them only in `save`."""

    def __init__(
        self,
        root: Path | str,
        options: ReadOptions,
        numbers: Sequence[int] | None = None,
        *,
        test_only: bool = False,
        whole: bool = False,
        columns: list[str] | None = None,
        collect_problems: bool = False,
        on_progress: OnProgress | None = None,
    ) -> None:
        """Reads the videos of the splits `numbers`, by default of all.

        Tables must have the `columns`, by default those that most of them have. With `whole`, a
        folder that has no splits gets none: all its videos are for training, or with `test_only`
        for testing.
        """
        self.root, self.options = Path(root), options
        self.problems = Problems(collect_problems)
        self.folder = DataFolder(self.root, options, self.problems)
        self.notes: list[str] = []
        self.videos: dict[str, Video] = {}
        self.folds: dict[int, Fold] = {}
        self.groups: dict[str, str] = {}
        self.classes, self.channels, self.fps = ClassNames([], ""), 0, options.fps
        self.columns = columns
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
            self._make_folds(numbers)
        else:
            self._read_folds(numbers, test_only)
        wanted = [n for k in numbers or self.folds for part in self.folds.get(k, ()) for n in part]
        # A mapping that is made must have the classes of every video.
        if self.makes_mapping or self.makes_splits or collect_problems:
            wanted += self.folder.videos
        self._read_videos(list(dict.fromkeys(wanted)), on_progress)

    def split(self, number: int) -> Split:
        return Split(self, *([self.videos[name] for name in part] for part in self.folds[number]))

    def save(self) -> list[str]:
        """Writes what was made, so that a later video cannot change it. Says what it wrote."""
        written = []
        if self.makes_mapping:
            write_mapping(self.mapping, self.classes.names)
            written.append(f"Wrote {self.mapping}, with {len(self.classes.names)} classes.")
        if self.makes_splits:
            splits.write_folds(self.root, self.folds)
            by = "subject" if self.options.group_by else "video; --group-by keeps subjects apart"
            written.append(f"Wrote {self.root / 'splits'}: {len(self.folds)} folds by {by}.")
        self.makes_mapping = self.makes_splits = False
        return written

    def _make_folds(self, numbers: Sequence[int] | None) -> None:
        with self.problems.catch():
            self.folds = splits.make_folds(self.root, self.groups, self.options.folds)
            self.numbers = list(self.folds)
            if missing := set(numbers or ()) - set(self.folds):
                raise DassError(
                    f"{self.root}: gets {len(self.folds)} folds, so no split {min(missing)}"
                )

    def _read_folds(self, numbers: Sequence[int] | None, test_only: bool) -> None:
        where = self.root / "splits"
        with self.problems.catch():
            if self.options.folds not in (None, len(self.numbers)):
                raise DassError(
                    f"{where}: has {len(self.numbers)} splits, not {self.options.folds}; move it "
                    "away to have new ones made"
                )
        for number in numbers or self.numbers or [1]:
            train = {} if test_only else self._read_list("train", number)
            test = self._read_list("test", number)
            trained = {self.groups.get(name, name): name for name in train}
            for name, at in test.items():
                with self.problems.catch():
                    if name in train:
                        raise DassError(f"{at}: {name} is in the training list too")
                    if other := trained.get(self.groups.get(name, name)):
                        raise DassError(
                            f"{at}: {name} has the subject of the training video {other}; move "
                            f"{where} away to have folds made by subject"
                        )
            self.folds[number] = Fold(list(train), list(test))

    def _read_list(self, part: str, number: int) -> dict[str, str]:
        found: dict[str, str] = {}
        with self.problems.catch():
            for written, at in splits.read_list(self.root, part, number):
                with self.problems.catch():
                    name = self.folder.find_video(written, at)
                    if found.setdefault(name, at) != at:
                        line = found[name].rpartition(", ")[2]
                        raise DassError(f"{at}: {written} is on {line} already")
        return found

    def _read_videos(self, names: list[str], on_progress: OnProgress | None) -> None:
        scratch, recordings = Scratch(), {}
        for done, name in enumerate(names, start=1):
            file = annotation = None
            with self.problems.catch():
                file = open_features(self.folder.features.find(name), self.options, scratch)
            with self.problems.catch():
                annotation = self.folder.annotation(name)
            if annotation and self.classes.names:
                # The first of each name.
                for span in reversed({s.label: s for s in reversed(annotation.spans)}.values()):
                    with self.problems.catch():
                        class_of(span, self.classes, annotation.path)
            if file and annotation:
                with self.problems.catch():
                    recordings[name] = align(file, annotation, self.options)
            if file and name not in recordings and not self.options.fill_gaps:
                with self.problems.catch():
                    longest = max(file.orientations(self.options.layout), key=lambda f: f.frames)
                    longest.check_finite()
            if on_progress:
                on_progress(done, 2 * len(names))
        with self.problems.catch():
            if not names:
                raise DassError(f"{self.root}: no video has both features and labels")
            if recordings:
                self._build_videos(recordings, scratch, on_progress)

    def _build_videos(
        self, recordings: dict[str, Recording], scratch: Scratch, on_progress: OnProgress | None
    ) -> None:
        with self.problems.catch():
            origins = {r.file.source: r.file.origin for r in recordings.values()}
            self.extraction = Extraction.shared_by(origins)
        vote, alignments = LayoutVote(list(recordings.values())), {}
        self.channels, self.columns = vote.channels, self.columns or vote.columns
        for name, recording in recordings.items():
            with self.problems.catch():
                alignments[name] = vote.choose(recording)
        if self.makes_mapping or not self.classes.names:
            with self.problems.catch():
                spans = [
                    (recordings[name].annotation.path, r.spans) for name, r in alignments.items()
                ]
                self.classes = classes_of(spans, str(self.root))
        for done, (name, alignment) in enumerate(alignments.items(), start=1):
            self._add_video(name, recordings[name], alignment, scratch)
            if on_progress:
                on_progress(len(alignments) + done, 2 * len(alignments))
        self._add_notes(recordings, alignments)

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

    def _add_notes(
        self, recordings: dict[str, Recording], alignments: dict[str, Alignment]
    ) -> None:
        trimmed = [
            f"{name} has {alignment.frames} frames and {count} labels"
            for name, alignment in alignments.items()
            if (count := recordings[name].annotation.count) not in (None, alignment.frames)
        ]
        if trimmed:
            self.notes.append(
                f"Cut to the shorter of features and labels: {len(trimmed)} of {len(alignments)} "
                f"videos ({trimmed[0]})."
            )
        if columns := {name: None for r in recordings.values() for name in r.file.left_out}:
            self.notes.append(f"Columns left out as no features: {', '.join(list(columns)[:12])}.")
        self.notes += {note: None for r in recordings.values() for note in r.annotation.notes}
        unlabelled = [n for n in self.folder.features.paths if self.folder.names.find(n) is None]
        if unlabelled and self.makes_splits:
            self.notes.append(f"Left out for lack of labels: {', '.join(unlabelled[:12])}.")
        rates = {r.annotation.rate(self.options) for r in recordings.values()} - {None}
        self.fps = rates.pop() if len(rates) == 1 else None
        if made := self.extraction:
            self.fps = made.fps
            if made.fps is None:
                self.notes.append(
                    f"The videos have {made.lowest_fps:g} to {made.highest_fps:g} frames a "
                    "second; dass extract --fps gives them one rate."
                )


def _refuse_title(recording: Recording, alignment: Alignment) -> None:
    """Without a mapping, nothing else would keep a title from becoming a class."""
    annotation, (first, *others) = recording.annotation, alignment.spans
    is_surplus = (annotation.count or 0) > alignment.frames
    if is_surplus and first.end == 1 and all(span.label != first.label for span in others):
        raise DassError(
            f"{annotation.path}, {first.where}: {first.label[:60]!r} looks like a title; start the "
            "line with #, or write a mapping.txt if it is a class"
        )
