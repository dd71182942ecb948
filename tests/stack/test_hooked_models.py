"""The models, where a user has put hooks on their convolutions."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from dass.models import build
from dass.models.chunks import FrameSource
from dass.models.stages import _kept as kept_positions
from dass.runs.optimizers import FlatAdam
from testing.compare import assert_all_close, assert_close
from testing.models import SMALL_MODELS


def small(name, **options):
    torch.manual_seed(0)
    return build(name, 6, 3, **SMALL_MODELS[name] | options).eval()


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in SMALL_MODELS), ("dass", {"attention": "both"})]
)
def test_a_hook_on_each_convolution_acts_as_a_change_of_its_weights(name, options):
    hooked, scaled = small(name, **options), small(name, **options)
    for ours, theirs in zip(hooked.modules(), scaled.modules(), strict=True):
        if isinstance(ours, nn.Conv1d):
            ours.register_forward_hook(lambda _, x, y: -y)
            theirs.weight.data.neg_(), theirs.bias.data.neg_()
    x, lengths = torch.randn(2, 6, 410), torch.tensor([410, 21])
    results = []
    for model in (hooked, scaled):
        stages = model(x, lengths).stages
        sum(stage.square().mean() for stage in stages).backward()
        with torch.no_grad():
            chunked = model.run_in_chunks(FrameSource.of(x[:1]))[0].read(0, 410)
        grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        results.append([*stages, chunked, torch.cat(grads).abs()])
    assert_all_close(*results)


@pytest.mark.parametrize("flattened_first", [False, True])
def test_flat_adam_trains_a_pruned_and_hooked_stack(flattened_first):
    ours, x = small("mstcn"), torch.randn(1, 6, 40)
    theirs = copy.deepcopy(ours)

    def change(model):
        prune.l1_unstructured(model.stage1.layers[0].conv_dilated, "weight", 0.5)
        model.stages[0].layers[1].register_forward_hook(lambda _, x, y: 2 * y)

    if not flattened_first:
        change(ours)
    optimizers = FlatAdam([ours.parameters()], 1e-2), FlatAdam([theirs.parameters()], 1e-2)
    optimizers[0].flatten_stacks(ours)
    if flattened_first:
        change(ours)
    change(theirs)
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            model(x).logits.square().mean().backward()
            optimizer.step()
    assert_close(ours(x).logits, theirs(x).logits)


def test_a_model_runs_under_torch_func_and_keeps_nothing_from_it():
    model, x = small("dass"), torch.randn(1, 6, 40, requires_grad=True)
    kept_positions.cache_clear()
    gradient = torch.func.grad(lambda x: model(x).logits.square().sum())(x)
    assert kept_positions.cache_info().currsize == 0
    assert_close(gradient, torch.autograd.grad(model(x).logits.square().sum(), x)[0])
