"""Matches the files in a data set's folder to their videos."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dass.data import features
from dass.data.annotations import Annotation
from dass.data.classes import NameIndex
from dass.data.options import ReadOptions, SplitName
from dass.data.origins import ENDING
from dass.data.readers.registry import (
    FEATURE_READERS,
    LABEL_READERS,
    read_annotations,
    read_shared_annotations,
)
from dass.data.splits import Fold, bare_name
from dass.errors import DassError, SeveralErrors, some
from dass.files import visible_files

LABEL_FOLDERS = ("groundTruth", "labels")


class Problems:
    """Raises the first problem at once or, with `collect`, lists them all in `found`."""

    def __init__(self, collect: bool) -> None:
        self.collect = collect
        self.found: list[str] = []

    def add(self, message: str) -> None:
        with self.catch():
            raise DassError(message)

    @contextmanager
    def catch(self) -> Iterator[None]:
        try:
            yield
        except DassError as error:
            if not self.collect:
                raise
            messages = error.messages if isinstance(error, SeveralErrors) else [str(error)]
            self.found = list(dict.fromkeys([*self.found, *messages]))


class Files:
    """The files of one folder by video name. Letter case may differ if only one name matches."""

    def __init__(
        self, folder: Path, suffixes: tuple[str, ...], name: Callable[[Path], str]
    ) -> None:
        self.folder, self.suffixes = folder, suffixes
        self.paths: dict[str, list[Path]] = defaultdict(list)
        self.skipped: list[Path] = []  # the files that have another ending
        self.name = name
        for path in visible_files(folder):
            # Excel's lock files start with ~$.
            if path.name.startswith("~$") or path.name.endswith(ENDING):
                continue
            (self.paths[name(path)] if path.suffix.lower() in suffixes else self.skipped).append(
                path
            )
        self.names = NameIndex(self.paths)

    def spelling(self, video: str) -> str | None:
        """The video's name here. `video` may be the whole stem of its file."""
        return self.names.spelling(video) or self.names.spelling(self.name(Path(f"{video}.x")))

    def find(self, video: str, named_by: str = "") -> Path:
        """Returns the video's one file. `named_by` tells the error who asked for the video."""
        if (name := self.spelling(video)) is None:
            for path in self.skipped:
                if self.name(path).casefold() == video.casefold():
                    endings = ", ".join(self.suffixes)
                    raise DassError(f"{path}: is not read, as it ends in none of {endings}")
            raise DassError(
                f"{self.folder / video}{self.suffixes[0]}: no such file, nor one that ends in "
                f"{', '.join(self.suffixes[1:])}{named_by and f' (named by {named_by})'}"
            )
        first, *others = self.paths[name]
        if others:
            raise DassError(f"{first}: {others[0].name} is for the same video; keep one of them")
        return first


def feature_files(folder: Path) -> Files:
    files = Files(folder, features.SUFFIXES, features.video_name)
    return files if files.paths else Files(folder, tuple(FEATURE_READERS), features.video_name)


