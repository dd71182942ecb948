"""A host's whole stage as one step: its launches on a GPU, and what it must still heed."""

import pytest
import torch
from torch import nn

import dass_kernels as dk
from benchmarks import launches
from testing import emulation
from testing.compare import TOLERANCES, assert_close
from testing.hosts import attending as a
from testing.hosts import convolutional as c
from tests.accelerate.checks import assert_same, calls, holes, observe, pair, video


@pytest.mark.without_gpu
@pytest.mark.parametrize(
    ("name", "stage_calls", "other_calls", "torch_ops", "most"),
    [
        ("MS-TCN", 8, 0, 30, 135),
        ("MS-TCN++", 8, 0, 14, 125),
        ("ASRF", 14, 4, 27, 220),
        ("DASS", 8, 6, 23, 140),
        ("ASFormer", 0, 14, 73, 510),
    ],
)
def test_a_stage_is_one_native_call_each_way(name, stage_calls, other_calls, torch_ops, most):
    counts = launches.Counts(name)
    assert not any(counts.torch[name] for name in launches.WAITS)
    assert counts.native_calls["stage"] == stage_calls
    assert counts.native_calls.total() == stage_calls + other_calls
    assert counts.torch.total() <= torch_ops and 80 < counts.total <= most


def nodes_before(node):
    earlier = [
        inner for inner, _ in node.next_functions if inner and not hasattr(inner, "variable")
    ]
    return [node, *(found for inner in earlier for found in nodes_before(inner))]


@pytest.mark.without_gpu
@pytest.mark.parametrize(
    ("make", "more"),
    [
        (lambda: c.Stage(c.Plain), ()),
        (lambda: c.Stage(c.Causal, inputs=70), ()),
        (lambda: c.MaskedStage(c.Masked), (holes(),)),
        (c.DualStage, ()),
    ],
)
def test_the_gpus_stage_is_one_autograd_node_with_the_hosts_results(make, more):
    model = make().eval()
    original, _ = pair(model)
    args = (video(model.head.in_channels), *more)
    with emulation.emulate("cuda"), emulation.unchecked(), dk.backend("cuda"):
        y, actual = model(*args), observe(model, args, {})
    expected = observe(original, args, {})
    # The wide input has its own projection, and the mask its own product.
    assert len(nodes_before(y.grad_fn)) == 1 + len(more) + (model.head.in_channels > 64)
    assert y.is_contiguous()
    assert_close(actual[1][0], expected[1][0], TOLERANCES[torch.float16])
    assert torch.dist(actual[2], expected[2]) < 0.03 * expected[2].norm()


def set_window(layer):
    layer.attention.window = layer.attention.make_window(corrected=True)


@pytest.mark.parametrize(
    "change",
    [
        set_window,
        lambda layer: setattr(layer, "alpha", 0.3),
        lambda layer: setattr(layer.norm, "eps", 0.5),
        lambda layer: setattr(layer, "norm", nn.Identity()),
        lambda layer: layer.norm.register_forward_hook(lambda m, x, y: 2 * y),
        lambda layer: layer.attention.register_forward_hook(lambda m, x, y: 2 * y),
        lambda layer: layer.attention.v.register_forward_hook(lambda m, x, y: 2 * y),
        lambda layer: setattr(layer.attention, "softness", 0.1),
    ],
)
def test_a_change_inside_an_attention_layer_is_heeded(change):
    model, args = a.ASFormer(), (video(), holes())
    original, _ = pair(model)
    for each in (model, original):
        change(each.stages[1].layers[2])
    assert calls(model, *args)["attention_residual"] == 5
    assert_same(model, original, *args)


def test_attention_in_another_layer_is_still_fused_alone():
    model, args = a.ASFormer(), (video(), holes())
    for layer in (layer for stage in model.stages for layer in stage.layers):
        layer.norm = nn.InstanceNorm1d(16, eps=0.1)
    original, report = pair(model)
    assert (len(report.accelerated), report.refused) == (6, {})
    assert calls(model, *args)["window_attention"] == 6
    assert_same(model, original, *args)
