"""Every problem of a data set at once, and a summary of the rest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dass.data.dataset import DataSet, OnProgress
from dass.data.options import ReadOptions
from dass.metrics.segments import segments


@dataclass(frozen=True)
class ClassSummary:
    name: str
    videos: int
    segments: int
    frames: int
    median_segment: float  # in frames


@dataclass(frozen=True)
class Checked:
    """The summary covers the videos that have no problem."""

    problems: list[str]
    notes: list[str]
    channels: int
    lengths: dict[str, int]
    classes: list[ClassSummary]
    # The numbers of training and of test videos.
    splits: dict[int, tuple[int, int]]


def check(root: Path | str, *, on_progress: OnProgress | None = None, **options: Any) -> Checked:
    """Writes nothing. `options` are those of `ReadOptions`."""
    data = DataSet(root, ReadOptions(**options), collect_problems=True, on_progress=on_progress)
    names = data.classes.names
    durations: list[list[int]] = [[] for _ in names]
    videos_by_class: list[set[str]] = [set() for _ in names]
    for video in data.videos.values():
        for label, start, end in segments(video.labels.tolist()):
            durations[label].append(end - start)
            videos_by_class[label].add(video.name)
    classes = [
        ClassSummary(name, len(videos), len(own), sum(own), float(np.median(own or [0])))
        for name, videos, own in zip(names, videos_by_class, durations, strict=True)
    ]
    return Checked(
        data.problems.found,
        data.notes + _notes(data, videos_by_class),
        data.channels,
        {name: len(video.labels) for name, video in data.videos.items()},
        classes,
        {number: (len(fold.train), len(fold.test)) for number, fold in data.folds.items()},
    )


def _notes(data: DataSet, videos_by_class: list[set[str]]) -> list[str]:
    notes = []
    if data.makes_mapping:
        notes.append("There is no mapping.txt; training will write one with these classes.")
    if data.makes_splits:
        notes.append(
            "There are no splits; training will write these. --group-by keeps subjects apart."
        )
    else:
        listed = {name.casefold() for fold in data.folds.values() for part in fold for name in part}
        files = {*data.folder.features.paths, *data.folder.without_features}
        if unused := sorted(name for name in files if name.casefold() not in listed):
            notes.append(f"In no split: {', '.join(unused[:12])}.")
    if not data.problems.found:
        for number, fold in data.folds.items():
            pairs = zip(data.classes.names, videos_by_class, strict=True)
            unseen = [
                name for name, own in pairs if own & set(fold.test) and not own & set(fold.train)
            ]
            if unseen:
                notes.append(
                    f"Split {number} tests classes that it never saw: {', '.join(unseen[:12])}."
                )
    return notes
