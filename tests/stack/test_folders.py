"""Making a mapping and splits, and `dass check`."""

import json
import shutil

import numpy as np
import pytest

from dass import DassError
from dass.data import DataSet, ReadOptions
from tests.stack.conftest import snapshot
from tests.stack.lab import FEATURES, LABELS, table
from tests.stack.test_cli import QUICK


@pytest.fixture
def subjects(lab):
    """Seven subjects with one to three videos."""
    for path in list(lab.rglob("[ab].*")):
        path.unlink()
    for subject in range(7):
        for take in range(subject % 3 + 1):
            np.save(lab / f"features/take{take}_P{subject}.npy", FEATURES + 3 * subject + take)
            (lab / f"groundTruth/take{take}_P{subject}.txt").write_text("\n".join(LABELS))
    return lab


@pytest.mark.parametrize("from_table", [False, True])
def test_folds_test_each_video_once_and_keep_subjects_apart(subjects, tmp_path, from_table):
    videos = sorted(path.stem for path in (subjects / "features").iterdir())
    rows = [("Video", "Subject"), *((f"{video}.mp4", video[-2:]) for video in videos)]
    (tmp_path / "who.csv").write_text(table(rows, ";"))
    group_by = str(tmp_path / "who.csv") if from_table else r"_(P\d+)"
    data = DataSet(subjects, ReadOptions(folds=3, group_by=group_by))
    assert sorted(video for fold in data.folds.values() for video in fold.test) == videos
    assert sorted(len(fold.test) for fold in data.folds.values()) == [4, 4, 5]
    for train, test in data.folds.values():
        assert sorted(train + test) == videos
        assert not {video[-2:] for video in train} & {video[-2:] for video in test}
    data.save()
    assert DataSet(subjects, ReadOptions()).folds == data.folds


def test_splits_that_are_there_must_meet_what_is_asked(subjects):
    DataSet(subjects, ReadOptions(group_by="video")).save()
    with pytest.raises(DassError, match="has the same subject as the training video"):
        DataSet(subjects, ReadOptions(group_by=r"P\d"))
    with pytest.raises(DassError, match="has 5 splits, not 3"):
        DataSet(subjects, ReadOptions(folds=3))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"group_by": "S[0-9]"}, "finds no subject"),
        ({"group_by": "("}, "not a regular expression"),
        ({"group_by": "P.", "folds": 8}, "8 folds need at least 8 subjects"),
    ],
)
def test_folds_that_cannot_be_made(subjects, options, cause):
    with pytest.raises(DassError, match=cause):
        DataSet(subjects, ReadOptions(**options))


def test_a_made_mapping_holds_any_name_and_joins_spellings(lab):
    names = ["Stir", "a, b;", '"so"', "=1+1", "10", "9", "stir", "STIR ", "stir"]
    rows = [
        (f'"{name.replace(chr(34), 2 * chr(34))}"', 9 * n, 9 * n + 9)
        for n, name in enumerate(names)
    ]
    (lab / "groundTruth/a.txt").write_text(table([("label", "start_frame", "end_frame"), *rows]))
    data = DataSet(lab, ReadOptions())
    expected = ["background", '"so"', "9", "10", "=1+1", "a, b;", "cut tomato", "stir"]
    assert data.classes.names == expected
    data.save()
    assert DataSet(lab, ReadOptions()).classes.names == expected


def test_training_writes_them_only_once_all_is_checked(dass, subjects, tmp_path):
    before, flags = snapshot(subjects), ["--out", tmp_path / "run", *QUICK, "--group-by", r"P\d"]
    dass("train", subjects, *flags, "--option", "window=4").assert_error("window")
    assert dass("check", subjects).code == 0
    assert snapshot(subjects) == before
    assert "5 folds by subject" in dass("train", subjects, *flags).err
    assert (subjects / "mapping.txt").read_text() == "0 background\n1 cut tomato\n2 stir\n"
    assert dass("eval", tmp_path / "run").code == 0


def test_check_summarises_classes_and_lengths(dass, lab):
    summary = json.loads(dass("check", lab, "--json").out)
    assert summary["lengths"] == {"a": 100, "b": 100} and summary["problems"] == []
    expected = {"name": "cut tomato", "videos": 2, "segments": 4, "frames": 100}
    assert summary["classes"][1] == expected | {"median_segment": 25}
    assert "50.0%" in dass("check", lab).out


def test_check_lists_every_problem_at_once(dass, data):
    features, labels = data / "features", data / "groundTruth"
    np.save(features / "synthetic-01.npy", np.load(features / "synthetic-01.npy")[:, 9:] * np.nan)
    np.save(features / "synthetic-02.npy", np.load(features / "synthetic-02.npy")[1:])
    (features / "synthetic-03.npy").unlink()
    lines = (labels / "synthetic-04.txt").read_text().split()
    (labels / "synthetic-04.txt").write_text("\n".join(["[red]fry", "boil", *lines[2:]]))
    (features / "synthetic-05.npy").write_text("not an array")
    shutil.copy(data / "splits/train.split1.bundle", data / "splits/train.split2.bundle")
    (data / "splits/test.split2.bundle").write_text("synthetic-05\nsynthetic-99\n")
    result = dass("check", data)
    assert result.code == 1
    for cause in (
        "synthetic-01.npy: holds NaN",
        "synthetic-01.txt has",
        "the other videos have 10 channels",
        "synthetic-03.npy: no such file",
        "line 1: the label '[red]fry'",
        "line 2: the label 'boil'",
        "synthetic-05.npy: not a complete",
        "synthetic-05 is in the training list too",
        "synthetic-99.txt: no such file",
    ):
        assert cause in result.out
