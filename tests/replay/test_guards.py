"""A change to anything that the function reads is never replayed with the old value."""

import argparse
import contextlib
import dataclasses
import functools
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import dass_kernels as dk
from dass_kernels.replay import replayed as deciding
from testing.hosts import attending
from testing.targets import tf32
from tests.replay.checks import (
    CHANNELS,
    CLASSES,
    Net,
    assert_follows,
    assert_replays,
    outcome,
    recorded,
    video,
)

pytestmark = pytest.mark.filterwarnings("error::dass_kernels.ReplayWarning")

WEIGHT = 1.0
loss = None


def helper():
    return WEIGHT


class Base:
    constant = 1.0

    def factor(self):
        return self.constant


class Holder(Base):
    def __init__(self, model):
        self.model, self.options = model, {"weights": [1.0, argparse.Namespace(alpha=1.0)]}

    @property
    def alpha(self):
        return self.options["weights"][1].alpha

    @torch.autocast("cpu", enabled=False)
    def __call__(self, x):
        return self.model(x) * self.alpha * self.factor() * getattr(self, "extra", 1)


@dataclasses.dataclass(slots=True)
class Slotted:
    beta: float = 1.0


class Weights(list):
    pass


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * WEIGHT


def everything(model, device):
    """A function that reads a value in each way, and the objects that hold the values."""
    cell, holder, slotted, array = 1.0, Holder(model), Slotted(), np.ones(2)
    settings = types.ModuleType("settings")
    settings.gamma, settings.table = 1.0, torch.ones((), device=device)
    criterion = nn.CrossEntropyLoss(torch.ones(CLASSES, device=device), reduction="none")
    weights = Weights([1.0] * 100)
    weights.total = 1.0

    def times(x, by, default=1.0):
        return x * by * default

    scale = functools.partial(times, by=1.0)

    def set_cell(value):
        nonlocal cell
        cell = value

    def function(x, labels):
        factor = cell * helper() * slotted.beta * float(array[0]) * settings.gamma * weights[70]
        factor *= weights.total * getattr(settings, "late", 1)
        return criterion(scale(Scaled.apply(holder(x))), labels).mean() * factor * settings.table

    return types.SimpleNamespace(**locals())


THIS = sys.modules[__name__]
CHANGES = {
    "global": lambda s, patch: patch.setattr(THIS, "WEIGHT", 2.0),
    "global function": lambda s, patch: patch.setattr(THIS, "helper", lambda: 2.0),
    "cell": lambda s, _: s.set_cell(2.0),
    "property": lambda s, _: setattr(s.holder.options["weights"][1], "alpha", 2.0),
    "inherited constant": lambda s, patch: patch.setattr(Base, "constant", 2.0),
    "shadowed constant": lambda s, _: setattr(s.holder, "constant", 2.0),
    "method": lambda s, patch: patch.setattr(Base, "factor", lambda self: 2.0),
    "shadowed method": lambda s, _: setattr(s.holder, "factor", lambda: 2.0),
    "new attribute": lambda s, _: setattr(s.holder, "extra", 2.0),
    "slot": lambda s, _: setattr(s.slotted, "beta", 2.0),
    "array": lambda s, _: s.array.fill(2.0),
    "long list": lambda s, _: s.weights.__setitem__(70, 2.0),
    "list's attribute": lambda s, _: setattr(s.weights, "total", 2.0),
    "new global": lambda s, patch: patch.setattr(THIS, "float", lambda x: 2.0, raising=False),
    "new setting": lambda s, _: setattr(s.settings, "late", 2.0),
    "Python module": lambda s, _: setattr(s.settings, "gamma", 2.0),
    "partial": lambda s, _: s.scale.keywords.update(by=2.0),
    "default": lambda s, _: setattr(s.times, "__defaults__", (2.0,)),
    "replaced tensor": lambda s, _: setattr(s.settings, "table", s.settings.table * 2),
    "tensor in place": lambda s, _: s.settings.table.mul_(2),
    "loss module": lambda s, _: setattr(s.criterion, "label_smoothing", 0.3),
    "module attribute": lambda s, _: setattr(s.model, "gain", 2.0),
    "module method": lambda s, _: setattr(s.model, "scaled", lambda y: 2 * y),
    "dropout rate": lambda s, _: setattr(s.model.body[3], "p", 0.6),
    "one child's mode": lambda s, _: s.model.body[3].eval(),
    "replaced child": lambda s, _: s.model.body.__setitem__(2, nn.Tanh()),
    "added child": lambda s, _: s.model.body.append(nn.Tanh()),
    "replaced parameter": lambda s, _: setattr(
        s.model.head, "weight", nn.Parameter(s.model.head.weight * 2)
    ),
    "moved parameter": lambda s, _: setattr(s.model.head.weight, "data", s.model.head.weight * 2),
    "frozen parameter": lambda s, _: s.model.head.requires_grad_(False),
    "parametrisation": lambda s, _: nn.utils.parametrizations.weight_norm(s.model.head),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_value_is_not_frozen(device, change, monkeypatch):
    model, batch = Net().to(device), video(device)
    state = everything(model, device)
    replayed = recorded(state.function, model, *batch)
    before = outcome(replayed, model, *batch)
    CHANGES[change](state, monkeypatch)
    after = assert_replays(replayed, model, *batch)
    with pytest.raises((AssertionError, TypeError, ValueError)):
        torch.testing.assert_close(after, before)


def test_plain_arguments_count_by_value_and_objects_by_their_attributes(device):
    model, (x, _), options = Net().to(device), video(device), Slotted()
    replayed = dk.replay(lambda x, by, options: model(x) * by * options.beta, model)
    for by in (1, 2.5, 1):
        assert_replays(replayed, model, x, by, options=options)
    assert replayed.recordings == 2
    options.beta = 3.0
    assert_replays(replayed, model, x, 1, options=options)
    assert_replays(replayed, model, x, 1, options=Slotted(4.0))


@pytest.mark.parametrize(
    "mode",
    [
        lambda device: torch.no_grad(),
        lambda device: torch.inference_mode(),
        lambda device: torch.autocast(device, torch.bfloat16),
        lambda device: tf32(False),
        lambda device: dk.backend("reference"),
    ],
)
def test_each_mode_has_its_own_recording(device, mode):
    model, (x, _) = Net().to(device), video(device)
    replayed = dk.replay(model, model)
    for context in (contextlib.nullcontext(), mode(device), contextlib.nullcontext()):
        with context:
            for _ in range(3):
                replayed(x)
    assert (replayed.recordings, replayed.replays) == (2, 5)


def test_a_hook_that_comes_later_is_called_until_it_is_removed(device):
    model, batch = Net().to(device), video(device)
    replayed = recorded(model.loss, model, *batch)
    with (
        model.head.register_forward_hook(lambda module, args, y: 2 * y),
        pytest.warns(dk.ReplayWarning, match="`model.head` has a hook"),
    ):
        assert_follows(replayed, model, *batch)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: 2 * y):
        assert_follows(replayed, model, *batch)
    assert_replays(replayed, model, *batch, calls=1)


