"""The pieces of work that benchmarks/gpu.py times."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import dass_kernels as dk
from benchmarks import plain
from benchmarks.work import CLASSES, Work, evaluated, in_float64
from dass.models import MultiStageTCN, build
from dass.training.adam import FlatAdam
from dass.training.batches import Example
from dass.training.buckets import choose_buckets
from dass.training.steps import CudaRecorder, ReplayedStep, Step
from tests.support import tensors
from tests.support.compare import (
    GOLDEN_GRADIENT,
    TF32_TOLERANCE,
    assert_all_close,
    outputs_and_gradients,
)
from tests.support.recorder import ReplayByCalling
from tests.support.targets import GPU_TARGETS, tf32

FUSED = ("cuda", "triton")
Maker = Callable[[], Work]


@dataclass(frozen=True)
class Sizes:
    device: torch.device
    frames: int
    videos: int
    inputs: int
    attention_layers: int
    lengths: tuple[int, ...]


# The lengths are five quantiles of 50 Salads at the published 15 frames a second.
STANDARD = Sizes(torch.device("cuda"), 6000, 32, 2048, 10, (4145, 5210, 5839, 6228, 6980))
REHEARSAL = Sizes(torch.device("cpu"), 200, 2, 64, 1, (40,))


@contextmanager
def running(backend: str) -> Iterator[None]:
    with GPU_TARGETS[FUSED.index(backend)].active(), tf32(True):
        yield


def _compiled(function: Any, sizes: Sizes, **options: Any) -> Any:
    backend = "inductor" if sizes.device.type == "cuda" else "eager"
    return torch.compile(function, backend=backend, **options)


def _reference(function: Callable[..., Tensor], inputs: list[Tensor], grad_y: Tensor) -> Any:
    with dk.backend("reference"):
        return outputs_and_gradients(function, [tensor.double() for tensor in inputs], grad_y)


def ltam(form: str, videos: int, sizes: Sizes) -> Work:
    torch.manual_seed(0)
    x = tensors.smooth(videos, 64, sizes.frames) * (600 / sizes.frames) ** 0.5
    x = x.to(sizes.device).requires_grad_()
    grad_y = torch.randn_like(x)
    function = dk.ltam if form in FUSED else plain.LTAM_FORMS[form]

    def check() -> None:
        assert_all_close(
            outputs_and_gradients(function, [x], grad_y),
            _reference(dk.ltam, [x], grad_y),
            None if form in FUSED else GOLDEN_GRADIENT,
        )

    return Work(lambda: torch.autograd.grad(function(x), x, grad_y), check)


def layer(form: str, sizes: Sizes) -> Work:
    torch.manual_seed(0)
    module: nn.Module = (
        dk.nn.DilatedResidualLayer(16, 64, 64) if form in FUSED else plain.Layer(16, 64)
    )
    # With these the ReLU's inputs are exact in TF32, so that the check can be a tight one.
    for parameter in module.conv_dilated.parameters():
        parameter.data = tensors.small_integers(parameter) / 8
    x = tensors.small_integers(torch.empty(1, 64, sizes.frames)).to(sizes.device)
    grad_y = torch.randn_like(x)
    leaves = [x.requires_grad_(), *module.to(sizes.device).parameters()]
    call = _compiled(module, sizes, dynamic=False) if form == "torch.compile" else module

    def check() -> None:
        y = module.eval()(x)
        module.train()
        expected = _reference(lambda *inputs: dk.dilated_residual(*inputs, 16), leaves, grad_y)
        assert_all_close([y, *torch.autograd.grad(y, leaves, grad_y)], expected, TF32_TOLERANCE)

    return Work(lambda: torch.autograd.grad(call(x), leaves, grad_y), check)


def attention(form: str, sizes: Sizes) -> Work:
    torch.manual_seed(0)
    *inputs, grad_y = torch.randn(4, 1, 32, sizes.frames, device=sizes.device)

    def ours(*qkv: Tensor) -> Tensor:
        return dk.window_attention(*qkv, 64, blocks="released")

    function = ours if form in FUSED else lambda *qkv: plain.ATTENTION_FORMS[form](*qkv, 64)

    def run() -> Any:
        return outputs_and_gradients(function, inputs, grad_y)

    return Work(run, lambda: assert_all_close(run(), _reference(ours, inputs, grad_y)))


def _training(model: nn.Module, sizes: Sizes) -> tuple[list[Example], Any, Any]:
    """The videos, an optimiser and a recorder."""
    device, on_gpu = sizes.device, sizes.device.type == "cuda"
    examples = [
        Example(
            torch.rand(sizes.inputs, n, device=device),
            torch.arange(n, device=device) // 300 % CLASSES,
        )
        for n in sizes.lengths
    ]
    optimizer = FlatAdam([model.parameters()], 5e-4)
    optimizer.join_stacks(model)
    return examples, optimizer, CudaRecorder() if on_gpu else ReplayByCalling()


def _check_model(model: Any, ours: Any, example: Example) -> None:
    """`ours` has the weights of `model`, and may be it."""
    x, labels = (tensor[None] for tensor in example)
    with tf32(False):
        actual = evaluated(model, x, labels)
    with dk.backend("reference"):
        expected = evaluated(in_float64(ours), x.double(), labels)
    assert_all_close(actual, expected, GOLDEN_GRADIENT)


def asformer_step(form: str, sizes: Sizes) -> Work:
    """The reference takes all blocks in one product, so it is faster than the original's loop."""
    torch.manual_seed(0)
    model = build("asformer", sizes.inputs, CLASSES, n_layers=sizes.attention_layers)
    examples, optimizer, recorder = _training(model.to(sizes.device), sizes)

    @functools.cache
    def take() -> Any:
        plain_step = Step(model, optimizer, torch.float32)
        if "graphs" not in form:
            return plain_step
        return ReplayedStep(plain_step, 1, sizes.inputs, choose_buckets(sizes.lengths), recorder)

    backend = dk.backend(form.split()[0])
    return Work(
        backend(lambda: [take()([example]) for example in examples]),
        backend(lambda: _check_model(model, model, examples[0])),
        repeats=len(examples),
    )


