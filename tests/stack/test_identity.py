"""Recordings are known by their content: on resume, in eval, and across a split."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from dass import DassError
from dass.data import DataSet, ReadOptions, check, features
from dass.training import evaluate_run, train
from tests.stack.lab import FEATURES, LABELS, place_of, table


def digest(root, **options):
    return DataSet(root, ReadOptions(**options)).videos["a"].stored.digest


def copy_video(data, old, new):
    shutil.copy(data / f"features/{old}.npy", data / f"features/{new}.npy")
    shutil.copy(data / f"groundTruth/{old}.txt", data / f"groundTruth/{new}.txt")


def change_last_value(path):
    values = np.load(path)
    values[-1, -1] += 0.5
    np.save(path, values)


def correct_a_label(path):
    first, *others = path.read_text().split()
    others[next(n for n, label in enumerate(others) if label != first)] = first
    path.write_text("\n".join([first, *others]))


def test_the_digest_depends_on_the_values_alone(lab):
    # Stored runs hold digests, so this value must never change.
    assert (expected := digest(lab)) == "75257cf3c377765e"
    np.savez(place_of(lab, "features/a.npz"), FEATURES.T.astype(">f8"))
    assert digest(lab) == digest(lab, fill_gaps=True) == expected
    place_of(lab, "features/a.csv").write_text(table(FEATURES.T.tolist()))
    (lab / "groundTruth/a.txt").write_text("\n".join(LABELS[:-2]))
    assert digest(lab) == expected


def test_one_pass_over_a_long_file_sees_any_change(lab, monkeypatch):
    monkeypatch.setattr(features, "_VALUES_AT_ONCE", 1)
    (lab / "groundTruth/a.txt").write_text("stir\n" * 40_000)
    values, digests, frames = np.zeros((3, 40_000), np.float32), set(), []
    for frame in (0, 20_001, 39_999):
        values[1, frame] = 1
        np.save(lab / "features/a.npy", values)
        digests.add(digest(lab))
    assert len(digests) == 3
    read = features.Features.read

    def counted(*arguments):
        frames.append((part := read(*arguments)).shape[1])
        return part

    monkeypatch.setattr(features.Features, "read", counted)
    digest(lab)
    assert sum(frames) == 40_100


def test_a_run_resumes_only_on_the_features_that_it_learned_from(config, data, run):
    np.save(path := data / "features/synthetic-02.npy", np.load(path).astype(float))
    change_last_value(data / "features/synthetic-06.npy")
    train(config, run, resume=True)
    change_last_value(path)
    with pytest.raises(DassError, match="other features, as in synthetic-02"):
        train(config, run, resume=True)


def test_eval_knows_the_videos_that_a_run_has_seen(config, data, tmp_path):
    train(replace(config, epochs=1, choose_epoch="validation"), run := tmp_path / "run")
    causes = []
    for number in range(1, 6):
        copy_video(data, f"synthetic-0{number}", "new")
        correct_a_label(data / "groundTruth/new.txt")
        (data / "splits/test.split2.bundle").write_text("new")
        with pytest.raises(DassError, match=f"under the name synthetic-0{number}") as error:
            evaluate_run(run, split=2)
        causes.append("was validated" in str(error.value))
    assert sum(causes) == 1

    change_last_value(data / "features/new.npy")
    assert evaluate_run(run, split=2).scores.videos == 1
    (data / "splits/test.split2.bundle").write_text("synthetic-01")
    change_last_value(data / "features/synthetic-01.npy")
    with pytest.raises(DassError, match="by its name and labels"):
        evaluate_run(run, split=2)
    copy_video(data, "synthetic-06", "synthetic-01")
    assert evaluate_run(run, split=2).scores == evaluate_run(run).scores


def test_copies_stay_on_one_side_of_a_split(config, data, tmp_path):
    copy_video(data, "synthetic-01", "synthetic-06")
    correct_a_label(data / "groundTruth/synthetic-06.txt")
    cause = "synthetic-06 is the same recording as the training video synthetic-01"
    assert cause in check(data).problems[0]
    with pytest.raises(DassError, match=cause):
        train(config, tmp_path / "run")
    shutil.rmtree(data / "splits")
    copy_video(data, "synthetic-02", "synthetic-03")
    tests = [fold.test for fold in DataSet(data, ReadOptions()).folds.values()]
    assert len(tests) == 4 and ["synthetic-01", "synthetic-06"] in tests
    assert ["synthetic-02", "synthetic-03"] in tests


def test_one_recording_repeated_is_only_a_trial(lab):
    checked = check(lab)
    assert not checked.problems and checked.folds == "by video, OF COPIES OF ONE RECORDING"
