"""What the default recipe does to the training videos, and to the weights."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import dass
import dass_kernels as dk
from dass import DassError
from dass.data.dataset import Video
from dass.data.feature_files import wrap_features
from dass.data.synthetic import CLASSES
from dass.inference.inputs import as_normalization, measure_channels
from dass.metrics.segments import segments
from dass.models.segmenter import Recipe
from dass.runs.record import SegmentationFolder
from dass.training import Monitor, TrainConfig, batches, train
from dass.training.augmentation import Augmenter, measure_classes, predictability
from dass.training.batches import Examples
from dass.training.trainer import Trainer
from dass_kernels import cpu

ORDERS = [[0, 1, 2, 1, 0], [0, 1, 2, 0], [0, 1, 2, 1, 0], [2, 1, 0]]


def examples_of(features_of, standardize=False):
    random, videos = np.random.default_rng(0), []
    for number, order in enumerate(ORDERS):
        labels = np.repeat(order, random.integers(10, 60, len(order)))
        x = np.asarray(features_of(number, labels), np.float32)
        videos.append(Video(str(number), wrap_features(x).for_width(len(x), None), labels))
    normalization = as_normalization(measure_channels(videos)) if standardize else {}
    return Examples(videos, len(x), normalization, torch.device("cpu"))


def traceable(number, labels):
    """Each frame holds its own class, video and place."""
    return [labels, np.full(len(labels), number), np.arange(len(labels))]


def separable(spread):
    random = np.random.default_rng(1)
    return lambda _, labels: 5 + np.eye(4)[labels].T + spread * random.normal(size=(4, len(labels)))


def test_versions_keep_each_frames_label_and_the_order_and_swap_only_like_for_like():
    examples = examples_of(traceable)
    augmenter = Augmenter(examples, 3, Recipe(swap=0.5, warp=0.5))
    donors, lengths = {video: set() for video in range(4)}, set()
    for epoch in range(30):
        versions = augmenter.epoch([0, epoch])
        for video, order in enumerate(ORDERS):
            features, labels = versions[video]
            assert torch.equal(features[0].long(), labels)
            assert [run.label for run in segments(labels.tolist())] == order
            assert versions.length(video) == len(labels) <= augmenter.max_frames
            donors[video] |= {(int(c), int(v)) for c, v in features[:2].T.tolist()}
        lengths.add(versions.length(3))
    assert len(lengths) > 10
    # The second video's 2 lies between 1 and 0, as no other does.
    assert {pair for pair in donors[1] if pair[0] == 2} == {(2, 1)}
    assert {video for label, video in donors[1] if label == 1} == {0, 1, 2}


def test_the_pace_stays_within_its_bounds():
    augmenter = Augmenter(examples_of(traceable), 3, Recipe(warp=0.5))
    places = torch.stack([augmenter.epoch([0, n])[3].features[2, :30] for n in range(40)])
    assert set(places.diff().unique().tolist()) == {0, 1, 2}
    assert places[:, -1].min() >= 29 / 1.65 - 1 and places[:, -1].max() <= 30 * 1.65


def test_videos_on_disk_give_the_versions_of_those_in_memory(monkeypatch):
    def version():
        examples = examples_of(separable(0.1), standardize=True)
        recipe = Recipe(swap=0.5, warp=0.5, class_noise=1.5)
        augmenter = Augmenter(examples, 3, recipe)
        assert augmenter.noise.strength > 0
        return bool(examples.resident), [augmenter.epoch([3, n])[0] for n in range(5)]

    resident, expected = version()
    monkeypatch.setattr(batches, "_MAX_RESIDENT_BYTES_ON_A_CPU", 0)
    still_resident, actual = version()
    assert resident and not still_resident
    torch.testing.assert_close(actual, expected)


def test_noise_comes_only_where_the_classes_separate_and_lies_along_their_means():
    recipe = Recipe(class_noise=1.5)
    assert Augmenter(examples_of(separable(2)), 5, recipe).noise.strength == 0
    examples = examples_of(separable(0.01))
    means, separability = measure_classes(examples, 5)
    assert separability == 1 and means.shape == (4, 3)
    before = examples[0].features.clone()
    augmenter = Augmenter(examples, 5, recipe)
    noises = [augmenter.epoch([0, epoch])[0].features - before for epoch in range(100)]
    assert torch.equal(examples[0].features, before)
    assert 20 < sum(not noise.any() for noise in noises) < 40
    noise = torch.cat([noise for noise in noises if noise.any()], 1)
    assert noise[:3].std() > 0.1 > 20 * noise[3].std()
    assert noise.diff().abs().median() < noise.std() / 10


def test_predictability_is_one_for_a_routine_and_none_for_a_random_order():
    assert predictability([[0, 1, 0, 2, 0, 3]] * 5) == 1
    random = np.random.default_rng(0)
    assert predictability((random.integers(1, 6, (50, 40)).cumsum(1) % 6).tolist()) < 0.05
    assert predictability([[0, 1, 0, 1], [1, 0], [0]]) <= 0
    assert predictability([[0], [0]]) == 0


def test_a_run_predicts_with_the_weighted_mean_of_its_steps(config, tmp_path, monkeypatch):
    trainers, steps = [], []
    prepare = Trainer.prepare
    monkeypatch.setattr(Trainer, "prepare", lambda t: (trainers.append(t), prepare(t)))

    class Watch(Monitor):
        def finished_step(self):
            steps.append(trainers[0].model.stage1.conv_out.bias.detach().cpu().clone())

    train(config, tmp_path / "run", monitor=Watch())
    shares = torch.tensor([float(np.prod(np.arange(n, n + 7))) for n in range(1, len(steps) + 1)])
    bias = dass.load(tmp_path / "run", "cpu").model.stage1.conv_out.bias
    torch.testing.assert_close(bias, shares / shares.sum() @ torch.stack(steps))
    last = SegmentationFolder(tmp_path / "run").read_checkpoint().model["stage1.conv_out.bias"]
    assert torch.equal(last, steps[-1]) and not torch.allclose(last, bias)


@pytest.mark.parametrize("setting", [{"swap": 1.5}, {"warp": np.nan}, {"class_noise": -1}])
def test_a_strength_out_of_range_is_refused(setting):
    with pytest.raises(DassError, match=next(iter(setting))):
        TrainConfig("", **setting)


@pytest.mark.parametrize("setting", ["swap", "warp", "class_noise", "crop", "warmup_epochs"])
def test_each_part_of_the_recipe_can_be_turned_off(config, data, tmp_path, setting):
    config = replace(config, adapt=False, crop=0.5)
    labels = np.repeat([0, 1, 0, 2, 3], 30)
    for video in dass.data.read_split(data, 1).train:
        np.save(video.path, np.eye(10)[labels].T)
        (data / f"groundTruth/{video.name}.txt").write_text(
            "".join(f"{CLASSES[n]}\n" for n in labels)
        )
    run = tmp_path / "run"
    train(config, run)
    train(replace(config, **{setting: 0}), tmp_path / "without")
    losses = [
        SegmentationFolder(path).read_results()["losses"] for path in (run, tmp_path / "without")
    ]
    assert losses[0] != losses[1]


def test_each_version_is_planned_once(config, tmp_path):
    with mock.patch.object(Augmenter, "plan", autospec=True, side_effect=Augmenter.plan) as plan:
        train(replace(config, batch_size=2), tmp_path / "run")
    videos = len(dass.load(tmp_path / "run").record.training_videos)
    assert plan.call_count == config.epochs * videos


@pytest.mark.parametrize("instructions", cpu.instruction_sets())
@pytest.mark.parametrize("orders", ["CCC", "FFF", "CFC"])
@pytest.mark.parametrize(
    ("channels", "count", "step"), [(1, 9, 1), (70, 300, 1), (19, 1, 2), (19, 90, 3)]
)
@pytest.mark.parametrize("scaled", [False, True])
def test_frames_are_gathered_in_one_pass_as_in_several(
    instructions, orders, channels, count, step, scaled
):
    random = np.random.default_rng(0)
    parts = [
        np.array(random.normal(size=(channels, 4 + step * frames)), np.float32, order=order)[
            :, 4::step
        ]
        for frames, order in zip((100, 1, 57), orders, strict=True)
    ]
    frames = np.sort(random.integers(158, size=count))
    scaling = {name: 1 + torch.rand(channels, 1) for name in ("mean", "deviation") if scaled}
    with dk.backend("reference"):
        expected = batches._gathered(parts, frames, scaling)
    with cpu.instruction_set(instructions):
        assert torch.equal(batches._gathered(parts, frames, scaling), expected)
