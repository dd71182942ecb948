"""Matches the files in a data set's folder to their videos."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dass.data import features
from dass.data.annotations import Annotation
from dass.data.classes import NameIndex
from dass.data.options import ReadOptions
from dass.data.readers.label_tables import read_label_table
from dass.data.readers.registry import LABEL_READERS, read_annotations
from dass.data.splits import bare_name
from dass.errors import DassError, SeveralErrors
from dass.files import TABLE_SUFFIXES, visible_files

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
        for path in visible_files(folder):
            # Excel's lock files start with ~$.
            if path.suffix.lower() in suffixes and not path.name.startswith("~$"):
                self.paths[name(path)].append(path)
        self.names = NameIndex(self.paths)

    def find(self, video: str, named_by: str = "") -> Path:
        """Returns the video's one file. `named_by` tells the error who asked for the video."""
        if (name := self.names.spelling(video)) is None:
            raise DassError(
                f"{self.folder / video}{self.suffixes[0]}: no such file, nor one that ends in "
                f"{', '.join(self.suffixes[1:])}{named_by and f' (named by {named_by})'}"
            )
        first, *others = self.paths[name]
        if others:
            raise DassError(f"{first}: {others[0].name} is for the same video; keep one of them")
        return first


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

        self.features = Files(subfolder("features"), features.SUFFIXES, features.video_name)
        self.labels = Files(subfolder(*LABEL_FOLDERS), tuple(LABEL_READERS), lambda path: path.stem)
        # Labels by video, from tables that name the videos in a column.
        self.shared: dict[str, Annotation] = {}
        self.videos = [name for name in self.labels.paths if self.features.names.spelling(name)]
        self.without_features = [
            name for name in self.labels.paths if self.features.names.find(name) is None
        ]
        for name in list(self.without_features):
            with problems.catch():
                self._read_shared(name, problems)
        self.videos = sorted([*self.videos, *self.shared])
        self.names = NameIndex(self.videos)

    def _read_shared(self, name: str, problems: Problems) -> None:
        """Reads a label file that matches no feature file, if it is a table of several videos."""
        path = self.labels.paths[name][0]
        is_table = path.suffix.lower() in TABLE_SUFFIXES
        found = read_label_table(path, self.options) if is_table else None
        if found is None or list(found) == [""]:
            return
        self.without_features.remove(name)
        for written, annotation in found.items():
            where = f"{path}, {annotation.spans[0].where if annotation.spans else 'a row'}"
            with problems.catch():
                video = features.video_name(self.features.find(bare_name(written), where))
                if video in self.shared or self.labels.names.spelling(video):
                    raise DassError(f"{where}: {video} is labelled twice; keep one set of labels")
                self.shared[video] = annotation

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
        first, *others = read_annotations(path, self.options).values()
        if others:
            where = f", {others[0].spans[0].where}" if others[0].spans else ""
            raise DassError(f"{path}{where}: is named after one video, but has labels for several")
        return first
