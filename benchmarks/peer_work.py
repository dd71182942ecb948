"""Attention, and the peers' training steps. `reference` is the package's own plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

import dass_kernels as dk
from benchmarks import plain
from benchmarks.work import (
    CLASSES,
    CPU,
    FUSED,
    INPUTS,
    Work,
    check_step,
    convolution_tolerance,
    evaluated,
    exactly,
    in_float64,
    make_exact,
    random_video,
)
from dass.models import build
from dass.runs.optimizers import FlatAdam
from testing import tensors
from testing.compare import (
    assert_all_close,
    outputs_and_gradients,
)

REFERENCE = "reference"
# Two products forward and four backward; computing the scores again is not counted.
ATTENTION_PRODUCTS = 6


def _on_backend(form: str, function: Any) -> Any:
    return function if form == FUSED else dk.backend(REFERENCE)(function)


def _op_work(
    function: Any,
    exact: Any,
    inputs: list[Tensor],
    grad_y: Tensor,
    flops: float,
    tolerance: float | None = None,
) -> Work:
    def run() -> Any:
        return outputs_and_gradients(function, inputs, grad_y)

    return Work(
        run, lambda: assert_all_close(run(), exactly(exact, inputs, grad_y), tolerance), flops
    )


def block_attention(form: str, frames: int, block: int, device: torch.device = CPU) -> Work:
    torch.manual_seed(0)
    *inputs, grad_y = torch.randn(4, 1, 32, frames).to(device)

    def ours(*qkv: Tensor) -> Tensor:
        return dk.window_attention(*qkv, block, blocks="released")

    function = ours if form == FUSED else lambda *qkv: plain.ATTENTION_FORMS[form](*qkv, block)
    return _op_work(
        function, ours, inputs, grad_y, 2 * ATTENTION_PRODUCTS * 32 * frames * 2 * block
    )


def gtam(form: str, frames: int, device: torch.device = CPU) -> Work:
    torch.manual_seed(0)

    def attend(x: Tensor) -> Tensor:
        return dk.window_attention(x, x, x, scale=1 / 64)

    x, grad_y = torch.randn(2, 1, 64, frames).to(device)
    flops = 2 * ATTENTION_PRODUCTS * 64 * frames**2
    return _op_work(_on_backend(form, attend), attend, [x], grad_y, flops)


def dual_layer(form: str, frames: int, device: torch.device = CPU) -> Work:
    torch.manual_seed(0)
    x, grad_y = torch.randn(2, 1, 64, frames).to(device)
    parameters = [parameter.to(device) for parameter in tensors.dual_layer(64)]
    make_exact(x, parameters)

    def layer(*inputs: Tensor, training: bool = False) -> Tensor:
        return dk.dual_residual(*inputs, (128, 8), dropout=0.5, training=training)

    inputs, train = [x, *parameters], _on_backend(form, lambda *t: layer(*t, training=True))
    check = _op_work(
        _on_backend(form, layer), layer, inputs, grad_y, 0, convolution_tolerance(x)
    ).check
    return Work(lambda: outputs_and_gradients(train, inputs, grad_y), check, 6 * 5 * 64 * x.numel())


def loss(form: str, frames: int, device: torch.device = CPU) -> Work:
    torch.manual_seed(0)
    labels = torch.randint(CLASSES, (1, frames)).to(device)

    def function(*stages: Tensor) -> Tensor:
        return dk.segmentation_loss(stages, labels)

    stages = list(torch.randn(4, 1, CLASSES, frames).to(device) / 2)
    return _op_work(_on_backend(form, function), function, stages, torch.ones((), device=device), 0)


def asrf_loss(form: str, frames: int, device: torch.device = CPU) -> Work:
    torch.manual_seed(0)
    labels, weights = torch.randint(CLASSES, (1, frames)).to(device), torch.rand(CLASSES).to(device)
    # Neighbouring frames are about one apart, so that their similarity counts.
    x = (torch.randn(1, INPUTS, frames) / 64).to(device)

    def ours(*stages: Tensor) -> Tensor:
        options: Any = {"smoothing": 1.0, "over": "frames", "features": x}
        return dk.segmentation_loss(stages, labels, class_weights=weights, **options)

    def theirs(*stages: Tensor) -> Tensor:
        return plain.asrf_class_loss(list(stages), labels, x.to(stages[0]), weights.to(stages[0]))

    stages = list(torch.randn(4, 1, CLASSES, frames).to(device) / 4)
    function = theirs if form == "eager" else _on_backend(form, ours)
    return _op_work(function, theirs, stages, x.new_ones(()), 0)


def peer_step(form: str, frames: int, name: str, device: torch.device = CPU) -> Work:
    """Forward, loss, backward and Adam."""
    torch.manual_seed(0)
    model, (x, labels) = build(name, INPUTS, CLASSES).to(device), random_video(frames, 1, device)
    optimizer = FlatAdam([model.parameters()], 5e-4)
    if form == FUSED:
        optimizer.flatten_stacks(model)

    def run() -> None:
        optimizer.zero_grad()
        model.loss(model(x), labels).backward()
        optimizer.step()

    def check() -> None:
        actual = evaluated(model, x, labels)
        with dk.backend(REFERENCE):
            expected = evaluated(in_float64(model), x.double(), labels)
        check_step(actual, expected, x)

    return Work(_on_backend(form, run), _on_backend(form, check))
