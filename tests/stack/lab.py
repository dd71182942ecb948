"""A tiny data set as a lab would have it: no mapping, no splits, and files of any kind."""

import numpy as np
import pytest

from dass import DassError
from dass.data import DataSet, ReadOptions

FPS = 10
SEGMENTS = [("cut tomato", 20, 55), ("stir", 55, 70), ("cut tomato", 80, 95)]
LABELS = ["background"] * 100
for label, start, end in SEGMENTS:
    LABELS[start:end] = [label] * (end - start)
# Exact in float16, and never whole.
FEATURES = ((np.arange(300).reshape(3, 100) * 7 % 101) / 4 - 9.125).astype(np.float32)


def write_lab(root):
    """Videos a and b. A test replaces one of a's files."""
    for folder in ("features", "groundTruth"):
        (root / folder).mkdir(parents=True)
    for video in "ab":
        np.save(root / f"features/{video}.npy", FEATURES)
        (root / f"groundTruth/{video}.txt").write_text("\n".join(LABELS))
    return root


def place_of(root, name):
    """Removes the file of video a that is in that folder."""
    for old in (root / name).parent.glob("a.*"):
        old.unlink()
    return root / name


def table(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def assert_reads_right(root, **options):
    data = DataSet(root, ReadOptions(**options))
    assert data.classes.names == ["background", "cut tomato", "stir"]
    assert list(data.folder.videos) == ["a", "b"]
    for video in data.videos.values():
        assert [data.classes.names[label] for label in video.labels] == LABELS
        np.testing.assert_array_equal(video.features(), FEATURES)
    return data


def assert_refused(root, *words, **options):
    with pytest.raises(DassError) as error:
        DataSet(root, ReadOptions(**options))
    assert "\n" not in str(error.value)
    for word in words:
        assert word in str(error.value)
