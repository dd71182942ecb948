"""Reads UCF101-24 and JHMDB in the folder layout of YOWO's authors."""

from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import scipy.io

from dass.data.readers.lines import split_lines
from dass.data.splits import Fold
from dass.errors import DassError
from dass.files import check_text_size, read_text, visible_files
from dass.tubes.boxes import Mark, Tube, tubes_of

IMAGES = "rgb-images"
_TUBES = "finalAnnots.mat"


class Layout:
    """A data set whose videos are named <class>/<video>. That class applies to all their boxes.

    In its files, frames, classes and pixels count from 1, and a box includes its last pixel.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        whole = root / "testlist_video.txt"
        test = _read_list(whole if whole.exists() else root / "testlist.txt")
        self.fold = Fold(_read_list(root / "trainlist.txt"), test)
        if both := set(self.fold.train) & set(test):
            raise DassError(f"{root / 'trainlist.txt'}: {min(both)} is in the test list too")
        files = [p for p in (root / _TUBES, root / "splitfiles" / _TUBES) if p.exists()]
        self.known = read_ucf_tubes(files[0]) if files else {}

    def video(self, name: str) -> Path:
        return self.root / IMAGES / name

    def tubes(self, name: str) -> list[Tube]:
        """Prefers finalAnnots.mat to the label files, because it tells people apart."""
        if name in self.known:
            return self.known[name]
        label = name.partition("/")[0]
        files = (
            p for p in visible_files(self.root / "labels" / name) if p.suffix.lower() == ".txt"
        )
        frames = [_read_frame(path, label) for path in files]
        # JHMDB shows one person, so its boxes form one track even where they do not overlap.
        track = 1 if all(len(marks) <= 1 for marks in frames) else None
        return tubes_of(mark._replace(track=track) for marks in frames for mark in marks)


def _read_list(path: Path) -> list[str]:
    names: dict[str, None] = {}
    for number, text in split_lines(read_text(path)):
        parts = PurePosixPath(text.replace("\\", "/")).parts
        parts = parts[1:] if parts[:1] in (("labels",), (IMAGES,)) else parts
        if len(parts) not in (2, 3) or {"..", "/"} & set(parts):
            raise DassError(f"{path}, line {number}: expected <class>/<video>, not {text[:60]!r}")
        names["/".join(parts[:2])] = None
    if not names:
        raise DassError(f"{path}: lists no videos")
    return list(names)


def _read_frame(path: Path, label: str) -> list[Mark]:
    if not path.stem.isdecimal() or not int(path.stem):
        raise DassError(f"{path}: its name must be a frame's number, from 1")
    marks = []
    for number, text in split_lines(read_text(path)):
        try:
            _, x1, y1, x2, y2 = map(float, text.replace(",", " ").split())
            if not (x1 <= x2 < np.inf and y1 <= y2 < np.inf):
                raise ValueError
        except ValueError:
            raise DassError(
                f"{path}, line {number}: expected 'class x1 y1 x2 y2', not {text[:60]!r}"
            ) from None
        marks.append(Mark(int(path.stem) - 1, label, (x1 - 1, y1 - 1, x2, y2)))
    return marks


def read_ucf_tubes(path: Path) -> dict[str, list[Tube]]:
    check_text_size(path)
    try:
        videos = np.atleast_1d(scipy.io.loadmat(path, simplify_cells=True)["annot"])
        return {
            video["name"]: [_tube(own, video["name"]) for own in np.atleast_1d(video["tubes"])]
            for video in videos
        }
    except Exception as error:
        # A damaged file can make SciPy raise nearly anything.
        raise DassError(f"{path}: damaged, or not the tubes of UCF101-24") from error


def _tube(stored: dict[str, Any], video: str) -> Tube:
    # x + w is the last pixel. Convert first: most boxes are uint8, in which that sum overflows.
    boxes = np.array(stored["boxes"], float).reshape(int(stored["ef"]) - int(stored["sf"]) + 1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes[:, :2] -= 1
    return Tube(video.partition("/")[0], int(stored["sf"]) - 1, boxes, np.ones(len(boxes)))
