"""Folds by subject, videos that are labelled later, and trainings that start together."""

import json
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from dass import DassError, load
from dass.data import DataSet, ReadOptions, check, generated
from dass.data.subjects import subjects_in_names
from dass.files import write_atomically
from dass.training import TrainConfig, evaluate_run, train
from testing.models import SMALL
from tests.stack.conftest import assert_same_weights, snapshot


def add(root, *videos, action="walk"):
    for video in videos:
        write_atomically(root / f"labels/{video}.txt", "background\n" * 9 + f"{action}\n" * 11)
        (root / "features").mkdir(exist_ok=True)
        random = np.random.default_rng(zlib.crc32(video.encode()))
        np.save(root / f"features/{video}.npy", random.normal(size=(3, 20)))
    return root


def saved(root, **options):
    (data := DataSet(root, ReadOptions(**options))).save()
    return data


def homes(root):
    """The split that tests each video, from the lists on disk."""
    lists = {int(p.stem[-1]): p.read_text().split() for p in root.glob("splits/test.*")}
    return {name.removesuffix(".txt"): number for number, own in lists.items() for name in own}


@pytest.fixture
def people(tmp_path):
    return add(tmp_path / "data", *(f"exp{n:02}_user{n // 2}" for n in range(16)))


@pytest.mark.parametrize(
    "names",
    [
        "exp01_user01 exp02_User1 exp03_user02",
        "S1_Cheese_C1 S1_Tea_C1 S2_Tea_C1",
        "P03_cam01_P03_tea P03_webcam02_P03_milk P04_cam01_P04_tea",
        "sub-ctl01_ses-1 sub-ctl01_ses-2 sub-pat01_ses-1",
        "mouse3_day2 mouse3_day3 rat3_day2",
        "day1MouseA day2MouseA day1MouseB",
        "subject_7_s1 subject_7_s2 subject_8_s1",
        "s01_e01 s01_e02 s02_e01",
        "rgb-01-1 rgb-01-2 rgb-02-1",
        "Suturing_B001 Knot_Tying_B002 Suturing_C001",
    ],
)
def test_names_that_carry_a_subject(names):
    first, same, other = subjects_in_names(names.split()).values()
    assert first == same != other


@pytest.mark.parametrize(
    "names",
    ["ludb001 ludb002", "gy6or6_0808 gy6or6_0809", "clips1_30fps1 rate1_top1", "a_s3 b c"],
)
def test_names_that_carry_none(names):
    assert subjects_in_names(names.split()) is None


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("mouse1_day1 mouse1_day2", "the one subject mouse1"),
        ("user1_a user1_b user2_a pilot", "'pilot' has none"),
        ("S001C001P001 S001C001P002", "could mean p1 or s1"),
    ],
)
def test_unclear_names_are_asked_about(tmp_path, names, cause):
    with pytest.raises(DassError, match=f"{cause}.*--group-by video"):
        saved(add(tmp_path, *names.split()))
    assert saved(tmp_path, group_by="video").division.describe().startswith("by video")


def test_folds_and_hold_outs_keep_subjects_whole_and_say_so(dass, people, tmp_path):
    assert "SUBJECTS IN BOTH" in check(people, group_by="video").folds
    saved(people)
    assert len({(video[-1], number) for video, number in homes(people).items()}) == 8
    config = TrainConfig(str(people), options=SMALL, epochs=1, choose_epoch="validation")
    evaluation = train(config, run := tmp_path / "run")
    assert evaluation.title.endswith("folds by subject")
    record = load(run).record
    assert not {v[-1] for v in record.training_videos} & {v[-1] for v in record.validation_videos}
    assert json.loads((run / "results.json").read_text())["folds"] == "by subject"
    assert "by subject" in " ".join(dass("eval", run).out.split())
    with pytest.raises(DassError, match="made by subject, not by video"):
        saved(people, group_by="video")


