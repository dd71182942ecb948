"""Training videos in which only some classes were annotated."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dass.data.classes import ClassNames, clean_name
from dass.data.dataset import DataSet, Video
from dass.data.readers import tables
from dass.data.splits import bare_name
from dass.errors import DassError
from dass.files import names_a_table
from dass.metrics.labelling import renumbered

# The one class that stands for all those that no video labels.
UNLABELLED = "unlabelled"


def class_names(wanted: Sequence[str], classes: ClassNames, where: str) -> list[str]:
    """The wanted names, in the spelling and order of `classes`."""
    found = set()
    for name in wanted:
        if (index := classes.find(name)) is None:
            raise DassError(f"{where}: the class {name[:60]!r} is not in {classes.source}")
        found.add(index)
    return [classes.names[index] for index in sorted(found)]


def labelled_by_video(
    labelled: Sequence[str], videos: Sequence[Video], data: DataSet
) -> dict[str, list[str]]:
    """Each video's annotated classes. `labelled` has class names, or the path of one table."""
    if len(labelled) != 1 or not names_a_table(labelled[0]):
        names = class_names(labelled, data.classes, "--labelled")
        return {video.name: names for video in videos}
    path = Path(labelled[0])
    rows = _read_table(path, data)
    if missing := [video.name for video in videos if video.name not in rows]:
        raise DassError(f"{path}: has no row with the video {missing[0]} and its labelled classes")
    return {v.name: class_names(rows[v.name], data.classes, str(path)) for v in videos}


def _read_table(path: Path, data: DataSet) -> dict[str, list[str]]:
    """Rows of a video and classes. Any row that names no video is a title or a header."""
    videos = ClassNames(data.folder.videos, "")
    found: dict[str, list[str]] = {}
    for delimiter in tables.DELIMITERS:
        for row in tables.read_rows(path, delimiter, strict=False):
            cells = list(filter(None, map(clean_name, row.cells)))
            for column, cell in enumerate(cells if len(cells) > 1 else []):
                if (index := videos.find(bare_name(cell))) is not None:
                    names = cells[:column] + cells[column + 1 :]
                    own = class_names(names, data.classes, f"{path}, line {row.line}")
                    found.setdefault(videos.names[index], []).extend(own)
                    break
        if found:
            break
    return found


def learnable_classes(classes: Sequence[str], labelled: Mapping[str, list[str]]) -> list[str]:
    """Classes that no video labels cannot be told apart, so they become one."""
    anywhere = {name for names in labelled.values() for name in names}
    if len(classes) - len(anywhere) < 2:
        return list(classes)
    if UNLABELLED in anywhere:
        raise DassError(f"--labelled: {UNLABELLED!r} is reserved for frames without a label")
    return [*(name for name in classes if name in anywhere), UNLABELLED]


def open_sets(classes: Sequence[str], labelled: Mapping[str, list[str]]) -> list[list[str]]:
    """The sets of annotated classes that leave out several classes, and so need BackCE."""
    sets = dict.fromkeys(map(tuple, labelled.values()))
    return [list(names) for names in sets if len(classes) - len(names) > 1]


def hide_labels(
    videos: Sequence[Video],
    names: Sequence[str],
    classes: Sequence[str],
    labelled: Mapping[str, list[str]],
) -> list[Video]:
    """Turns labels that index `names` into those of `back_cross_entropy` over `open_sets`."""
    sets, hidden = open_sets(classes, labelled), []
    numbers = {name: index for index, name in enumerate(classes)}
    for video in videos:
        own = labelled[video.name]
        only_other = next((numbers[name] for name in classes if name not in own), 0)
        other = len(classes) + sets.index(own) if own in sets else only_other
        table = np.array([numbers[name] if name in own else other for name in names])
        hidden.append(replace(video, labels=renumbered(video.labels, table)))
    return hidden
