"""Reads the lists of training and test videos, or makes them by subject."""

import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dass.data.classes import NameIndex, clean_name
from dass.data.options import BY_VIDEO, SplitName
from dass.data.readers import tables
from dass.data.readers.lines import loosen, quote, split_lines, unquote
from dass.data.readers.registry import FEATURE_READERS, LABEL_READERS
from dass.data.video_files import COMMON_SUFFIXES
from dass.errors import DassError
from dass.files import names_a_table, read_text, write_atomically

DEFAULT_FOLDS = 5
_LIST = re.compile(r"(?:train|test)\.split(\d{1,9})\.bundle")
_ENDINGS = {*LABEL_READERS, *FEATURE_READERS, *COMMON_SUFFIXES}


class Fold(NamedTuple):
    train: list[str]
    test: list[str]


def bare_name(text: str) -> str:
    """Returns a video's name from a path or a file name, without the folder or a known ending."""
    name = re.sub(r"^.*[/\\]", "", text)
    stem, dot, ending = name.rpartition(".")
    return stem if dot + ending.lower() in _ENDINGS else name


def list_path(root: Path, part: str, split: SplitName) -> Path:
    return root / "splits" / f"{part}.split{split}.bundle"


def listed_splits(root: Path) -> list[int]:
    matches = (_LIST.fullmatch(path.name) for path in (root / "splits").glob("*"))
    return sorted({int(match[1]) for match in matches if match})


def read_list(root: Path, part: str, split: int) -> list[tuple[str, str]]:
    """Returns each listed video's name, with the file and line that lists it."""
    path = list_path(root, part, split)
    if not path.exists():
        others = ", ".join(sorted(p.name for p in path.parent.glob(f"{part}.*"))) or "none"
        raise DassError(f"{path}: no such file ({part} lists here: {others})")
    lines = split_lines(read_text(path))
    if not lines:
        raise DassError(f"{path}: lists no videos")
    return [(bare_name(unquote(text)), f"{path}, line {number}") for number, text in lines]


def read_groups(group_by: str | None, videos: Sequence[str]) -> dict[str, str]:
    """As `spelled_groups`, without letter case."""
    groups = spelled_groups(group_by, videos)
    return groups if group_by in (None, BY_VIDEO) else {v: loosen(g) for v, g in groups.items()}


def spelled_groups(group_by: str | None, videos: Sequence[str]) -> dict[str, str]:
    """Returns each video's subject, from --group-by: a table's path or a regular expression.

    Without --group-by, or with "video", each video is its own subject.
    """
    if group_by is None or group_by == BY_VIDEO:
        return {video: video for video in videos}
    if names_a_table(group_by):
        return _groups_from_table(Path(group_by), videos)
    try:
        pattern = re.compile(group_by)
    except re.error as error:
        raise DassError(f"--group-by {group_by!r} is not a regular expression: {error}") from error
    groups = {}
    for video in videos:
        if (match := pattern.search(video)) is None:
            raise DassError(f"--group-by {group_by!r} finds no subject in the name {video!r}")
        groups[video] = (match[1] if pattern.groups else match[0]) or ""
    return groups


def _groups_from_table(path: Path, videos: Sequence[str]) -> dict[str, str]:
    """Reads rows of a video and its subject. Rows that name no video are titles or headers."""
    names = NameIndex(videos)
    groups: dict[str, str] = {}
    for delimiter in tables.DELIMITERS:
        for row in tables.read_rows(path, delimiter, strict=False):
            found = [names.find(bare_name(row[column])) for column in (0, 1)]
            column = 0 if found[0] is not None else 1
            index, subject = found[column], clean_name(row[1 - column])
            if index is None or not subject:
                continue
            if loosen(groups.setdefault(videos[index], subject)) != loosen(subject):
                raise DassError(f"{row.location}: {videos[index]} has two subjects")
        if groups:
            break
    if missing := [video for video in videos if video not in groups]:
        raise DassError(f"{path}: has no row with the video {missing[0]} and its subject")
    return groups


def deal(groups: Mapping[str, str], parts: int) -> list[list[str]]:
    """Divides the videos into parts of about equal size, reproducibly, and keeps groups whole."""
    members: dict[str, list[str]] = defaultdict(list)
    for video in sorted(groups):
        members[groups[video]].append(video)
    whole = list(members.values())
    # NumPy never changes RandomState's stream, so every NumPy version gives the same folds.
    shuffled = [whole[index] for index in np.random.RandomState(0).permutation(len(whole))]
    dealt: list[list[str]] = [[] for _ in range(parts)]
    for group in sorted(shuffled, key=len, reverse=True):
        min(dealt, key=len).extend(group)
    return [sorted(part) for part in dealt]


def make_folds(
    root: Path, groups: Mapping[str, str], folds: int | None, wanted: Sequence[int] = ()
) -> dict[int, Fold]:
    """Makes cross-validation folds, numbered from 1, in which each video is tested once."""
    count = len(set(groups.values()))
    folds = folds or max(2, min(DEFAULT_FOLDS, count))
    if count < folds:
        cause = f"{folds} folds need at least {folds} videos, but it has {count}"
        if count < len(groups):
            cause = (
                f"{folds} folds need at least {folds} subjects or distinct recordings, but it has "
                f"{count}; pass a lower --folds or another --group-by"
            )
        raise DassError(f"{root}: {cause}")
    if missing := [number for number in wanted if not 1 <= number <= folds]:
        raise DassError(f"{root}: is divided into {folds} folds, so there is no split {missing[0]}")
    return {
        number: Fold(sorted(set(groups) - set(test)), test)
        for number, test in enumerate(deal(groups, folds), start=1)
    }


def list_texts(folds: Mapping[int, Fold]) -> dict[str, str]:
    """The text of each list, by its file's name."""
    return {
        list_path(Path(), part, number).name: "".join(f"{quote(f'{v}.txt')}\n" for v in videos)
        for number, fold in folds.items()
        for part, videos in zip(Fold._fields, fold, strict=True)
    }


def stored_lists(root: Path) -> dict[str, str]:
    return {p.name: read_text(p) for p in (root / "splits").glob("*") if _LIST.fullmatch(p.name)}


def write_folds(root: Path, folds: Mapping[int, Fold], more: dict[str, str] | None = None) -> None:
    """Writes all the lists and `more` files at once, so an interruption cannot leave only some."""
    try:
        draft = Path(tempfile.mkdtemp(prefix=".splits", dir=root))
        try:
            for name, text in (list_texts(folds) | (more or {})).items():
                write_atomically(draft / "splits" / name, text)
            (draft / "splits").replace(root / "splits")
        finally:
            shutil.rmtree(draft)
    except OSError as error:
        raise DassError(f"{root / 'splits'}: cannot be written: {error.strerror}") from error
