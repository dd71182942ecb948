"""A data set of videos and their true tubes."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dass.data import splits, subjects
from dass.data.classes import ClassNames, classes_of, read_mapping
from dass.data.generated import read_generated
from dass.data.options import BY_VIDEO
from dass.data.spans import Span
from dass.data.splits import Fold
from dass.data.video_files import find_videos
from dass.errors import DassError, some
from dass.files import TABLE_SUFFIXES, visible_files
from dass.tubes import ucf_layout
from dass.tubes.box_tables import read_box_table
from dass.tubes.boxes import Mark, Tube, annotation_step, as_annotated, tubes_of
from dass.tubes.config import Source
from dass.video.colours import Picture
from dass.video.decoding import open_clip, read_pictures


@dataclass(frozen=True)
class Annotated:
    name: str
    path: Path
    tubes: list[Tube]
    shape: tuple[int, int]  # height, width
    frames: int
    content: str = ""  # a digest of its file or images

    def pictures(self) -> Iterator[Picture]:
        return read_pictures(self.path)

    def digest(self) -> str:
        text = repr(sorted((t.start, t.label, t.boxes.tolist()) for t in as_annotated(self.tubes)))
        return f"{hashlib.sha256(text.encode()).hexdigest()[:16]}:{self.content}"


@dataclass(frozen=True)
class Corpus:
    classes: list[str]
    train: list[Annotated]
    test: list[Annotated]
    notes: list[str]
    folds: str = subjects.SUPPLIED  # how the splits were made


def read_corpus(
    source: Source, *, test_only: bool = False, trained: Collection[str] = ()
) -> Corpus:
    """Folds that are made are not stored, so a run passes the videos that it `trained` on."""
    root = Path(source.data)
    if (root / ucf_layout.IMAGES).is_dir():
        corpus = _read_layout(root, source, test_only)
    else:
        corpus = _read_tables(root, source, test_only, trained)
    fold = Fold([video.name for video in corpus.train], [video.name for video in corpus.test])
    digests = {video.name: video.content for video in corpus.train + corpus.test}
    subjects.check_copies(fold, digests, root)
    return corpus


def _content(path: Path) -> str:
    return open_clip(path).digest()[:16]


def _read_layout(root: Path, source: Source, test_only: bool) -> Corpus:
    if source not in (Source(source.data), Source(source.data, group_by=BY_VIDEO)):
        raise DassError(
            f"{root}: has one split, in trainlist.txt and testlist.txt; "
            "leave out --split, --folds and --group-by"
        )
    layout = ucf_layout.Layout(root)
    train, test = (
        [_checked(n, layout.video(n), layout.tubes(n), root / "labels", _content) for n in part]
        for part in ([] if test_only else layout.fold.train, layout.fold.test)
    )
    classes = sorted({name.partition("/")[0] for part in layout.fold for name in part})
    return Corpus(classes, train, test, [])


def _read_tables(root: Path, source: Source, test_only: bool, trained: Collection[str]) -> Corpus:
    if not (root / "videos").is_dir():
        raise DassError(f"{root}: needs videos/ and boxes/, or {ucf_layout.IMAGES}/ and labels/")
    paths = find_videos([root / "videos"])
    boxes = _read_boxes(root, ClassNames(list(paths), str(root / "videos")))
    spans = [
        (file, [Span(m.label, 0, 1, f"frame {m.frame + 1}") for m in own])
        for file, own in boxes.values()
    ]
    step = annotation_step(marks for _, marks in boxes.values())
    mapping = root / "mapping.txt"
    classes = read_mapping(mapping) if mapping.exists() else classes_of(spans, str(root))

    content = functools.cache(_content)

    def annotated(name: str) -> Annotated:
        file, marks = boxes[name]
        spelled = {label: classes.find(label) for label in {mark.label for mark in marks}}
        if unknown := [label for label, index in spelled.items() if index is None]:
            raise DassError(f"{file}: the class {min(unknown)[:60]!r} is not in {classes.source}")
        own = (mark._replace(label=classes.names[spelled[mark.label] or 0]) for mark in marks)
        return _checked(name, paths[name], tubes_of(own, step), file, content)

    names = list(boxes)
    if splits.listed_splits(root):
        made = read_generated(root, source.group_by)
        fold, by = _listed_fold(root, source, names), made.by if made else subjects.SUPPLIED
    else:
        fold, by = _made_fold(root, source, {name: content(paths[name]) for name in names}, trained)
    left_out = [name for name in paths if name not in boxes]
    notes = [f"Skipped videos that have no boxes: {', '.join(left_out[:12])}."] if left_out else []
    if step > 1:
        notes.append(f"Boxes are annotated every {step} frames; those between are interpolated.")
    if unused := sorted(set(names) - {*fold.train, *fold.test}):
        notes.append(f"These videos are in neither list of split {source.split}: {some(unused)}.")
    train = [] if test_only else list(map(annotated, fold.train))
    return Corpus(
        classes.names,
        train,
        list(map(annotated, fold.test)),
        notes,
        subjects.describe_folds(by, [fold], names),
    )


def _read_boxes(root: Path, videos: ClassNames) -> Mapping[str, tuple[Path, list[Mark]]]:
    """Each video's file and boxes."""
    files = [path for path in visible_files(root) if path.stem.lower() == "boxes"]
    files += visible_files(root / "boxes") if (root / "boxes").is_dir() else []
    files = [p for p in files if p.suffix.lower() in TABLE_SUFFIXES and not p.name.startswith("~$")]
    if not files:
        raise DassError(f"{root}: needs boxes.csv, or boxes/ with a .csv file for each video")
    found: dict[str, tuple[Path, list[Mark]]] = {}
    for file in files:
        for written, marks in read_box_table(file).items():
            if (index := videos.find(written or splits.bare_name(file.stem))) is None:
                raise DassError(f"{file}: {videos.source} has no video {written or file.stem}")
            first, own = found.setdefault(videos.names[index], (file, []))
            if first != file:
                raise DassError(f"{file}: {first} has the boxes of {videos.names[index]} too")
            own += marks
    return found