def step(form: str, sizes: Sizes) -> Work:
    """The baselines' graphs are one for each exact length, which flatters them."""
    torch.manual_seed(0)
    device, (name, *features) = sizes.device, form.split()
    ours = MultiStageTCN(sizes.inputs, CLASSES, ["local", "dilated", "dilated", "dilated"])
    model: Any = ours.to(device)
    if name not in FUSED:
        model = plain.Model(sizes.inputs, CLASSES, plain.ltam_fft).to(device)
        model.load_state_dict(ours.state_dict())
    examples, optimizer, recorder = _training(model, sizes)

    @functools.cache
    def steps() -> list[Callable[[], Any]]:
        if name in FUSED:
            take: Any = Step(
                model, optimizer, torch.bfloat16 if "bfloat16" in features else torch.float32
            )
            if "graphs" in features:
                take = ReplayedStep(take, 1, sizes.inputs, choose_buckets(sizes.lengths), recorder)
            return [functools.partial(take, [example]) for example in examples]
        if name == "torch.compile":
            # Stage by stage, so that the three later stages share one compilation.
            for part in (model.stage1.layers, *model.stages):
                part.forward = _compiled(part.forward, sizes, dynamic=True)
            model.loss = _compiled(model.loss, sizes, dynamic=True)
        eager = [functools.partial(plain_step, example) for example in examples]
        if "graphs" not in features:
            return list(eager)
        for work in eager:
            recorder.warm_up(work)
        return [recorder.record(work) for work in eager]

    def plain_step(example: Example) -> Tensor:
        optimizer.zero_grad()
        loss = model.loss(model(example.features[None]), example.labels[None])
        loss.backward()
        optimizer.step()
        return loss.detach()

    check = functools.partial(_check_model, model, ours, examples[0])
    return Work(lambda: [take() for take in steps()], check, repeats=len(examples))
