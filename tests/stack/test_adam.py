"""The flat optimiser, and stacks that train as one leaf."""

import copy

import pytest
import torch

import dass_kernels as dk
from dass.models import build
from dass.runs.optimizers import FlatAdam, WeightAverage
from testing.compare import assert_all_close
from testing.models import without_dropout
from testing.targets import GPU_TARGETS, TARGETS


def take_steps(model, optimizer, steps):
    for step in steps:
        random = torch.Generator().manual_seed(step)
        x = torch.randn(1, 6, 90, generator=random)
        optimizer.zero_grad()
        model.loss(model(x), x[:, :4].argmax(1)).backward()
        optimizer.step()


def names(model):
    return {parameter: name for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_it_trains_as_torchs_adam_does(backend):
    model = build("dass", 6, 4, **without_dropout("dass"))
    twin = copy.deepcopy(model)
    ours = FlatAdam([model.parameters()], 1e-3, weight_decay=0.01)
    ours.flatten_stacks(model)
    theirs = torch.optim.Adam(twin.parameters(), 1e-3, weight_decay=0.01)
    with dk.backend(backend):
        take_steps(model, ours, range(5))
        take_steps(twin, theirs, range(5))
    assert model.stage1.layers.flat_parameters.grad is not None
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    state = {f"{n}/{k}": v for p, n in names(twin).items() for k, v in theirs.state[p].items()}
    torch.testing.assert_close(ours.state(names(model)), state)


@pytest.mark.parametrize("target", [TARGETS[0], GPU_TARGETS[0]], ids=str)
def test_a_step_that_also_averages_is_torchs_adam_and_then_the_average(target):
    ours = torch.nn.Parameter(torch.randn(1500, device=target.device))
    theirs = torch.nn.Parameter(ours.detach().double())
    optimizer, plain = (
        FlatAdam([[ours]], 0.1, 0.3),
        torch.optim.Adam([theirs], 0.1, weight_decay=0.3),
    )
    average, expected = WeightAverage([optimizer.groups[0].weights]), WeightAverage([theirs.data])
    assert optimizer.take_over(average)
    with target.active(checked=True):
        for step in range(1, 13):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.double()
            if step == 3:  # as recording a graph does
                go_back = optimizer.snapshot()
                optimizer.step()
                go_back()
            optimizer.step()
            plain.step()
            expected.add(step)
    assert_all_close([ours, *average.means], [theirs, *expected.means])


def test_a_frozen_group_takes_no_step_and_counts_none():
    model = build("mstcn", 6, 4, **without_dropout("mstcn"))
    optimizer = FlatAdam([model.stage1.parameters(), model.stages.parameters()], 1e-3, 0.1)
    optimizer.flatten_stacks(model)
    optimizer.set_rates([1e-3, 0])
    before = copy.deepcopy(model.stages.state_dict())
    take_steps(model, optimizer, range(2))
    torch.testing.assert_close(model.stages.state_dict(), before, rtol=0, atol=0)
    assert [float(group.steps) for group in optimizer.groups] == [2, 0]


def test_layers_that_differ_are_not_joined():
    model = build("mstcn", 6, 4, **without_dropout("mstcn"))
    model.stage1.layers[1].dropout.p = 0.3
    FlatAdam([model.parameters()], 1e-3).flatten_stacks(model)
    assert (
        model.stage1.layers.flat_parameters is None
        and model.stages[0].layers.flat_parameters is not None
    )


@pytest.mark.parametrize("most", [0.05, 1e6])
def test_the_gradients_norm_is_limited_as_torch_does(most):
    model = build("mstcn", 6, 4, **without_dropout("mstcn"))
    twin = copy.deepcopy(model)
    # Adam hardly minds a gradient's scale, except beside the weight decay.
    ours = FlatAdam([model.parameters()], 1e-3, weight_decay=0.1, max_norm=most)
    theirs = torch.optim.Adam(twin.parameters(), 1e-3, weight_decay=0.1)

    def clip(*_):
        torch.nn.utils.clip_grad_norm_(twin.parameters(), most)

    theirs.register_step_pre_hook(clip)
    take_steps(model, ours, range(5))
    take_steps(twin, theirs, range(5))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
