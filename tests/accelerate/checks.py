"""Compares an accelerated host with an untouched copy."""

import copy
import warnings
from collections import Counter

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

import dass_kernels as dk
from testing.compare import GOLDEN_GRADIENT, GOLDEN_OUTPUT, assert_close

REPLACED = {"conv1d", "softmax", "relu", "leaky_relu", "gelu", "elu", "tanh", "sigmoid", "glu"}
REPLACED |= {"batch_norm", "layer_norm", "instance_norm", "dropout1d", "dropout2d"}


def pair(model):
    """An untouched copy, and the report on `model`."""
    # The old weight norm leaves a result among the attributes, which cannot be copied.
    results = [x for m in model.modules() for x in vars(m).values() if getattr(x, "grad_fn", None)]
    original = copy.deepcopy(model, {id(x): x.detach() for x in results})
    with warnings.catch_warnings(action="ignore", category=dk.AccelerateWarning):
        return original, dk.accelerate(model)


def video(channels=5, frames=41, videos=1):
    return torch.randn(videos, channels, frames)


def holes(frames=41, videos=1, rows=4):
    """Holes and padding. Only the first row may count."""
    mask = (torch.rand(videos, rows, frames) > 0.2).float()
    mask[:, 0, -frames // 4 :] = 0
    return mask


class Calls(TorchFunctionMode):
    """Counts the fused ops that run, torch's ops that they replace, and those in `also`."""

    def __init__(self, also):
        super().__init__()
        self.counts, self.names = Counter(), {*REPLACED, *also}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__.removesuffix(".default")
        if name.endswith("_forward") or name in self.names:
            self.counts[name.removesuffix("_forward")] += 1
        return func(*args, **(kwargs or {}))


def calls(model, *args, also=(), **kwargs):
    with Calls(also) as mode:
        model(*args, **kwargs)
    return mode.counts


def set_rates(rate, *models):
    for module in (module for model in models for module in model.modules()):
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = rate


def observe(model, args, kwargs):
    args = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
    args[0].requires_grad_()
    torch.manual_seed(1)
    outputs, structure = tree_flatten(model(args[0].clone(), *args[1:], **kwargs))
    torch.manual_seed(2)
    loss = sum((output * torch.randn(output.shape)).sum() for output in outputs)
    leaves = [args[0], *(p for p in model.parameters() if p.requires_grad)]
    grads = torch.autograd.grad(loss, leaves, allow_unused=True)
    flat = torch.cat([grad.flatten() for grad in grads if grad is not None])
    return (structure, [grad is None for grad in grads]), outputs, flat


def assert_same_now(model, original, *args, **kwargs):
    actual, expected = observe(model, args, kwargs), observe(original, args, kwargs)
    assert actual[0] == expected[0]
    for got, wanted in zip(actual[1], expected[1], strict=True):
        assert got.dtype == wanted.dtype
        assert_close(got, wanted, GOLDEN_OUTPUT)
    assert_close(actual[2], expected[2], GOLDEN_GRADIENT, "gradient")


def assert_same(model, original, *args, **kwargs):
    """In evaluation, and in training at the two rates that leave nothing to chance."""
    assert_same_now(model.eval(), original.eval(), *args, **kwargs)
    for rate in (1.0, 0.0):
        set_rates(rate, model, original)
        assert_same_now(model.train(), original.train(), *args, **kwargs)
