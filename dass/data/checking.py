"""Lists every problem of a data set at once, and summarises the videos that have none."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dass.data.dataset import DataSet, OnProgress
from dass.data.options import ReadOptions, SplitName
from dass.metrics.labelling import present_classes, stretches, track_of


@dataclass(frozen=True)
class ClassSummary:
    """How many videos, segments and frames a class has."""

    name: str
    videos: int
    segments: int
    frames: int
    median_segment: float  # in frames


@dataclass(frozen=True)
class Checked:
    """The result of `check`. The summary covers only the videos that have no problem.

    Attributes:
        problems: One line for each fault that would stop training.
        notes: Remarks that do not stop training, such as columns that were left out.
        channels: The length of a frame's feature vector.
        lengths: The number of frames, by video name.
        classes: A summary of each class, in the mapping's order.
        splits: The numbers of training and test videos, by split number.
        folds: How the splits were made: "supplied", "by video", "by subject" or "by time".
    """

    problems: list[str]
    notes: list[str]
    channels: int
    lengths: dict[str, int]
    classes: list[ClassSummary]
    splits: dict[SplitName, tuple[int, int]]
    folds: str


def check(root: Path | str, *, on_progress: OnProgress | None = None, **options: Any) -> Checked:
    """Reads every file of a data set and collects all its problems. It writes nothing.

    Args:
        root: The data set's folder.
        on_progress: Called with (steps done, steps in all) as the files are read.
        **options: Fields of `ReadOptions`, such as `fps=30`.

    Returns:
        A `Checked`: the problems, the notes, and a summary of the classes, lengths and splits.

    Raises:
        DassError: If an option is invalid, or the folder or its folder of features or of labels
            is missing.
    """
    data = DataSet(root, ReadOptions(**options), collect_problems=True, on_progress=on_progress)
    names = data.classes.names
    durations: list[list[int]] = [[] for _ in names]
    videos_by_class: list[set[str]] = [set() for _ in names]
    for video in data.videos.values():
        for label in present_classes(video.labels):
            durations[label] += np.diff(stretches(track_of(video.labels, label) == 1))[
                :, 0
            ].tolist()
            videos_by_class[label].add(video.name)
    classes = [
        ClassSummary(name, len(videos), len(own), sum(own), float(np.median(own or [0])))
        for name, videos, own in zip(names, videos_by_class, durations, strict=True)
    ]
    return Checked(
        data.problems.found,
        data.notes + data.coverage + _notes(data, videos_by_class),
        data.channels,
        {name: len(video.labels) for name, video in data.videos.items()},
        classes,
        {number: (len(fold.train), len(fold.test)) for number, fold in data.folds.items()},
        data.division.describe(),
    )


def _notes(data: DataSet, videos_by_class: list[set[str]]) -> list[str]:
    notes = []
    if data.makes_mapping:
        notes.append("There is no mapping.txt; training will write one with these classes.")
    if data.division.is_new:
        notes.append(
            "There are no splits; training will write the ones shown. --group-by says which "
            "videos belong to one subject."
        )
    notes += data.division.describe_additions("Training will add")
    if not data.problems.found:
        for number, fold in data.folds.items():
            pairs = zip(data.classes.names, videos_by_class, strict=True)
            unseen = [
                name for name, own in pairs if own & set(fold.test) and not own & set(fold.train)
            ]
            if unseen:
                notes.append(
                    f"Split {number} has classes in its test videos that are in none of its "
                    f"training videos: {', '.join(unseen[:12])}."
                )
    return notes
