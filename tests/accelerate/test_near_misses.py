"""Layers that look like the plain one, and code that a recording must not replace."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dass_kernels as dk
from dass_kernels.accelerate import steps
from testing.hosts import attending as a
from testing.hosts import convolutional as c
from tests.accelerate.checks import assert_same, assert_same_now, calls, holes, pair, video

SETTINGS = {"gain": 1}


def layer_with(forward, **options):
    """It has the usual class name and the usual three children."""
    return type("DilatedResidualLayer", (c.Plain,), {"forward": forward})(2, 8, **options)


def changed(layer, change):
    change(layer)
    return layer


def keeps_features(self, x):
    self.features = self.branch(x)
    return x + self.features


def without_gradient(self, x):
    with torch.no_grad():
        out = self.branch(x)
    return x + out


def in_float32(self, x):
    with torch.autocast("cpu", enabled=False):
        return x + self.branch(x)


def in_chunks(self, x):
    pieces = [x[:, :, start : start + 500] for start in range(0, x.size(2), 500)]
    return torch.cat([piece + self.branch(piece) for piece in pieces], 2)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


# None of these is the plain layer, so each is fused in blocks.
NEAR_MISSES = {
    "scaled branch": lambda s, x: x + 0.5 * s.thin(s.branch(x)),
    "scaled by an argument": lambda s, x, scale=0.3: x + scale * s.branch(x),
    "scaled by alpha": lambda s, x: torch.add(x, s.branch(x), alpha=2),
    "ReLU6": lambda s, x: x + s.narrow(F.relu6(20 * s.wide(x))),
    "norm": lambda s, x: x + s.narrow(F.instance_norm(s.wide(x)).relu()),
    "norm after the ReLU": lambda s, x: x + s.narrow(F.instance_norm(s.wide(x).relu())),
    "norm over time": lambda s, x: x + F.layer_norm(s.wide(x), x.shape[2:]),
    "norm over both axes": lambda s, x: x + F.layer_norm(s.wide(x).mT, x.shape[:0:-1]).mT,
    "dropout before the 1×1": lambda s, x: x + s.narrow(s.thin(s.wide(x).relu())),
    "dropout before sigmoid": lambda s, x: x + s.thin(s.wide(x)).sigmoid(),
    "channel dropout": lambda s, x: x + F.dropout1d(s.branch(x), s.thin.p, s.training),
    "another residual": lambda s, x: x.flip(2) + s.branch(x),
    "detached branch": lambda s, x: s.narrow(x) + s.wide(x).detach().relu(),
    "input changed in place": lambda s, x: x.add_(s.branch(x.clone())),
    "SiLU written out": lambda s, x: x + (u := s.wide(x)) * torch.sigmoid(u),
    "gate the other way": lambda s, x: (u := s.wide(x))[:, :4].sigmoid() * u[:, 4:],
    "maximum over time": lambda s, x: (u := s.wide(x).relu()) / (u.max(2, True)[0] + 0.1),
    "fixed crop": lambda s, x: s.wide(x)[:, :, :7].relu(),
    "shifted crop": lambda s, x: s.wide(F.pad(x, (1, 2)))[:, :, 2:-1].relu(),
    "padding with ones": lambda s, x: s.wide(F.pad(x, (1, 1), value=1.0)).relu(),
    "hidden value returned": lambda s, x: (x + s.narrow(u := s.wide(x).relu()), u),
}
UNRECORDED = {
    "no gradient": (without_gradient, "switches gradients"),
    "own gradient": (lambda s, x: x + Reversed.apply(s.branch(x)), "switches gradients"),
    "own autocast": (in_float32, "autocast"),
    "checkpoint": (lambda s, x: x + checkpoint(s.branch, x, use_reentrant=False), "checkpoint"),
    "skipped by Python": (lambda s, x: x if random.random() < 1e-9 else x + s.branch(x), "random"),
    "skipped by NumPy": (lambda s, x: x if np.random.rand() < 1e-9 else x + s.branch(x), "random"),
    "branch on a value": (lambda s, x: x if x.max() > 99 else x + s.branch(x), "branches on a"),
    "stored features": (keeps_features, "state"),
    "chunks": (in_chunks, "fixed length"),
    "split": (lambda s, x: torch.cat([p + s.branch(p) for p in x.split(500, 2)], 2), "splits"),
    "printing": (lambda s, x: print("here") or x + s.branch(x), "prints"),
}
CHANGES = {
    "circular padding": lambda layer: setattr(layer.wide, "padding_mode", "circular"),
    "hook": lambda layer: layer.narrow.register_forward_hook(lambda m, x, y: 2 * y),
    "pre-hook": lambda layer: layer.narrow.register_forward_pre_hook(lambda m, x: 2 * x[0]),
    "backward hook": lambda layer: layer.thin.register_full_backward_hook(
        lambda m, grads, _: (2 * grads[0],)
    ),
    "another dropout": lambda layer: setattr(layer, "thin", nn.AlphaDropout()),
    "bottleneck": lambda layer: (
        layer.add_module("wide", nn.Conv1d(8, 4, 3, padding=1))
        or layer.add_module("narrow", nn.Conv1d(4, 8, 1))
    ),
}


def assert_refused(module, reason):
    with pytest.warns(dk.AccelerateWarning, match=reason):
        report = dk.accelerate(module)
    assert not report.accelerated and reason in report.refused[""]
    assert not hasattr(module, "_dass_host")


def assert_fused_in_blocks(layer):
    original, report = pair(layer)
    assert [fused.kind for fused in report.accelerated.values()] == ["conv block"]
    for frames, videos in ((41, 1), (14, 2)):
        assert_same(layer, original, video(8, frames, videos))
    assert not any(each.unfused for each in report.calls.values() if not each.fused)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_taken_for_the_plain_layer(name):
    assert_fused_in_blocks(layer_with(NEAR_MISSES[name]))


@pytest.mark.parametrize("name", UNRECORDED)
def test_code_that_a_recording_cannot_repeat_is_refused(name):
    forward, reason = UNRECORDED[name]
    assert_refused(layer_with(forward), reason)


def test_a_layer_may_differ_between_training_and_evaluation():
    layer = layer_with(lambda s, x: x + (s.branch(x) if s.training else s.branch(x) / 2))
    original, _ = pair(layer)
    assert calls(layer.eval(), video(8))["conv1d"] == 0
    assert_same(layer, original, video(8))


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_child_is_heeded_before_and_after(name):
    assert_fused_in_blocks(changed(c.Plain(2, 8), CHANGES[name]))
    stage = c.Stage(c.Plain, width=8)
    dk.accelerate(stage)
    CHANGES[name](stage.layers[1])
    assert calls(stage, video())["dilated_stack"] == 2


def test_a_hooked_temporal_convolution_is_refused():
    layer = c.Plain(2, 8)
    layer.wide.register_forward_hook(lambda *_: None)
    assert_refused(layer, "a hook")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda op, x, w, d, **options: op(x, w, [d[0] + 1], **options), "another result"),
        (lambda op, *args, **options: op(*args, **options | {"dropout": 0}), "another result"),
        (lambda op, *args, **options: op(*args, **options | {"mask": None}), "another result"),
        (
            lambda op, x, *args, **options: op(Reversed.apply(x), *args, **options),
            "another gradient",
        ),
    ],
)
def test_the_probes_catch_a_wrong_rewrite(fault, reason, monkeypatch):
    monkeypatch.setattr(steps, "dilated_stack", functools.partial(fault, dk.dilated_stack))
    assert_refused(c.Masked(200, 8), reason)


def test_zero_weights_hide_nothing():
    layer = layer_with(NEAR_MISSES["scaled branch"])
    nn.init.zeros_(layer.narrow.weight)
    assert [fused.kind for fused in dk.accelerate(layer).accelerated.values()] == ["conv block"]


class HardPadding(a.BlockAttention):
    softness = 1e-12


class Clamped(a.GatheredAttention):
    def windows(self, u, spare):
        return super().windows(u, spare).clamp(max=1e4)


class OtherWindow(a.BlockAttention):
    def make_window(self, corrected):
        return torch.ones_like(super().make_window(corrected))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: HardPadding(16, 8, False), "another result"),
        (lambda: Clamped(16, 8, False), "its attention has clamp"),
        (lambda: OtherWindow(16, 64, False), "neither of ASFormer's"),
        (lambda: a.EinsumLtam(9, mode="reflect"), "not LTAM"),
        (lambda: c.Plain(2, 2), "would get slower"),
    ],
)
def test_other_near_misses(make, reason):
    assert_refused(make(), reason)


def test_a_wide_layer_runs_its_own_code_on_too_few_frames():
    layer = c.Plain(1, 256)
    dk.accelerate(layer)
    assert [calls(layer, video(256, frames))["dilated_stack"] for frames in (100, 200)] == [0, 1]


def cropped_to_length(self, x):
    return x + self.narrow(self.wide(x)[..., : x.shape[-1]].contiguous().relu())


def in_place(self, x, mask):
    residual = x.clone()
    x = self.narrow(self.wide(x).relu_())
    x += residual
    x *= mask.unsqueeze(1)
    return x


def on_a_named_device(self, x, mask):
    return (x + self.branch(x)) * mask.to(x.device)[:, :1]


SPELLINGS = {
    "functional dropout": lambda: layer_with(
        lambda s, x: F.dropout(s.branch(x), s.thin.p, s.training) + x
    ),
    "GELU": lambda: layer_with(lambda s, x: x + s.narrow(F.gelu(s.wide(x), approximate="tanh"))),
    "leaky": lambda: layer_with(lambda s, x: x + s.narrow(F.leaky_relu(s.wide(x), 0.2, True))),
    "own weight norm": lambda: layer_with(
        lambda s, x: x + s.narrow(F.conv1d(x, F.normalize(s.wide.weight), padding=1).relu())
    ),
    "same padding": lambda: c.Plain(3, 8, padding="same"),
    "no bias": lambda: c.Plain(3, 8, bias=False),
    "cropped to the length": lambda: layer_with(cropped_to_length, padding=4),
    "even causal kernel": lambda: c.Causal(3, 8, size=2),
    "functional convolutions": lambda: layer_with(
        lambda s, x: (
            x + F.conv1d(F.conv1d(x, s.wide.weight, padding=2, dilation=2).relu(), s.narrow.weight)
        )
    ),
    "channels last": lambda: layer_with(lambda s, x: (lambda u: u + s.branch(u))(x.mT).mT),
    "in place": lambda: layer_with(in_place),
    "moved mask": lambda: layer_with(on_a_named_device),
    "checked sizes": lambda: layer_with(
        lambda s, x: x + s.branch(x) if x.dim() == 3 and x.size(1) == 8 else None
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_another_spelling_is_fused(name):
    layer = SPELLINGS[name]()
    original, _ = pair(layer)
    x = video(8, videos=2).mT if name == "channels last" else video(8, videos=2)
    masks = {"in place": [holes(videos=2)[:, 0]], "moved mask": [holes(videos=2)]}
    assert calls(layer, x, *masks.get(name, [])) == {"dilated_stack": 1}
    assert_same(layer, original, x, *masks.get(name, []))


@pytest.mark.parametrize(("threshold", "fused"), [(20, (0, 1, 1)), (3000, (1, 1, 0))])
def test_a_branch_on_the_length_is_checked_at_each_call(threshold, fused):
    def forward(self, x):
        return x + self.branch(x) if (x.size(2) > threshold) == (threshold < 100) else -x

    layer = layer_with(forward)
    original, _ = pair(layer)
    for frames, stacks in zip((10, 100, 4000), fused, strict=True):
        assert calls(layer, video(8, frames))["dilated_stack"] == stacks
        assert_same_now(layer, original, video(8, frames))


class Configured(c.Plain):
    doubles = False

    def __init__(self, dilation, width):
        super().__init__(dilation, width)
        self.flag, self.options = False, SimpleNamespace(model={"halves": False}, epoch=0)

    def forward(self, x):
        odd = self.flag or self.doubles or self.options.model["halves"] or SETTINGS["gain"] != 1
        return -x if odd or getattr(self, "muted", False) else x + self.branch(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, patch: patch.setattr(layer, "flag", True),
        lambda layer, patch: patch.setattr(layer, "muted", True, raising=False),
        lambda layer, patch: patch.setattr(Configured, "doubles", True),
        lambda layer, patch: patch.setitem(layer.options.model, "halves", True),
        lambda layer, patch: patch.setitem(SETTINGS, "gain", 2),
        lambda layer, patch: patch.setattr(Configured, "forward", lambda self, x: -x),
    ],
)
def test_any_setting_that_the_code_reads_is_heeded_after_the_patch(change, monkeypatch):
    layer, x = Configured(1, 8), video(8)
    dk.accelerate(layer)
    layer.options.epoch += 1
    assert calls(layer, x)["dilated_stack"] == 1
    change(layer, monkeypatch)
    assert torch.equal(layer(x), -x)


def test_layers_are_fused_one_by_one_in_a_stage_that_cannot_be():
    class Collecting(c.Stage):
        def forward(self, x):
            self.seen = [x := self.head(x), *((x := layer(x)) for layer in self.layers)]
            return self.tail(x)

    stage = Collecting(c.Plain)
    original, report = pair(stage)
    assert "keeps state" in report.notes[""]
    assert calls(stage, video())["dilated_stack"] == 3 and len(stage.seen) == 4
    assert_same(stage, original, video())


def test_a_stage_with_other_attention_keeps_it_and_stacks_its_layers():
    class Global(c.Stage):
        def forward(self, x):
            q = self.head(x)
            return super().forward(x) + self.tail(q @ (q.mT @ self.keys(x) / 64).softmax(2).mT)

    stage = Global(c.Plain)
    stage.keys = nn.Conv1d(5, 16, 1)
    original, report = pair(stage)
    assert "not over ASFormer's blocks" in report.refused[""]
    assert calls(stage, video())["dilated_stack"] == 1
    assert_same(stage, original, video())


def test_a_stage_that_returns_every_layers_result_still_does():
    class Pyramid(c.Stage):
        def forward(self, x):
            x = self.head(x)
            return {"levels": [x := layer(x) for layer in self.layers], "logits": self.tail(x)}

    stage = Pyramid(c.Plain)
    original, _ = pair(stage)
    assert calls(stage, video()) == {"dilated_stack": 3, "dilated_conv1d": 2}
    assert_same(stage, original, video())


def test_input_and_mask_in_one_argument_are_fused_from_the_stage():
    class Paired(c.Plain):
        def forward(self, both):
            x, mask = both
            assert isinstance(both, tuple)
            return (x + self.thin(self.branch(x))) * mask[:, :1], mask

    class Chain(c.Stage):
        def forward(self, x, mask):
            both = self.head(x), mask
            for layer in self.layers:
                both = layer(both)
            return both[0]

    stage = Chain(Paired)
    original, report = pair(stage)
    assert (len(report.accelerated), report.refused) == (3, {})
    assert_same(stage, original, video(), holes())
