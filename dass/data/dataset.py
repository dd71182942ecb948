"""A data set in the MS-TCN layout. Reading a split checks every file that it names."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dass.data import features as arrays
from dass.data.classes import ClassNames, read_mapping
from dass.data.labels import read_labels
from dass.data.lines import split_lines, unquote
from dass.errors import DassError
from dass.files import read_text, visible_files
from dass.metrics.scores import FRAME_TOLERANCE

# Called with (files checked, files in all).
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Video:
    name: str
    path: Path
    layout: str
    labels: NDArray[np.int64]

    def features(self) -> NDArray[np.float32]:
        """(channels, frames), mapped on each call, so a data set need not fit in memory."""
        return arrays.as_float32(arrays.open_features(self.path), self.layout)[
            :, : len(self.labels)
        ]


@dataclass(frozen=True)
class Split:
    classes: ClassNames
    channels: int
    train: list[Video]
    test: list[Video]
    notes: list[str]


def read_split(
    root: Path | str,
    split: int,
    *,
    layout: str | None = None,
    test_only: bool = False,
    on_progress: OnProgress | None = None,
) -> Split:
    root = Path(root)
    if not root.is_dir():
        raise DassError(f"{root}: no such folder")
    classes = read_mapping(root / "mapping.txt")
    feature_files, label_files = _Folder(root / "features"), _Folder(root / "groundTruth")
    train = [] if test_only else _read_list(root, "train", split, label_files)
    test = _read_list(root, "test", split, label_files)
    if shared := sorted(set(train) & set(test)):
        raise DassError(
            f"{_list_path(root, 'test', split)}: {shared[0].stem} is in the training list too"
        )

    entries = []
    for label_path in train + test:
        path = feature_files.find(f"{label_path.stem}.npy")
        shape = arrays.open_features(path).shape
        entries.append(_Entry(path, shape, label_path, read_labels(label_path, classes)))
    channels, layouts = _orient(entries, layout)

    videos, trimmed = [], []
    for entry, found in zip(entries, layouts, strict=True):
        frames = arrays.channels_and_frames(entry.shape, found)[1]
        video = Video(entry.label_path.stem, entry.path, found, entry.labels[:frames])
        arrays.check_finite(video.features(), str(entry.path))
        videos.append(video)
        if frames != len(entry.labels):
            trimmed.append(f"{video.name} has {frames} frames and {len(entry.labels)} labels")
        if on_progress:
            on_progress(len(videos), len(entries))
    notes = []
    if trimmed:
        notes.append(
            f"Cut to the shorter of features and labels: {len(trimmed)} of {len(videos)} videos "
            f"({trimmed[0]})."
        )
    return Split(classes, channels, videos[: len(train)], videos[len(train) :], notes)


class _Folder:
    """Finds a file by its name as written or, where only one fits, in another letter case."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files = visible_files(path)
        self._names = ClassNames([file.name for file in self._files], str(path))

    def find(self, name: str, named_by: str = "") -> Path:
        index = self._names.find(name)
        if index is None:
            raise DassError(f"{self.path / name}: no such file{named_by}")
        return self._files[index]


def _list_path(root: Path, part: str, split: int) -> Path:
    return root / "splits" / f"{part}.split{split}.bundle"


def _read_list(root: Path, part: str, split: int, label_files: _Folder) -> list[Path]:
    path = _list_path(root, part, split)
    if not path.exists():
        others = ", ".join(sorted(p.name for p in path.parent.glob(f"{part}.*"))) or "none"
        raise DassError(f"{path}: no such file ({part} lists here: {others})")
    files: dict[Path, int] = {}
    for number, text in split_lines(read_text(path)):
        name = re.sub(r"^.*[/\\]|\.(txt|npy)$", "", unquote(text), flags=re.IGNORECASE)
        file = label_files.find(f"{name}.txt", f" (named by {path}, line {number})")
        if files.setdefault(file, number) != number:
            raise DassError(f"{path}, line {number}: {name} is on line {files[file]} already")
    if not files:
        raise DassError(f"{path}: lists no videos")
    return list(files)


@dataclass(frozen=True)
class _Entry:
    path: Path
    shape: tuple[int, ...]
    label_path: Path
    labels: NDArray[np.int64]

    def widths(self, layout: str | None) -> dict[str, int]:
        """The number of channels under each layout that agrees with the number of labels."""
        sizes = {
            option: arrays.channels_and_frames(self.shape, option)
            for option in arrays.possible_layouts(layout)
        }
        widths = {
            option: channels
            for option, (channels, frames) in sizes.items()
            if abs(frames - len(self.labels)) <= FRAME_TOLERANCE
        }
        if not widths:
            raise DassError(
                f"{self.path}: has shape {self.shape}, but {self.label_path} has "
                f"{len(self.labels)} labels; they may differ by {FRAME_TOLERANCE} frames at most"
            )
        return widths


def _orient(entries: Sequence[_Entry], layout: str | None) -> tuple[int, list[str]]:
    """The data set's width and each file's layout. A square file follows the others."""
    options = [entry.widths(layout) for entry in entries]
    certain = [next(iter(widths.items())) for widths in options if len(widths) == 1]
    if not certain:
        raise DassError(
            f"{entries[0].path}: either axis of {entries[0].shape} could be time; "
            f"{arrays.ASK_FOR_LAYOUT}"
        )
    channels = Counter(width for _, width in certain).most_common(1)[0][0]
    in_use = {found for found, _ in certain}
    layouts = []
    for entry, widths in zip(entries, options, strict=True):
        fitting = {found for found, width in widths.items() if width == channels}
        if not fitting:
            raise DassError(
                f"{entry.path}: has shape {entry.shape} for {len(entry.labels)} labels, but the "
                f"other videos have {channels} channels"
            )
        if len(fitting) > 1:
            fitting &= in_use
        if len(fitting) > 1:
            raise DassError(
                f"{entry.path}: either axis of {entry.shape} could be time, and the other files "
                "come both ways; save them all one way"
            )
        layouts.append(fitting.pop())
    return channels, layouts
