"""--init, --split all, and one long recording that is split in time."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from dass import DassError
from dass.data import DataSet, ReadOptions, write_synthetic_data
from dass.models import MODELS
from dass.training import TrainConfig, evaluate_run, load, train
from tests.stack.conftest import assert_same_weights, snapshot


@pytest.fixture
def other(tmp_path):
    """New recordings, whose classes come in another order. "put" is now "place"."""
    write_synthetic_data(root := tmp_path / "other", videos=4, channels=10, actions=5, seed=1)
    for path in (root / "groundTruth").iterdir():
        path.write_text(path.read_text().replace("put", "place"))
    names = ["place", "close", "stir", "pour", "extra", "open", "take", "background"]
    (root / "mapping.txt").write_text("".join(f"{n} {name}\n" for n, name in enumerate(names)))
    return root


@pytest.mark.parametrize("model", MODELS)
def test_fine_tuning_starts_from_the_weights_of_the_same_names(data, other, tmp_path, model):
    pretraining = 0 if model == "bcn" else None
    first = TrainConfig(str(data), model=model, epochs=1, subsample=2, pretrain_epochs=pretraining)
    train(first, tmp_path / "a")
    settings = dict(epochs=1, learning_rate=1e-12, pretrain_epochs=pretraining)
    train(TrainConfig(str(other), init=str(tmp_path / "a"), **settings), tmp_path / "b")
    before, after = load(tmp_path / "a"), load(tmp_path / "b")
    assert (after.record.config.model, after.record.subsample) == (model, 2)
    torch.testing.assert_close(after.normalization, before.normalization)
    old, new, by_class = dict(before.model.named_parameters()), after.model.state_dict(), 0
    for key, value in old.items():
        axes = [axis for axis, size in enumerate(value.shape) if size != new[key].shape[axis]]
        if not axes:
            torch.testing.assert_close(new[key], value)
        for axis, name in ((axis, name) for axis in axes for name in ("background", "stir")):
            now = new[key].select(axis, after.classes.index(name))
            torch.testing.assert_close(now, value.select(axis, before.classes.index(name)))
            by_class += 1
    # FACT's logits are the last channels of its features, and have no layer of their own.
    assert by_class or model == "fact"


def test_a_fine_tuned_run_resumes_without_its_start_and_remembers_its_videos(
    run, data, other, tmp_path
):
    config = TrainConfig(str(other), init=str(run), epochs=3)
    train(config, tmp_path / "whole")
    train(TrainConfig(str(other), init=str(run), epochs=1), tmp_path / "parts")
    shutil.rmtree(run)
    train(config, tmp_path / "parts", resume=True)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    with pytest.raises(DassError, match="started from a run that was trained on this video"):
        evaluate_run(tmp_path / "parts", data=data, split="all")


def test_what_cannot_be_fine_tuned(dass, run, data, tmp_path):
    before, start = snapshot(run), ("train", data, "--init", run, "--out")
    dass(*start, run, "--overwrite").assert_error("is the run that --init starts from")
    dass(*start, tmp_path / "b", "--model", "asrf").assert_error("has model dass")
    dass(*start, tmp_path / "b", "--option", "n_features=9").assert_error("do not fit")
    write_synthetic_data(tmp_path / "wide", videos=3, channels=11, seed=3)
    dass("train", tmp_path / "wide", *start[2:], tmp_path / "b").assert_error("has 11 channels")
    assert snapshot(run) == before and not (tmp_path / "b").exists()


@pytest.mark.parametrize("has_splits", [True, False])
def test_split_all_trains_on_everything_and_cannot_be_tested_on_it(
    dass, data, other, tmp_path, has_splits
):
    if not has_splits:
        shutil.rmtree(data / "splits")
    run, short = tmp_path / "run", ("--epochs", 1)
    assert dass("train", data, "--split", "all", "--out", run, *short).code == 0
    assert len(load(run).record.training_videos) == 6 and (data / "splits").exists() == has_splits
    assert json.loads((run / "results.json").read_text())["test_videos"] == []
    assert dass("train", data, "--split", "all", "--out", run, "--epochs", 2, "--resume").code == 0
    dass("eval", run).assert_error("trained on all")
    dass("eval", run, "--data", data, "--split", 1).assert_error("was trained on this video")
    dass("train", data, "--init", run, "--out", tmp_path / "b").assert_error("was trained on this")
    write_synthetic_data(tmp_path / "new", videos=3, channels=10, seed=5)
    assert evaluate_run(run, data=tmp_path / "new").scores.videos == 3


def test_split_all_takes_in_videos_and_classes_that_were_labelled_later(
    config, data, other, tmp_path
):
    shutil.rmtree(data / "splits")
    (data / "mapping.txt").unlink()
    train(config, tmp_path / "a")
    shutil.copy(other / "features/synthetic-01.npy", data / "features/new.npy")
    frames = np.load(data / "features/new.npy").shape[1]
    (data / "groundTruth/new.txt").write_text("dance\n" * frames)
    train(replace(config, split="all"), tmp_path / "b")
    record = load(tmp_path / "b").record
    assert "new" in record.training_videos and record.classes[-1] == "dance"


@pytest.fixture
def single(tmp_path):
    write_synthetic_data(root := tmp_path / "single", videos=1, channels=10, actions=30)
    shutil.rmtree(root / "splits")
    return root


def test_one_recording_is_cut_into_consecutive_parts(single):
    data, whole = (
        DataSet(single, ReadOptions(folds=3)),
        np.load(single / "features/synthetic-01.npy"),
    )
    parts = list(data.videos.values())
    np.testing.assert_array_equal(np.concatenate([own.features() for own in parts], 1), whole)
    np.testing.assert_array_equal(parts[1].every(4).features(), parts[1].features()[:, ::4])
    names = [data.classes.names[k] for own in parts for k in own.labels]
    assert names == (single / "groundTruth/synthetic-01.txt").read_text().split()
    assert data.split(2).test == parts[1:2] and len(data.split(2).train) == 2


def test_parts_share_the_known_frames(single):
    lines = (path := single / "groundTruth/synthetic-01.txt").read_text().split()
    path.write_text("\n".join(lines[:500] + ["?"] * (len(lines) - 500)))
    parts = DataSet(single, ReadOptions()).videos.values()
    assert [(own.labels >= 0).sum() for own in parts] == [100] * 5


def test_a_run_in_time_is_never_tested_on_its_own_frames(config, single, tmp_path):
    result = train(replace(config, data=str(single), split=2), run := tmp_path / "run")
    assert list(result.truths) == ["synthetic-01_part2of5"] and "by time" in result.title
    assert evaluate_run(run).scores == result.scores and not (single / "splits").exists()
    for options in ({"split": 1}, {"split": "all"}, {"folds": 4}):
        with pytest.raises(DassError, match="was trained on this video"):
            evaluate_run(run, **options)
