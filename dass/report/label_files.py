"""Finds each video's true or predicted labels in a file, a folder, a data set or a run."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from dass.data import features
from dass.data.annotations import Annotation, from_frame_labels
from dass.data.classes import NameIndex, read_mapping
from dass.data.folder import LABEL_FOLDERS, feature_files
from dass.data.options import FRAMES, ReadOptions
from dass.data.overlaps import LabelRules
from dass.data.readers.lines import loosen
from dass.data.readers.registry import LABEL_READERS, read_annotations, read_shared_annotations
from dass.data.splits import bare_name
from dass.errors import DassError
from dass.files import visible_files
from dass.metrics.scores import FRAME_TOLERANCE
from dass.report.predictions import read_written_labels

Item = TypeVar("Item")
Result = TypeVar("Result")

# How the formats of `dass predict` begin, apart from txt.
_OUR_FORMATS = re.compile(
    rb"\A\W*(label\W+start_frame\W+end_frame\W+(start_seconds\W+end_seconds\W+)?confidence\W*\n"
    rb'|video": .*"segments"|WEBVTT|Frame level recognition)|<ANNOTATION_DOC[^>]*AUTHOR="dass"',
    re.DOTALL,
)


class Entry(NamedTuple):
    """One video's place in a label file."""

    path: Path
    # The names that the video may have elsewhere, the likeliest first.
    names: tuple[str, ...]
    # Its name in a file of several videos.
    key: str | None = None
    # Shared by the parts of a recording in several files, and by the whole.
    part_of: str = ""


class Labels(NamedTuple):
    """One video's labels, and the options that they were read with."""

    annotation: Annotation
    options: ReadOptions


def first_success(work: Callable[[Item], Result], items: Iterable[Item]) -> Result:
    """Returns the result for the first item that raises no error, or raises the first error."""
    errors = []
    for item in items:
        try:
            return work(item)
        except DassError as error:
            errors.append(error)
    raise errors[0]


def subfolder(root: Path, *names: str) -> Path | None:
    """Returns the first of these folders that `root` has, in any letter case."""
    folders = {path.name.casefold(): path for path in root.iterdir() if path.is_dir()}
    return next((folders[name] for name in map(str.casefold, names) if name in folders), None)


def spellings(name: str) -> tuple[str, ...]:
    """Returns a name as it is, and without a folder, an ending or what a pose tracker appends."""
    bare = bare_name(name)
    return (name, bare, features.video_name(Path(f"{bare}.csv"))) if bare else ()


def is_ours(path: Path) -> bool:
    """Whether the file has a layout of `dass predict`, which needs no reading options."""
    return _OUR_FORMATS.search(_head(path)) is not None


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


