"""Files with one label per frame."""

import difflib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dass.data.classes import ClassNames
from dass.data.lines import split_lines, unquote
from dass.errors import DassError
from dass.files import read_text

# MS-TCN and its forks write this line, then all of a video's labels on the next.
_RECOGNITION_HEADER = "### frame level recognition"


def read_label_lines(path: Path) -> list[tuple[int, str]]:
    """(line number, label) for each frame."""
    text = read_text(path)
    lines = split_lines(text)
    if _RECOGNITION_HEADER in text.lower():
        lines = [(number, label) for number, line in lines for label in line.split()]
    if not lines:
        raise DassError(f"{path}: has no labels")
    return [(number, unquote(label)) for number, label in lines]


def resolve_labels(
    lines: list[tuple[int, str]], classes: ClassNames, path: Path
) -> NDArray[np.int64]:
    indices = {name: classes.find(name) for name in {name for _, name in lines}}
    for number, name in lines:
        if indices[name] is None:
            similar = difflib.get_close_matches(name[:60], classes.names, 1, 0.5)
            raise DassError(
                f"{path}, line {number}: the label {name[:60]!r} is not in {classes.source}"
                + (f", which has {similar[0]!r}" if similar else "")
            )
    return np.array([indices[name] for _, name in lines], dtype=np.int64)


def read_labels(path: Path, classes: ClassNames) -> NDArray[np.int64]:
    return resolve_labels(read_label_lines(path), classes, path)