@pytest.mark.parametrize("has_marker", [True, False])
def test_new_videos_are_placed_and_no_other_moves(people, has_marker):
    saved(people)
    before = homes(people)
    if not has_marker:
        (people / "splits/generated.json").unlink()
    add(people, "late_user3", "a_user9", "b_user9", action="ambling")
    for folder, ending in (("features", "npy"), ("labels", "txt")):
        shutil.copy(*(people / f"{folder}/{v}.{ending}" for v in ("exp00_user0", "copy_user10")))
    assert "will add these videos" in " ".join(check(people).notes) and homes(people) == before
    data, after = saved(people), homes(people)
    assert before.items() < after.items() and after["a_user9"] == after["b_user9"]
    assert after["late_user3"] == after["exp06_user3"]
    assert after["copy_user10"] == after["exp00_user0"]
    assert all(sorted(fold.train + fold.test) == sorted(after) for fold in data.folds.values())
    assert (people / "mapping.txt").read_text() == "0 background\n1 walk\n2 ambling\n"
    assert saved(people).folds == data.folds
    with pytest.raises(DassError, match=r"cannot be placed by subject.*'pilot' has none"):
        saved(add(people, "pilot"))


def test_a_table_of_subjects_places_new_videos_after_a_move(tmp_path):
    root = add(tmp_path / "data", *"abcd")
    (root / "who.csv").write_text("a,x\nb,y\nc,y\nd,z\ne,y\n")
    saved(root, group_by=str(root / "who.csv"))
    saved(root := add(root.rename(tmp_path / "moved"), "e"))
    assert homes(root)["e"] == homes(root)["b"]


@pytest.mark.parametrize("has_marker", [True, False])
def test_edited_splits_stay_as_they_are(people, has_marker):
    saved(people)
    if not has_marker:
        (people / "splits/generated.json").unlink()
    path = people / "splits/train.split2.bundle"
    path.write_text(path.read_text().split("\n", 1)[1])
    before = snapshot(add(people, "late_user3"))
    data = saved(people)
    assert "in no split: late_user3" in data.notes[0] and data.division.describe() == "supplied"
    assert snapshot(people) == before


def test_lists_that_match_by_chance_and_a_supplied_mapping_stay_too(people, tmp_path):
    saved(few := add(tmp_path / "few", *"abc"))
    (few / "splits/generated.json").unlink()
    assert "in no split: d" in saved(add(few, "d")).notes[0]
    (people / "mapping.txt").write_text("0 background\n1 walk\n")
    saved(people)
    with pytest.raises(DassError, match="'wlak' is not in"):
        saved(add(people, "late_user3", action="wlak"))


@pytest.mark.parametrize("files", [1, 4])
def test_an_interrupted_addition_is_finished(people, monkeypatch, files):
    saved(people)
    add(people, "late_user3", action="run")
    written = []

    def stopping(path, text):
        if len(written) == files:
            raise KeyboardInterrupt
        written.append(write_atomically(path, text))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generated, "write_atomically", stopping)
        saved(people)
    saved(people)
    assert "late_user3" in homes(people) and "run" in (people / "mapping.txt").read_text()
    assert check(people).folds == "by subject"


def test_a_resumed_run_keeps_the_videos_and_classes_that_it_began_with(people, tmp_path):
    config = TrainConfig(str(people), options=SMALL, epochs=2)
    whole = train(config, tmp_path / "whole")
    train(config, run := tmp_path / "run")
    late = [f"late_user{n}" for n in range(8)]
    add(people, *late, action="run")
    train(replace(config, epochs=1), tmp_path / "new")
    record = load(tmp_path / "new").record
    assert record.additions == late and record.classes[-1] == "run"
    assert set(late) & set(record.training_videos)
    resumed = train(config, run, resume=True)
    assert "labelled later" in resumed.notes[0]
    assert resumed.scores == whole.scores == evaluate_run(run).scores
    assert_same_weights(run, tmp_path / "whole")


def test_commands_that_start_together_agree(people):
    for _ in range(2):
        sets = [DataSet(people, ReadOptions(), [number]) for number in (1, 2, 3)]
        with ThreadPoolExecutor() as pool:
            assert sum(map(bool, pool.map(DataSet.save, sets))) == 1
        stored = DataSet(people, ReadOptions())
        assert all(own.folds.items() <= stored.folds.items() for own in sets)
        assert all(own.classes.names == stored.classes.names for own in sets)
        add(people, "late_user3", action="run")
    shutil.rmtree(people / "splits")
    other = DataSet(people, ReadOptions(folds=3))
    saved(people)
    with pytest.raises(DassError, match="has just written other splits"):
        other.save()