class LabelFiles:
    """Label files by video. As in training, a file's name comes before a name inside it.

    Args:
        path: A file, a folder of files, or a data set that has such a folder.
        options: How to read the files.
        videos: Names of videos that the files may label.
        predicted: Whether the files are predictions. `path` may then be a run, too.

    Attributes:
        root: The folder in which a data set has its mapping and features.
        features: The data set's feature files, if it has any.
        entries: One for each video of each file.
        doubts: For each file that may hold no labels, a message that says why.
    """

    def __init__(
        self,
        path: Path,
        options: ReadOptions,
        videos: Iterable[str] = (),
        *,
        predicted: bool = False,
    ) -> None:
        if not path.exists():
            raise DassError(f"{path}: no such file or folder")
        self.path, self.root, self.options = path, path.resolve().parent, options
        self.predicted, self.is_file = predicted, not path.is_dir()
        if self.is_file:
            if self.root.name.casefold() in map(str.casefold, LABEL_FOLDERS):
                self.root = self.root.parent
        elif inner := subfolder(path, *["predictions"] * predicted, *LABEL_FOLDERS):
            self.path, self.root = inner, path
        folder = subfolder(self.root, "features")
        self.features = feature_files(folder) if folder else None
        self._videos = NameIndex({*videos, *(self.features.paths if self.features else ())})
        self._plain = replace(options, units=None, label_column=None, label_fps=None, tracks=None)
        self._read_before: dict[tuple[Path, str], dict[str, Annotation]] = {}
        self._by_name: dict[str, list[Entry]] = defaultdict(list)
        self._by_inner_name: dict[str, list[Entry]] = defaultdict(list)
        self.entries: list[Entry] = []
        self.doubts: dict[Path, str] = {}
        for file in [path] if self.is_file else visible_files(self.path):
            # Excel's lock files start with ~$.
            if not file.name.startswith("~$"):
                self._add_file(file)
        if not self.entries:
            raise DassError(f"{self.path}: holds no label files")
        self._indices = [(own, NameIndex(own)) for own in (self._by_name, self._by_inner_name)]

    @property
    def is_one_video(self) -> bool:
        return self.is_file and len(self.entries) == 1

    def find(self, names: Iterable[str]) -> Entry | None:
        """Returns the video of the first of these names that there is, in any letter case."""
        for name in names:
            for entries, index in self._indices:
                if (spelling := index.spelling(name)) is not None:
                    first, *others = sorted(entries[spelling], key=lambda e: e.path in self.doubts)
                    for other in (entry for entry in others if entry.path not in self.doubts):
                        raise DassError(
                            f"{first.path}: {name} is labelled twice, also in {other.path.name}; "
                            "keep one set of labels for the same video"
                        )
                    return first
        return None

    def classes(self) -> list[str]:
        """Returns the classes of the data set's mapping or, without one, of all its label files.

        For a file of `dass predict`, those are the like files beside it.
        """
        with suppress(DassError):
            return read_mapping(self.root / "mapping.txt").names
        paths, names = [self.path], dict[str, str]()
        if self.is_file and self.root != self.path.resolve().parent:
            paths = [self.path.parent]
        elif self.is_file and is_ours(self.path):
            beside = visible_files(self.path.parent)
            paths = [path for path in beside if path.suffix == self.path.suffix and is_ours(path)]
        for path in paths:
            with suppress(DassError):
                files = self if path == self.path else LabelFiles(path, self.options)
                for entry in (e for e in files.entries if e.path not in files.doubts):
                    annotation, options = files.readings(entry, None, ())[0]
                    spans = LabelRules(options).named(annotation.spans)
                    names |= {loosen(span.label): span.label for span in spans}
        return list(names.values())

    def doubt(self) -> str:
        """Returns the end of a message about a video that is missing."""
        readable = (path for path in self.doubts if path.suffix.lower() in LABEL_READERS)
        path = next(readable, None) or next(iter(self.doubts), None)
        return f" (skipped {self.doubts[path]})" if path else ""

    def labels(self, entry: Entry, options: ReadOptions) -> Labels:
        found = self._read(entry.path, options)
        if entry.key is None and len(found) == 1:
            return Labels(next(iter(found.values())), options)
        if entry.key not in found:
            raise DassError(f"{entry.path}: is named after one video, but has labels for several")
        return Labels(found[entry.key], options)

    def readings(
        self, entry: Entry, truth: Annotation | None, classes: Iterable[str]
    ) -> list[Labels]:
        """Reads a prediction with and without the options, which may be meant for the truth alone.

        Returns the readings that succeed, the likeliest first.
        """
        given, ours, found, errors = self.options, is_ours(entry.path), [], []
        names = read_written_labels(entry.path, classes)

        def read(options: ReadOptions) -> Labels:
            if names:
                annotation = from_frame_labels(entry.path, enumerate(names, start=1))
                return Labels(annotation.at_own_rate(options), options)
            return self.labels(entry, options)

        ways = [given, self._plain] if (truth or ours) and given != self._plain else [given]
        for options in reversed(ways) if truth and ours else ways:
            try:
                annotation = read(options).annotation
            except DassError as error:
                errors.append(error)
                continue
            if options != given and not (
                ours or (annotation.count and entry.path.suffix == ".txt")
            ):
                note = "The predictions do not fit the label options, and were read without them."
                annotation = replace(annotation, notes=[*annotation.notes, note])
            found.append(Labels(annotation, options))
        if not found:
            raise errors[0]
        first, options = found[0]
        if truth and options.label_fps and (own := first.sampling):
            if not truth.sampling or abs(own.end - truth.sampling.end) > FRAME_TOLERANCE * own.step:
                # A model labels each of the features' frames, whatever rate the truth has.
                found.insert(0, read(replace(options, label_fps=None)))
        elif truth and truth.units is None and first.units == FRAMES:
            # Only the truth needs --units.
            found.insert(0, Labels(first, replace(options, units=None)))
        return found

    def _read(self, path: Path, options: ReadOptions) -> dict[str, Annotation]:
        if (key := (path, repr(options))) not in self._read_before:
            # Knowing the videos' names helps to find the column that holds them.
            may_be_shared = self._videos.names and not self._is_video(path.stem)
            found = may_be_shared and read_shared_annotations(path, options, self._is_video)
            self._read_before[key] = found or read_annotations(path, options)
        return self._read_before[key]

    def _is_video(self, text: str) -> bool:
        return any(map(self._videos.spelling, spellings(text)))

    def _add_file(self, path: Path) -> None:
        ending, found = path.suffix.lower(), {}
        # MS-TCN's result files have their video's name and no ending.
        names = spellings(path.stem) if ending in LABEL_READERS else (path.name,)
        if not self.is_file and ending not in LABEL_READERS:
            if not is_ours(path):
                self.doubts[path] = f"{path}: does not end in {', '.join(LABEL_READERS)}"
        elif not self.is_file and path.name.casefold() == "mapping.txt":
            self.doubts[path] = f"{path}: lists classes"
        # A list of labels names no video, and a data set may have thousands that are not needed.
        elif self.is_file or ending != ".txt" or re.search(rb"[,;|\t]", _head(path)):
            try:
                ways = [self.options, self._plain] if self.predicted else [self.options]
                found = first_success(lambda options: self._read(path, options), ways)
            except DassError as error:
                self.doubts[path] = str(error)
        inner = {key: spellings(key) + spellings(each.media) for key, each in found.items()}
        if len(found) < 2:
            self._add(Entry(path, names + next(iter(inner.values()), ())), names)
            return
        is_named = any(NameIndex(names).spelling(name) for own in inner.values() for name in own)
        recordings = {each.part_of for each in found.values()}
        for key, each in found.items():
            own = inner[key] + names * (recordings == {key} != {""} and not is_named)
            # A file that is named after one of its videos gives way to the others' own files.
            self._add(Entry(path, own, key, each.part_of), () if is_named else spellings(key))

    def _add(self, entry: Entry, first_names: Collection[str]) -> None:
        self.entries.append(entry)
        for name in dict.fromkeys(entry.names):
            (self._by_name if name in first_names else self._by_inner_name)[name].append(entry)
