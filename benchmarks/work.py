"""The pieces of work that are timed. Each form of one piece has the same weights and inputs."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import dass_kernels as dk
from benchmarks import plain
from dass.models import MultiStageTCN, build
from dass.training.adam import FlatAdam
from dass_kernels import layout
from tests.support import tensors
from tests.support.compare import (
    GOLDEN_GRADIENT,
    TOLERANCES,
    assert_all_close,
    assert_close,
    outputs_and_gradients,
)

FUSED = "fused"
COMPILED = "torch.compile"
INPUTS, CLASSES = 2048, 19
LTAM_MULTIPLY_ADDS = 680  # per element, forward and backward, without using the symmetry


@dataclass(frozen=True)
class Work:
    run: Callable[[], Any]
    check: Callable[[], None]  # against the float64 reference, with dropout off
    flops: float = 0
    repeats: int = 1  # how many times `run` does the work


def ltam(form: str, frames: int) -> Work:
    torch.manual_seed(0)
    x = (tensors.smooth(1, 64, frames) * (600 / frames) ** 0.5).requires_grad_()
    grad_y = torch.randn_like(x)
    function = dk.ltam if form == FUSED else plain.LTAM_FORMS[form]

    def check() -> None:
        expected = outputs_and_gradients(dk.ltam, [x.double()], grad_y)
        assert (expected[0] - x).std() > 0.05 * x.std(), "the softmax is saturated"
        # The baselines sum their large scores in float32, and are held to less.
        tolerance = None if form == FUSED else GOLDEN_GRADIENT
        assert_all_close(outputs_and_gradients(function, [x], grad_y), expected, tolerance)

    flops = 2 * LTAM_MULTIPLY_ADDS * x.numel()
    return Work(lambda: torch.autograd.grad(function(x), x, grad_y), check, flops)


def layer(form: str, frames: int, channels: int = 64, channels_last: bool = False) -> Work:
    torch.manual_seed(0)
    dilation = 16
    module: nn.Module = plain.Layer(dilation, channels)
    if form == FUSED:
        module = dk.nn.DilatedResidualLayer(dilation, channels, channels)
    x, grad_y = (layout.arrange(u, channels_last) for u in torch.randn(2, 1, channels, frames))
    with torch.no_grad():
        tensors.steer_clear_of_zero(x, list(module.parameters()), [dilation])
    leaves = [x.requires_grad_(), *module.parameters()]
    call = torch.compile(module, dynamic=False) if form == COMPILED else module

    def check() -> None:
        module.eval()
        y = call(x)
        module.train()
        expected = outputs_and_gradients(
            lambda *inputs: dk.dilated_residual(*inputs, dilation),
            [leaf.double() for leaf in leaves],
            grad_y,
        )
        assert_all_close([y, *torch.autograd.grad(y, leaves, grad_y)], expected)

    flops = 3 * 2 * 4 * channels * x.numel()
    return Work(lambda: torch.autograd.grad(call(x), leaves, grad_y), check, flops)


# The options that make `mstcn` a DASS of the standard size, with MS-TCN's recipe and no priors.
FOUR_STAGES = {"input_dropout": 0.5, "sparse": True, "attention": "local"}


def _our_model(name: str) -> MultiStageTCN:
    if name == "mstcn":
        return build("mstcn", INPUTS, CLASSES)
    return MultiStageTCN(INPUTS, CLASSES, ["local", "dilated", "dilated", "dilated"])


def random_video(frames: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(CLASSES, (frames // 300 + 1,)).repeat_interleave(300)[None, :frames]
    return torch.rand(1, INPUTS, frames), labels


def loss_and_gradient(model: Any, loss: Tensor) -> tuple[Tensor, Tensor]:
    # A joined stack's flat leaf gets the gradient of its parameters.
    owners: dict[Tensor, Tensor] = {parameter: parameter for parameter in model.parameters()}
    for stack in model.modules():
        if getattr(stack, "joined", None) is not None:
            owners |= dict.fromkeys(stack.parameters(), stack.joined)
    gradients = torch.autograd.grad(loss, list(dict.fromkeys(owners.values())))
    return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def evaluated(model: Any, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and the gradient, with dropout off."""
    result = loss_and_gradient(model, model.eval().loss(model(x), labels))
    model.train()
    return result


def in_float64(model: Any) -> Any:
    twin = copy.deepcopy(model).double()
    for stack in twin.modules():
        vars(stack).pop("joined", None)
    return twin


def _step_inputs(name: str, lengths: tuple[int, ...]) -> tuple[MultiStageTCN, list[Any]]:
    torch.manual_seed(0)
    return _our_model(name), [random_video(frames) for frames in lengths]


@functools.cache
def _expected_step(name: str, lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    model, [(x, labels), *_] = _step_inputs(name, lengths)
    return evaluated(model.double(), x.double(), labels)


def step(form: str, lengths: tuple[int, ...], name: str = "dass") -> Work:
    """Forward, loss, backward and Adam, once for each length."""
    model: Any
    model, videos = _step_inputs(name, lengths)
    if form != FUSED:
        attention = plain.LTAM_FORMS.get(form, plain.ltam_fft) if name == "dass" else None
        state, model = model.state_dict(), plain.Model(INPUTS, CLASSES, attention)
        model.load_state_dict(state)
        optimizer: Any = torch.optim.Adam(model.parameters(), 5e-4, fused=True)
    else:
        optimizer = FlatAdam([model.parameters()], 5e-4)
        optimizer.join_stacks(model)

    def eager_loss(x: Tensor, labels: Tensor) -> Tensor:
        return model.loss(model(x), labels)

    loss = torch.compile(eager_loss, dynamic=False) if form == COMPILED else eager_loss

    def run() -> None:
        for x, labels in videos:
            optimizer.zero_grad()
            loss(x, labels).backward()
            optimizer.step()

    def check() -> None:
        value, gradient = evaluated(model, *videos[0])
        expected_value, expected_gradient = _expected_step(name, lengths)
        assert_close(value, expected_value, TOLERANCES[torch.float32], "loss")
        assert_close(gradient, expected_gradient, GOLDEN_GRADIENT, "gradient")

    # The features take no gradient, so their projection costs two products and not three.
    per_frame = 2 * INPUTS * 64 + 3 * (40 * 4 * 64 * 64 + 7 * 64 * CLASSES)
    per_frame += LTAM_MULTIPLY_ADDS * 64 if name == "dass" else 0
    return Work(run, check, 2 * per_frame * sum(lengths))
