"""Runs that earlier releases wrote. Never regenerate one: add a folder for each new format."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dass
from dass.files import write_atomically
from dass.training import TrainConfig, read_settings, train

FEATURES = np.sin(np.arange(36.0)).reshape(3, 12)
POSES = np.abs(np.sin(np.arange(72.0) ** 2)).reshape(12, 6).round(3)


def write_data(root, training_videos):
    (root / "features").mkdir(parents=True)
    for video in (*training_videos, "test"):
        np.save(root / f"features/{video}.npy", FEATURES)
        write_atomically(root / f"groundTruth/{video}.txt", "background\n" * 5 + "pour\n" * 7)
    write_atomically(root / "splits/train.split1.bundle", "\n".join(training_videos))
    write_atomically(root / "splits/test.split1.bundle", "test")
    write_atomically(root / "mapping.txt", "0 background\n1 pour\n")
    return root


@pytest.mark.parametrize(
    ("version", "videos"),
    [(1, ["train"]), *((version, ["train", "other"]) for version in (2, 3, 4, 5, 6, 7, 8))],
)
def test_a_stored_run_predicts_and_resumes(tmp_path, version, videos):
    run = shutil.copytree(Path(__file__).parent / f"stored_runs/format_{version}", tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text())
    predictor = dass.load(run)
    np.testing.assert_allclose(predictor.probabilities(FEATURES), expected["probabilities"], 1e-4)
    config = replace(
        predictor.record.config, data=str(write_data(tmp_path / "data", videos)), epochs=4
    )
    train(config, run, resume=True)
    losses = json.loads((run / "results.json").read_text())["losses"]
    np.testing.assert_allclose(losses, expected["losses_when_resumed"], 1e-4)


def test_an_earlier_run_goes_on_with_its_own_recipe_whatever_the_defaults_are_now(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "stored_runs/format_2", tmp_path / "run")
    stored = TrainConfig(**read_settings(run / "run.json"))
    assert (stored.swap, stored.average, stored.options["priors"]) == (0, False, False)
    data = str(write_data(tmp_path / "data", ["train", "other"]))
    config = TrainConfig(data, epochs=4, fps=15, subsample=2, choose_epoch="validation")
    train(config, run, resume=True)
    losses = json.loads((run / "results.json").read_text())["losses"]
    expected = json.loads((run / "expected.json").read_text())
    np.testing.assert_allclose(losses, expected["losses_when_resumed"], 1e-4)


def write_poses(root):
    header = "a x,a y,a likelihood,b x,b y,b likelihood"
    for number, video in enumerate(("one", "two")):
        rows = (",".join(map(str, row)) for row in np.roll(POSES, number, 0))
        write_atomically(root / f"features/{video}.csv", "\n".join([header, *rows]))
        labels = "dig,eat\n" + "0,-1\n" * 4 + "1,0\n" * 3 + "1,1\n" * 5
        write_atomically(root / f"labels/{video}.csv", labels)
    return root


def test_a_stored_run_on_poses_with_overlapping_classes(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "stored_runs/format_8_poses", tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text())
    np.testing.assert_allclose(dass.load(run).probabilities(POSES), expected["probabilities"], 1e-4)
    config = TrainConfig(str(write_poses(tmp_path / "data")), epochs=4, multi_label=True)
    train(config, run, resume=True)
    losses = json.loads((run / "results.json").read_text())["losses"]
    np.testing.assert_allclose(losses, expected["losses_when_resumed"], 1e-4)