class DataFolder:
    """A data set's feature and label files. `videos` lists the names that have both."""

    def __init__(self, root: Path, options: ReadOptions, problems: Problems) -> None:
        if not root.is_dir():
            raise DassError(f"{root}: no such folder")
        self.options = options
        folders = {path.name.casefold(): path for path in root.iterdir() if path.is_dir()}

        def subfolder(*names: str) -> Path:
            found = (folders[name.casefold()] for name in names if name.casefold() in folders)
            return next(found, root / names[0])

        self.features = feature_files(subfolder("features"))
        self.labels = Files(subfolder(*LABEL_FOLDERS), tuple(LABEL_READERS), lambda path: path.stem)
        # Labels by video, from tables that name the videos in a column.
        self.shared: dict[str, Annotation] = {}
        self.videos = [name for name in self.labels.paths if self.features.spelling(name)]
        self.without_features = [n for n in self.labels.paths if not self.features.spelling(n)]
        for name in list(self.without_features):
            with problems.catch():
                self._read_shared(name, problems)
        self.videos = sorted([*self.videos, *self.shared])
        self.names = NameIndex(self.videos)
        self.skipped = [*self.labels.skipped, *self.features.skipped]

    def describe_unused(self, folds: Mapping[SplitName, Fold] | None) -> list[str]:
        """Names each file and recording that is left out. `folds` are the splits that were read."""
        notes = []
        if skipped := [Path(path.parent.name, path.name) for path in self.skipped]:
            notes.append(f"These files are not read, because of their endings: {some(skipped)}.")
        used = {self.features.spelling(video) for video in self.videos}
        if unlabelled := [name for name in self.features.paths if name not in used]:
            notes.append(f"These videos have no labels and are left out: {some(unlabelled)}.")
        listed = {name for fold in (folds or {}).values() for part in fold for name in part}
        if folds and (
            unused := [n for n in [*self.videos, *self.without_features] if n not in listed]
        ):
            where = "no split" if len(folds) > 1 else f"neither list of split {next(iter(folds))}"
            notes.append(f"These videos are in {where}: {some(unused)}.")
        return notes

    def _read_shared(self, name: str, problems: Problems) -> None:
        """Reads a label file that matches no feature file, if it names its own videos."""
        path = self.labels.paths[name][0]

        def video_of(text: str) -> str | None:
            bare = bare_name(text)
            names = (bare, features.video_name(Path(f"{bare}.csv")))
            return next(filter(None, map(self.features.names.spelling, names)), None)

        # A file that is refused must not also be reported as a video without features.
        self.without_features.remove(name)
        found = read_shared_annotations(path, self.options, lambda text: bool(video_of(text)))
        if not found:
            self.without_features.append(name)
            return
        videos = {key: video_of(key) or video_of(each.media) for key, each in found.items()}
        # Of a recording in several files, either the whole or any of the parts may have features.
        met = {found[key].part_of for key, video in videos.items() if video} - {""}
        spare = [key for key, video in videos.items() if not video and found[key].part_of in met]
        lost = [
            k for k in spare if found[k].spans and not videos.get(found[k].part_of) and k not in met
        ]
        notes = [f"{path}: {key} has no features, so its labels are left out." for key in lost[:12]]
        for written, annotation in found.items():
            if written in spare:
                continue
            where = f"{path}, {annotation.spans[0].where if annotation.spans else 'a row'}"
            with problems.catch():
                file = self.features.find(videos[written] or bare_name(written), where)
                video = features.video_name(file)
                if video in self.shared or self.labels.names.spelling(video):
                    raise DassError(f"{where}: {video} is labelled twice; keep one set of labels")
                self.shared[video] = replace(annotation, notes=annotation.notes + notes)

    def find_video(self, written: str, named_by: str) -> str:
        """Returns the video that a split list names. The error says which file is missing."""
        if (video := self.names.spelling(written)) is None:
            self.labels.find(written, named_by)
            self.features.find(written, named_by)
            raise DassError(f"{named_by}: {written} matches several videos; spell it exactly")
        return video

    def annotation(self, video: str) -> Annotation:
        if video in self.shared:
            return self.shared[video]
        path = self.labels.find(video)
        found = read_annotations(path, self.options)
        first, *others = found.values()
        if not others:
            return first
        names = NameIndex([video])
        own = [
            each
            for name, each in found.items()
            if names.spelling(bare_name(name)) or names.spelling(bare_name(each.media))
        ]
        is_one_recording = {each.part_of for each in found.values()} == {first.part_of} != {""}
        if is_one_recording and not own and first.part_of in found:
            own = [found[first.part_of]]
        if len(own) != 1:
            where = f", {others[0].spans[0].where}" if others[0].spans else ""
            raise DassError(f"{path}{where}: is named after one video, but has labels for several")
        if is_one_recording:
            return own[0]
        note = f"{path} also has labels for other videos; only those of {video} are read from it."
        return replace(own[0], notes=[*own[0].notes, note])
