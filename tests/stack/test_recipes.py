"""Each model's own way of being trained."""

from dataclasses import replace

import pytest
import torch

import dass
from dass.models import MultiStageTCN, bcn, build
from dass.models.barriers import barrier_loss, barrier_targets
from dass.runs.optimizers import FlatAdam
from dass.runs.record import recipe_for, resolve_config
from dass.training import TrainConfig, train
from testing.models import SMALL_MODELS


def weights(run):
    return dass.load(run, "cpu").model.state_dict()


@pytest.mark.parametrize(
    ("name", "options", "epochs", "rate", "decay", "pretraining"),
    [
        ("dass-source", {}, 50, 5e-4, 0, 0),
        ("mstcn", {}, 50, 5e-4, 0, 0),
        ("mstcn2", {}, 100, 5e-4, 0, 0),
        ("asformer", {}, 120, 5e-4, 1e-5, 0),
        ("bcn", {}, 50, 1e-3, 0, 300),
        ("bcn", {"dataset": "gtea"}, 60, 5e-4, 0, 100),
    ],
)
def test_the_published_defaults(name, options, epochs, rate, decay, pretraining):
    config = resolve_config(TrainConfig("", model=name, options=options))
    assert (config.epochs, config.learning_rate) == (epochs, rate)
    assert (config.weight_decay, config.pretrain_epochs) == (decay, pretraining)
    assert not (config.standardize or config.average or config.warmup_epochs)
    assert not (config.swap or config.warp or config.class_noise or config.options.get("priors"))


def test_the_sources_configuration_has_a_name():
    torch.manual_seed(0)
    named = build("dass-source", 6, 4)
    torch.manual_seed(0)
    listed = MultiStageTCN(6, 4, ["local", "dilated", "dilated", "dilated"])
    x, outputs = torch.randn(1, 6, 200), []
    for model in (named, listed):
        torch.manual_seed(1)
        outputs.append(model(x).stages)
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_asformers_rate_halves_after_four_epochs_without_progress():
    recipe = recipe_for(TrainConfig("", model="asformer"))
    rates = [recipe.rates([3, 2] + [2] * stalled)[0] for stalled in (3, 4, 7, 8)]
    assert rates == [5e-4, 2.5e-4, 2.5e-4, 1.25e-4]


def test_bcns_barriers_thaw_and_then_its_rate_drops():
    recipe = recipe_for(TrainConfig("", model="bcn"))
    rates = [rate for done in (14, 15, 30) for rate in recipe.rates([1] * done)]
    assert rates == pytest.approx([1e-3, 0, 1e-3, 1e-4, 3e-4, 3e-5])


@pytest.fixture
def early_changes(monkeypatch):
    recipe = replace(bcn._RECIPES["50salads"], frozen_epochs=2, decay_after=3)
    monkeypatch.setitem(bcn._RECIPES, "50salads", recipe)


@pytest.mark.parametrize("name", ["mstcn2", "asformer", "asrf", "bcn", "edtcn", "diffact", "fact"])
def test_resuming_changes_nothing(data, tmp_path, early_changes, name):
    config = TrainConfig(str(data), model=name, options=SMALL_MODELS[name], epochs=4, batch_size=2)
    pretraining = {"pretrain_epochs": 2} if name == "bcn" else {}
    train(replace(config, **pretraining), tmp_path / "whole", device="cpu")
    train(replace(config, epochs=1, **pretraining), tmp_path / "parts", device="cpu")
    for epochs in (3, 4):
        train(replace(config, epochs=epochs), tmp_path / "parts", resume=True, device="cpu")
    torch.testing.assert_close(
        weights(tmp_path / "parts"), weights(tmp_path / "whole"), rtol=0, atol=0
    )


def test_bcns_barriers_are_pretrained_then_frozen_then_trained(data, tmp_path, early_changes):
    options = SMALL_MODELS["bcn"] | {"barrier_features": 32, "post_features": 32}
    config = TrainConfig(str(data), model="bcn", options=options, epochs=1, pretrain_epochs=60)
    train(replace(config, pretrain_epochs=0), tmp_path / "raw")
    states = []
    for epochs in (1, 2, 3):
        train(replace(config, epochs=epochs), tmp_path / "run", resume=True)
        states.append(weights(tmp_path / "run"))
    for key, changes in (
        ("barriers.conv_in.weight", [False, True]),
        ("post_processor.conv1.weight", [False, False]),
    ):
        assert [not torch.equal(states[0][key], state[key]) for state in states[1:]] == changes

    video = dass.data.read_split(data, 1).train[0]
    x, labels = torch.from_numpy(video.features())[None], torch.from_numpy(video.labels)

    def losses(run):
        model = dass.load(run, "cpu").model
        scores = model.barriers(x), model.post_processor(model.post_processor.resize(x))
        return torch.stack(
            [
                barrier_loss(s.sigmoid(), barrier_targets(labels, [0], s.shape[2], 0.05))
                for s in scores
            ]
        )

    assert (losses(tmp_path / "run") < 0.95 * losses(tmp_path / "raw")).all()


@pytest.mark.parametrize("name", ["asrf", "edtcn"])
def test_a_run_keeps_the_weights_of_its_loss(data, tmp_path, name):
    train(
        TrainConfig(str(data), model=name, options=SMALL_MODELS[name], epochs=1), tmp_path / "run"
    )
    assert weights(tmp_path / "run")["class_weight"].unique().numel() > 2


@pytest.mark.parametrize(("given", "steps"), [(None, 2), (1, 5)])
def test_the_batch_size_is_the_recipes_unless_it_is_given(
    data, tmp_path, monkeypatch, given, steps
):
    taken = []
    monkeypatch.setattr(FlatAdam, "step", lambda self: taken.append(1))
    options = SMALL_MODELS["diffact"]
    train(
        TrainConfig(str(data), model="diffact", options=options, epochs=1, batch_size=given),
        tmp_path / "run",
    )
    assert len(taken) == steps