def test_a_mask_that_accelerate_assumes_is_guarded_by_its_values(device):
    model = attending.ASFormer(inputs=CHANNELS, classes=CLASSES, stages=1, width=16, depth=2)
    dk.accelerate(model.to(device))
    x, mask = video(device, 40)[0], torch.ones(1, CLASSES, 40, device=device)
    replayed = recorded(lambda x, mask: model(x, mask)[0], model, x, mask)
    windows = [t for m in model.modules() for t in vars(m).values() if torch.is_tensor(t)]
    for window in [*windows, *model.buffers()]:
        window.fill_(1)
    assert_follows(replayed, model, x, mask, calls=1)
    assert replayed.replays == 1


def test_a_global_that_shares_an_attributes_name_is_no_change(device, monkeypatch):
    model, batch = Net().to(device), video(device)
    replayed = dk.replay(lambda *batch: model.loss(*batch), model)
    for _ in range(4):
        monkeypatch.setattr(THIS, "loss", replayed(*batch))
        loss.backward()
    assert replayed.replays == 2


@pytest.mark.without_gpu
@pytest.mark.parametrize("every", [1, 3, 10])
def test_a_value_that_keeps_changing_stops_the_recording_until_it_settles(stand_in, every):
    model, x, options = nn.Linear(2, 2), torch.ones(2), Slotted()
    replayed = dk.replay(lambda x: model(x) * options.beta, model)
    with torch.no_grad():
        with pytest.warns(dk.ReplayWarning, match="`options.beta` has changed too often") as said:
            for step in range(400):
                options.beta = step // every
                assert torch.equal(replayed(x), model(x) * options.beta)
        assert len(said) == 1 and stand_in.recorded <= 13
        assert replayed.recordings <= deciding.MAX_SCOPES
        for _ in range(600):
            replayed(x)
    assert replayed.refused is None


@pytest.mark.without_gpu
def test_an_argument_that_never_repeats_is_never_recorded(stand_in, monkeypatch):
    monkeypatch.setattr(deciding, "MAX_SEEN", 20)
    model = nn.Linear(2, 2)
    replayed = dk.replay(lambda x, step: model(x) * step, model)
    with pytest.warns(dk.ReplayWarning, match="new on every call"):
        for step in range(30):
            replayed(torch.ones(2), step)
    assert stand_in.recorded == 0


def test_recordings_are_bounded_and_idle_ones_make_room(device):
    model = Net().to(device)
    replayed = dk.replay(model.loss, model, max_recordings=2)
    for frames in (5, 6):
        assert_replays(replayed, model, *video(device, frames))
    with pytest.warns(dk.ReplayWarning, match="max_recordings=2"):
        assert_follows(replayed, model, *video(device, 7))
    assert_replays(replayed, model, *video(device, 7), calls=20)
    assert replayed.recordings == 2
