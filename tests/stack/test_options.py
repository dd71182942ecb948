"""Configuration files, batching, subsampling, logs and the choice of the epoch."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dass import DassError, load
from dass.runs.record import SegmentationFolder
from dass.training import evaluate_run, train
from dass.training.batches import group_by_length
from testing.models import without_dropout
from tests.stack.conftest import assert_same_weights, weights


def stored_config(run):
    return json.loads((run / "run.json").read_text())["config"]


def test_flags_override_a_file_and_a_run_repeats_from_its_record(dass, data, tmp_path):
    text = 'data = "data"\nepochs = 9\nlearning-rate = 1\nstandardize = true\n'
    (tmp_path / "my.toml").write_text(text + "[options]\nn_stages = 1\nn_layers = 5\n")
    flags = ["--epochs", 1, "--learning-rate", 0.01, "--option", "n_layers=3", "--no-standardize"]
    assert (
        dass("train", "--config", tmp_path / "my.toml", "--out", tmp_path / "a", *flags).code == 0
    )
    config = stored_config(tmp_path / "a")
    assert (config["data"], config["epochs"], config["standardize"]) == (str(data), 1, False)
    assert (config["options"]["n_stages"], config["options"]["n_layers"]) == (1, 3)
    assert dass("train", "--config", tmp_path / "a/run.json", "--out", tmp_path / "b").code == 0
    assert_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epoch = 3", "epoch is not one of the settings; did you mean epochs?"),
        ('epochs = "3"', "epochs should be a valid integer"),
        ("standardize = 1", "standardize should be a valid boolean"),
        ('background = "SIL"', "background should be a valid list"),
        ("epochs = ", "Invalid value"),
        ("[variants.a]\nepochs = 1", "for dass study"),
    ],
)
def test_a_bad_setting_is_named(dass, data, tmp_path, text, cause):
    (tmp_path / "my.toml").write_text(text)
    result = dass("train", data, "--config", tmp_path / "my.toml", "--out", tmp_path / "run")
    result.assert_error("my.toml", cause)


def test_batches_hold_like_lengths_and_change_between_epochs():
    lengths = np.random.default_rng(0).integers(100, 10_000, 203)
    first, second = (
        group_by_length(len(lengths), lengths.item, 4, np.random.default_rng(n)) for n in (1, 2)
    )
    assert sorted(index for group in first for index in group) == list(range(203))
    # Random batches would hold 1.6 times the real frames.
    assert sum(len(group) * lengths[group].max() for group in first) < 1.1 * lengths.sum()
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 5


@pytest.mark.parametrize("model", ["dass", "bcn"])
def test_accumulated_batches_train_as_one_batch_does(config, tmp_path, model):
    config = replace(config, model=model, options=without_dropout(model), pretrain_epochs=0)
    train(replace(config, batch_size=4), tmp_path / "whole")
    train(replace(config, batch_size=2, accumulate=2), tmp_path / "parts")
    # One step moves a weight by about 5e-4.
    whole, parts = weights(tmp_path / "whole"), weights(tmp_path / "parts")
    torch.testing.assert_close(parts, whole, rtol=0, atol=5e-5)
    with pytest.raises(DassError, match="× processes 2; it was 4"):
        train(replace(config, batch_size=2), tmp_path / "whole", resume=True)


def test_subsampling_trains_on_every_third_frame_and_answers_for_all(config, data, tmp_path):
    evaluation = train(replace(config, subsample=3), tmp_path / "run")
    features = np.load(data / "features/synthetic-06.npy")
    assert len(evaluation.predictions["synthetic-06"]) == features.shape[1]
    for path in (data / "features").iterdir():
        np.save(path, np.load(path)[:, ::3])
    for path in (data / "groundTruth").iterdir():
        path.write_text("\n".join(path.read_text().split()[::3]))
    train(config, tmp_path / "cut")
    assert_same_weights(tmp_path / "run", tmp_path / "cut")
    expected = load(tmp_path / "cut").probabilities(features[:, :100:3]).repeat(3, 1)[:, :100]
    np.testing.assert_array_equal(load(tmp_path / "run").probabilities(features[:, :100]), expected)


@pytest.fixture
def jumpy(config):
    """At this rate the scores go up and down."""
    return replace(config, epochs=7, learning_rate=0.05, seed=1)


def test_validation_chooses_the_best_epoch_without_training_on_its_videos(jumpy, data, tmp_path):
    config = replace(jumpy, choose_epoch="validation")
    evaluation = train(config, tmp_path / "run")
    folder = SegmentationFolder(tmp_path / "run")
    sums = [sum(scores.values()) for scores in folder.read_results()["epoch_scores"]]
    assert evaluation.epoch == np.argmax(sums) + 1 < config.epochs
    assert "validation" in evaluation.title and evaluate_run(folder.path).title == evaluation.title

    train(replace(config, epochs=3), tmp_path / "resumed")
    train(config, tmp_path / "resumed", resume=True)
    assert_same_weights(tmp_path / "run", tmp_path / "resumed")

    # Scoring each epoch has changed nothing: a plain run to that epoch gives the same weights.
    record = folder.read_record()
    (held_out,) = record.validation_videos
    (data / "splits/train.split1.bundle").write_text("\n".join(record.training_videos))
    train(replace(jumpy, epochs=evaluation.epoch), tmp_path / "plain")
    assert_same_weights(tmp_path / "run", tmp_path / "plain")
    (data / "splits/test.split2.bundle").write_text(held_out)
    with pytest.raises(DassError, match="validated on this video"):
        evaluate_run(folder.path, split=2)


def test_a_choice_on_the_test_videos_is_labelled(dass, jumpy, tmp_path):
    evaluation = train(replace(jumpy, choose_epoch="test"), tmp_path / "run")
    results = SegmentationFolder(tmp_path / "run").read_results()
    best = max(results["epoch_scores"], key=lambda scores: sum(scores.values()))
    assert evaluation.scores.headline() == best and results["epoch_choice"] == "test"
    assert "CHOSEN ON THE TEST" in dass("eval", tmp_path / "run").out


def test_tensorboard_has_each_epoch_once_after_a_resume(config, tmp_path):
    config = replace(config, choose_epoch="validation")
    train(replace(config, epochs=2), tmp_path / "run")
    train(config, tmp_path / "run", resume=True)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    losses = SegmentationFolder(tmp_path / "run").read_results()["losses"]
    assert [event.step for event in events.Scalars("validation/edit")] == [1, 2, 3]
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses)
