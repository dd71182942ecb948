"""The recipe that `dass` chooses from its training data."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import dass as package
from dass.data.dataset import DataSet
from dass.runs.processes import ProcessGroup
from dass.study import run_study
from dass.training import TrainConfig, train
from dass.training.planning import plan_run
from dass.training.trainer import Trainer
from testing.models import SMALL
from tests.stack.conftest import assert_same_weights


def write(root, lengths, videos=6, channels=4, copies=1, noise=0.5):
    """Three classes in turn, of `lengths(random)` frames. Each channel is there `copies` times."""
    random = np.random.default_rng(0)
    for folder in ("features", "groundTruth"):
        (root / folder).mkdir(parents=True)
    for video in range(videos):
        labels = np.repeat(np.arange(12) % 3, [lengths(random) for _ in range(12)])
        x = np.eye(channels)[labels].T + noise * random.normal(size=(channels, len(labels)))
        x = x.repeat(copies, 0) + 0.05 * random.normal(size=(channels * copies, len(labels)))
        np.save(root / f"features/v{video}.npy", x.astype(np.float32))
        (root / f"groundTruth/v{video}.txt").write_text("".join(f"c{n}\n" for n in labels))
    return TrainConfig(str(root))


def varied(random):
    return int(random.integers(10, 90))


def planned(config):
    return plan_run(config, DataSet(config.data, config.reading()))


def chosen(config):
    return {name: value for name, (value, _) in planned(config)[0].chosen().items()}


@pytest.mark.parametrize(("copies", "rate"), [(1, 0.0), (16, 0.5)])
def test_input_dropout_needs_channels_that_repeat_one_another(tmp_path, copies, rate):
    assert chosen(write(tmp_path, varied, copies=copies))["input_dropout"] == rate


def test_there_is_none_if_the_classes_show_only_in_differences_between_channels(tmp_path):
    config = write(tmp_path, varied, copies=16)
    for path in (tmp_path / "features").iterdir():
        x = np.load(path)
        np.save(path, x + 10 * np.random.default_rng(1).normal(size=x.shape[1]))
    assert chosen(config)["input_dropout"] == 0


@pytest.mark.parametrize(
    ("lengths", "warp", "crop"),
    [
        (varied, 0.5, 0.4),
        (lambda random: int(random.integers(48, 53)), 0, 0.4),
        (lambda random: int(random.integers(1, 5)), 0, 0),
    ],
    ids=["varied", "stereotyped", "a few frames"],
)
def test_augmentation_follows_the_segments(tmp_path, lengths, warp, crop):
    choices = chosen(write(tmp_path, lengths))
    assert (choices["warp"], choices["swap"], choices["crop"]) == (warp, warp, crop)


def test_long_segments_are_subsampled_unless_one_class_is_brief(tmp_path):
    config = write(tmp_path, lambda random: 300)
    assert chosen(config)["subsample"] == 3
    assert chosen(replace(config, options={"causal": True}))["subsample"] == 1
    for path in (tmp_path / "groundTruth").iterdir():
        path.write_text("fall\n" * 8 + "".join(path.read_text().splitlines(True)[8:]))
    assert chosen(config)["subsample"] == 1


def test_many_videos_get_fewer_epochs(tmp_path):
    config = write(tmp_path, lambda random: 20, videos=100)
    assert (chosen(config)["epochs"], chosen(replace(config, batch_size=4))["epochs"]) == (40, 80)


def test_the_test_videos_play_no_part(tmp_path):
    config = write(tmp_path, varied, copies=16)
    record, videos = planned(config)
    for video in videos.test:
        np.save(video.path, np.random.default_rng(0).normal(size=video.features().shape))
    assert planned(config)[0].chosen() == record.chosen()


def test_what_is_given_wins_and_other_models_choose_nothing(config):
    given = replace(config, warp=0.1, subsample=2, options={"sparse": True, "input_dropout": 0.3})
    record = planned(given)[0]
    assert (record.config.warp, record.config.subsample, record.config.epochs) == (0.1, 2, 3)
    assert [record.config.options[name] for name in ("first_dilation", "input_dropout")] == [4, 0.3]
    assert record.choices.keys() == {"swap", "class_noise", "crop"}
    assert not chosen(replace(config, model="mstcn"))
    fixed = planned(replace(config, adapt=False, epochs=None))[0].config
    assert (fixed.epochs, fixed.crop, fixed.options["first_dilation"]) == (50, 0, 4)


def test_a_run_prints_and_stores_its_choices_and_keeps_them_on_resume(dass, data, tmp_path):
    options = [part for pair in SMALL.items() for part in ("--option", "{}={}".format(*pair))]
    result = dass("train", data, *options, "--epochs", 1, "--out", tmp_path / "run")
    assert "subsample=1, because brief segments last" in result.err
    stored = json.loads((tmp_path / "run/run.json").read_text())
    assert stored["config"]["crop"] == 0.4 and "shorter" in stored["choices"]["crop"]
    config = TrainConfig(str(data), options=SMALL, epochs=2)
    train(config, tmp_path / "run", resume=True), train(config, tmp_path / "whole")
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_crops_are_stretches_of_every_size_and_place(tmp_path):
    config = replace(write(tmp_path, lambda random: 20, videos=2), crop=0.5)
    trainer = Trainer(*planned(config), ProcessGroup(torch.device("cpu")))
    trainer.prepare()
    crops = [trainer.augmenter.epoch([n]).plan(0).frames for n in range(200)]
    assert all((np.diff(frames) == 1).all() for frames in crops)
    assert 80 < sum(len(frames) == 240 for frames in crops) < 120
    assert 60 <= min(map(len, crops)) < 70
    assert len({frames[0] for frames in crops}) > 30


def test_a_study_keeps_a_row_whose_splits_chose_differently(tmp_path):
    config = replace(write(tmp_path / "data", varied, videos=4), options=SMALL, epochs=1, folds=2)
    for name in planned(config)[0].training_videos:
        np.save(tmp_path / f"data/features/{name}.npy", np.ones((4, 60)) + np.arange(60) // 20)
        (tmp_path / f"data/groundTruth/{name}.txt").write_text(
            "c0\n" * 20 + "c1\n" * 20 + "c2\n" * 20
        )
    options = {"seeds": 1, "jobs": 1}
    run_study({"dass": config}, tmp_path / "study", **options)
    runs = sorted((tmp_path / "study/runs/dass").glob("*/*"))
    assert len({package.load(run).record.config.warp for run in runs}) == 2
    summary = run_study({"mstcn": replace(config, model="mstcn")}, tmp_path / "study", **options)
    assert [model.name for model in summary.models] == ["dass", "mstcn"]
