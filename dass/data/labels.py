"""Label files of every kind, and the class of each name in them."""

import difflib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dass.data.annotations import Annotation, Span, by_frame
from dass.data.classes import ClassNames
from dass.data.options import ReadOptions
from dass.data.readers import tables
from dass.data.readers.elan import read_elan
from dass.data.readers.label_tables import read_label_table
from dass.data.readers.lines import split_lines, unquote
from dass.errors import DassError
from dass.files import read_text

SUFFIXES = (".txt", *tables.SUFFIXES, ".eaf")
# MS-TCN and its forks write this line, then all of a video's labels on the next.
_RECOGNITION_HEADER = "### frame level recognition"


def read_annotations(path: Path, options: ReadOptions) -> dict[str, Annotation]:
    """By the video's name where the file gives one, or else by ""."""
    if path.suffix.lower() == ".eaf":
        return {"": read_elan(path, options)}
    if (found := read_label_table(path, options)) is not None:
        return found
    lines = read_label_lines(path)
    if (
        path.suffix.lower() in tables.SUFFIXES
        and len({name for _, name in lines}) == len(lines) > 2
    ):
        raise DassError(
            f"{path}: has no header that names a label and either a start and an end, or a frame"
        )
    return {"": by_frame(path, lines)}


def read_label_lines(path: Path) -> list[tuple[int, str]]:
    """(line number, label) for each frame."""
    text = read_text(path)
    lines = split_lines(text)
    if _RECOGNITION_HEADER in text.lower():
        lines = [(number, label) for number, line in lines for label in line.split()]
    lines = [(number, unquote(label)) for number, label in lines]
    # A header, with any title above it. A class of that name would have more than one frame.
    for index, (_, label) in enumerate(lines[:3]):
        if (
            label.casefold() in tables.LABEL_HEADINGS
            and sum(name == label for _, name in lines) == 1
        ):
            lines = lines[index + 1 :]
            break
    if not lines:
        raise DassError(f"{path}: has no labels")
    return lines


def class_of(span: Span, classes: ClassNames, path: Path) -> int:
    if (index := classes.find(span.label)) is None:
        similar = difflib.get_close_matches(span.label[:60], classes.names, 1, 0.5)
        raise DassError(
            f"{path}, {span.where}: the label {span.label[:60]!r} is not in {classes.source}"
            + (f", which has {similar[0]!r}" if similar else "")
        )
    return index


def resolve_labels(spans: Sequence[Span], classes: ClassNames, path: Path) -> NDArray[np.int64]:
    """A class for each frame of spans that leave no gap."""
    found = np.array([class_of(span, classes, path) for span in spans], dtype=np.int64)
    return found.repeat([int(span.end - span.start) for span in spans])