def _made_fold(
    root: Path, source: Source, digests: dict[str, str], trained: Collection[str]
) -> tuple[Fold, str]:
    by, groups = subjects.choose_groups(root, source.group_by, list(digests))
    groups = subjects.with_copies(groups, digests)
    fold = splits.make_folds(root, groups, source.folds, [source.split])[source.split]
    if trained and set(trained) <= set(groups):
        # New videos would move the others between folds.
        seen = {groups[name] for name in trained}
        unseen = sorted(name for name, group in groups.items() if group not in seen)
        fold = Fold(sorted(trained), unseen) if unseen else fold
    return fold, by


def _listed_fold(root: Path, source: Source, names: list[str]) -> Fold:
    groups = splits.read_groups(source.group_by, names)
    if source.folds:
        raise DassError(f"{root / 'splits'}: already lists the splits; leave out --folds")
    known, fold, owners = ClassNames(names, ""), Fold([], []), dict[str, str]()
    for part, listed in fold._asdict().items():
        for written, where in splits.read_list(root, part, source.split):
            if (index := known.find(written)) is None:
                raise DassError(f"{where}: there is no video {written} that has boxes")
            if owners.setdefault(groups[names[index]], part) != part or names[index] in listed:
                raise DassError(f"{where}: {written}, or its subject, is listed already")
            listed.append(names[index])
    return fold


def _checked(
    name: str, path: Path, tubes: list[Tube], file: Path, content: Callable[[Path], str]
) -> Annotated:
    """Checks that the boxes lie in the video, and clips them to the frame."""
    video = open_clip(path)
    height, width, _ = next(video.frames()).item().shape
    inside = [replace(t, boxes=t.boxes.clip(0, [width, height] * 2)) for t in tubes]
    for tube in inside:
        if tube.end > video.extent.frames:
            raise DassError(
                f"{file}: has a box in frame {tube.end}, but {path} ends at {video.extent.frames}"
            )
        if (outside := np.flatnonzero((tube.boxes[:, 2:] <= tube.boxes[:, :2]).any(1))).size:
            raise DassError(
                f"{file}: a box of frame {tube.start + outside[0] + 1} lies outside {path}, which "
                f"is {width} × {height} as a player shows it"
            )
    return Annotated(name, path, inside, (height, width), video.extent.frames, content(path))
