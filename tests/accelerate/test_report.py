"""What the report says before and after some steps."""

import copy
import inspect
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dass_kernels as dk
from testing.hosts import attending as a
from testing.hosts import convolutional as c
from tests.accelerate.checks import holes, pair, video

SHIFT = torch.ones(1)


def line_with(text, function):
    """The end of a reason that points at the line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = (index for index, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function).rpartition('/')[2]}:{first + offset})"


def warnings_of(run, times=4):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(times):
            run()
    return [str(each.message) for each in caught if each.category is dk.AccelerateWarning]


def test_the_report_is_a_short_table():
    model = c.MSTCN(stages=4, depth=10)
    model.stages[3].layers[9].wide.register_forward_hook(print)
    assert re.sub(r" \(.*\)", "", str(dk.accelerate(model))).splitlines() == [
        "Fused 39 layers, refused 1.",
        "",
        "Fused              Count  As                       Backend",
        "stages.*.layers.*  39     residual layer, stacked  cpu",
        "",
        "Refused            Count  Why",
        "stages.3.layers.9  1      it has a hook on Conv1d",
    ]


@pytest.mark.parametrize("make", [c.MSTCN, a.ASFormer])
def test_each_layers_fused_calls_are_counted_once(make):
    model = make()
    report = dk.accelerate(model)
    assert not warnings_of(lambda: model(video(), holes()), 3)
    assert [(each.fused, each.unfused) for each in report.calls.values()] == [(3, {})] * 6
    assert "18 of 18 calls of the fused layers ran fused" in str(report)


class Switched(c.Plain):
    def forward(self, x, scaled=False):
        if scaled:
            x = x / x.max().item()
        return x + self.branch(x)


def test_a_model_that_never_runs_fused_says_why_and_warns_once():
    layers = nn.ModuleList(Switched(1, 8) for _ in range(3))
    report = dk.accelerate(layers)
    (warning,) = warnings_of(lambda: [layer(video(8), scaled=True) for layer in layers])
    assert "No call of this model has run fused" in warning and "scaled=True" in warning
    ((reason, count),) = report.calls["1"].unfused.items()
    assert count == 4 and reason.startswith("with scaled=True, its Python code calls .item()")
    assert reason.endswith(line_with("item", Switched.forward))
    assert "0 of 12 calls" in str(report) and reason in str(report)


def test_a_wide_layer_states_its_fewest_frames_and_counts_the_calls_below():
    model = c.DualStage(width=128, depth=2)
    report = dk.accelerate(model)
    assert "from 128 frames" in str(report)
    assert not warnings_of(lambda: (model(video(frames=200)), model(video(frames=50))), 2)
    calls = report.calls["falling.1"]
    assert calls.fused == 2 and [*calls.unfused.values()] == [2]
    assert "fewer than 128 frames" in str(report)


def test_a_later_change_is_named():
    stage = c.Stage(c.Plain)
    report = dk.accelerate(stage)
    stage.layers[1].narrow.register_forward_hook(lambda *_: None)
    assert not warnings_of(lambda: stage(video()), 2)
    assert [each.fused for each in report.calls.values()] == [2, 0, 2]
    assert report.calls["layers.1"].unfused == {"`narrow` has a hook": 2}
    assert "2 of its calls ran its own code, because `layers.1.narrow` has a hook" in str(report)


def test_a_copy_counts_and_warns_apart_and_a_forced_backend_does_not_warn():
    model = c.Stage(c.Plain)
    report = dk.accelerate(model)
    other = copy.deepcopy(model).double()
    (warning,) = warnings_of(lambda: other(video().double()))
    assert "float64" in warning and "So far" not in str(report)
    with dk.backend("reference"):
        assert not warnings_of(lambda: model(video()))
    assert "reference" in str(report)


class Padded(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0), "reflect"))


class Lone(nn.Conv1d):
    def forward(self, x):
        return super().forward(x) if x.sum() else x


def test_each_subclass_of_conv1d_is_listed():
    parts = {"padded": Padded(8, 8, 3), "lone": Lone(8, 8, 3), "plain": nn.Conv1d(8, 8, 3)}
    _, report = pair(nn.ModuleDict(parts))
    assert (list(report.accelerated), list(report.refused)) == (["padded"], ["lone", "plain"])
    assert report.refused["lone"].endswith(line_with("x.sum()", Lone.forward))


class Shifted(c.Plain):
    def forward(self, x):
        return x + self.branch(x + SHIFT)


@pytest.mark.parametrize(
    ("layer", "words", "code"),
    [(Shifted, "it uses `SHIFT`", "SHIFT"), (c.Remembering, "in `memory`", "self.memory =")],
)
def test_a_reason_names_the_users_variable_and_line(layer, words, code):
    reason = pair(layer(1, 8))[1].refused[""]
    assert words in reason and reason.endswith(line_with(code, layer.forward))


class Attending(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x):
        q, k, v = self.qkv(x.mT).chunk(3, 2)
        scores = q @ k.mT
        return (scores.softmax(2).square() @ v).mT


class Block(nn.Module):
    def __init__(self, dilation, width):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(c.dilated(width, dilation, groups=8), nn.Softplus()) for _ in range(2)
        )
        self.attention = Attending(width)

    def forward(self, x):
        return x + self.attention(self.second(self.first(x)))


def test_ten_layers_count_as_ten_and_their_attention_is_mentioned():
    _, report = pair(c.Stage(Block, depth=10))
    assert list(report.refused) == [f"layers.{index}" for index in range(10)]
    reason = report.refused["layers.3"]
    assert "groups" in reason and "its attention" in reason
    assert line_with("softmax", Attending.forward) in reason


def test_torchs_own_attention_is_mentioned():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    _, report = pair(nn.ModuleDict({"tcn": c.Plain(1, 8), "context": layers}))
    assert list(report.refused) == ["context.layers.0", "context.layers.1"]
    assert "attention" in report.refused["context.layers.0"]
