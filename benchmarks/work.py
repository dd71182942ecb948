"""The pieces of work that are timed. Each form of one piece has the same weights and inputs."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dass_kernels as dk
from benchmarks import plain
from dass.models import MultiStageTCN, build
from dass.runs.optimizers import FlatAdam
from dass_kernels import dispatch, layout
from testing import tensors
from testing.compare import (
    GOLDEN_GRADIENT,
    TF32_TOLERANCE,
    TOLERANCES,
    assert_all_close,
    assert_close,
    outputs_and_gradients,
)

FUSED = "fused"
COMPILED = "torch.compile"
GRAPH = ", graph"
CPU = torch.device("cpu")
INPUTS, CLASSES = 2048, 19
LTAM_MULTIPLY_ADDS = 680  # per element, forward and backward, without using the symmetry


@dataclass(frozen=True)
class Work:
    run: Callable[[], Any]
    check: Callable[[], None]  # against the float64 reference, with dropout off
    flops: float = 0
    repeats: int = 1  # how many times `run` does the work


def exactly(function: Callable[..., Tensor], inputs: list[Tensor], grad_y: Tensor) -> list[Tensor]:
    """The output and the gradients, from the reference in float64."""
    with dk.backend("reference"):
        return outputs_and_gradients(function, [tensor.double() for tensor in inputs], grad_y)


def convolution_tolerance(x: Tensor) -> float | None:
    """A GPU's convolutions use TF32, as torch's do by default."""
    return TF32_TOLERANCE if dispatch.is_for_gpu(x) else None


def make_exact(x: Tensor, parameters: Iterable[Tensor]) -> None:
    """Multiples of an eighth, so that rounding cannot flip a ReLU and a check can be tight."""
    x.data.copy_(tensors.small_integers(x))
    for parameter in parameters:
        parameter.data.copy_(tensors.small_integers(parameter) / 8)


def ltam(form: str, frames: int, videos: int = 1, device: torch.device = CPU) -> Work:
    torch.manual_seed(0)
    x = (tensors.smooth(videos, 64, frames) * (600 / frames) ** 0.5).to(device).requires_grad_()
    grad_y = torch.randn_like(x)
    function = dk.ltam if form == FUSED else plain.LTAM_FORMS[form]

    def check() -> None:
        expected = exactly(dk.ltam, [x], grad_y)
        assert (expected[0] - x).std() > 0.05 * x.std(), "the softmax is saturated"
        # The baselines sum their large scores in float32, and are held to less.
        tolerance = None if form == FUSED else GOLDEN_GRADIENT
        assert_all_close(outputs_and_gradients(function, [x], grad_y), expected, tolerance)

    flops = 2 * LTAM_MULTIPLY_ADDS * x.numel()
    return Work(lambda: torch.autograd.grad(function(x), x, grad_y), check, flops)


def layer(
    form: str,
    frames: int,
    channels: int = 64,
    channels_last: bool = False,
    videos: int = 1,
    device: torch.device = CPU,
) -> Work:
    torch.manual_seed(0)
    dilation = 16
    module: nn.Module = plain.Layer(dilation, channels)
    if form == FUSED:
        module = dk.nn.DilatedResidualLayer(dilation, channels, channels)
    pair = torch.randn(2, videos, channels, frames).to(device)
    x, grad_y = (layout.arrange(u, channels_last) for u in pair)
    make_exact(x, module.to(device).conv_dilated.parameters())
    leaves = [x.requires_grad_(), *module.parameters()]
    call = torch.compile(module, dynamic=False) if form == COMPILED else module

    def check() -> None:
        module.eval()
        y = call(x)
        module.train()
        expected = exactly(lambda *inputs: dk.dilated_residual(*inputs, dilation), leaves, grad_y)
        actual = [y, *torch.autograd.grad(y, leaves, grad_y)]
        assert_all_close(actual, expected, convolution_tolerance(x))

    flops = 3 * 2 * 4 * channels * x.numel()
    return Work(lambda: torch.autograd.grad(call(x), leaves, grad_y), check, flops)


def block(form: str, frames: int, norm: str | None, device: torch.device = CPU) -> Work:
    """64 channels and five taps: gelu(batch_norm(conv)), or else gelu(x + dropout(gelu(conv)))."""
    torch.manual_seed(0)
    x, grad_y = torch.randn(2, 1, 64, frames).to(device)
    # Batch norm would cancel a bias.
    leaves = [u.to(device).requires_grad_() for u in (x, tensors.convolution(64, 64, 5)[0])]

    def fused(x: Tensor, weight: Tensor, rate: float = 0.0) -> Tensor:
        more: dict[str, Any] = {"dropout": rate, "residual": x, "post": "gelu"}
        more = {"norm": dk.Norm("batch")} if norm else more
        return dk.conv_block(x, weight, dilation=4, activation="gelu", training=True, **more)

    def eager(x: Tensor, weight: Tensor, rate: float = 0.0) -> Tensor:
        z = F.conv1d(x, weight, padding=8, dilation=4)
        if norm:
            return F.gelu(F.batch_norm(z, None, None, training=True))
        return F.gelu(x + F.dropout(F.gelu(z), rate))

    function = fused if form == FUSED else eager

    def check() -> None:
        actual = outputs_and_gradients(function, leaves, grad_y)
        assert_all_close(actual, exactly(eager, leaves, grad_y), convolution_tolerance(x))

    flops = 3 * 2 * 5 * 64 * x.numel()
    return Work(
        lambda: torch.autograd.grad(function(x, leaves[1], 0.2), leaves, grad_y), check, flops
    )


# The options that make `mstcn` a DASS of the standard size, with MS-TCN's recipe and no priors.
FOUR_STAGES = {"input_dropout": 0.5, "sparse": True, "attention": "local"}


def _our_model(name: str) -> MultiStageTCN:
    if name == "mstcn":
        return build("mstcn", INPUTS, CLASSES)
    return MultiStageTCN(INPUTS, CLASSES, ["local", "dilated", "dilated", "dilated"])


def random_video(frames: int, videos: int = 1, device: torch.device = CPU) -> tuple[Tensor, Tensor]:
    labels = torch.randint(CLASSES, (videos, frames // 300 + 1)).repeat_interleave(300, 1)
    return torch.rand(videos, INPUTS, frames).to(device), labels[:, :frames].contiguous().to(device)


def loss_and_gradient(model: Any, loss: Tensor) -> tuple[Tensor, Tensor]:
    # A joined stack's flat leaf gets the gradient of its parameters.
    owners: dict[Tensor, Tensor] = {parameter: parameter for parameter in model.parameters()}
    for stack in model.modules():
        if getattr(stack, "flat_parameters", None) is not None:
            owners |= dict.fromkeys(stack.parameters(), stack.flat_parameters)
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
        vars(stack).pop("flat_parameters", None)
    return twin


def check_step(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    x: Tensor,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Each is a loss and a gradient."""
    tolerances = (TOLERANCES[torch.float32], GOLDEN_GRADIENT)
    if dtype != torch.float32 or dispatch.is_for_gpu(x):
        tolerances = (max(TF32_TOLERANCE, TOLERANCES[dtype]),) * 2
    for got, wanted, most, name in zip(
        actual, expected, tolerances, ("loss", "gradient"), strict=True
    ):
        assert_close(got, wanted, most, name)


def _step_inputs(
    name: str, lengths: tuple[int, ...], videos: int, device: torch.device
) -> tuple[MultiStageTCN, list[Any]]:
    torch.manual_seed(0)
    return _our_model(name).to(device), [random_video(n, videos, device) for n in lengths]


@functools.cache
def _expected_step(*inputs: Any) -> tuple[Tensor, Tensor]:
    model, [(x, labels), *_] = _step_inputs(*inputs)
    with dk.backend("reference"):
        return evaluated(model.double(), x.double(), labels)


def _in_form(model: MultiStageTCN, form: str, name: str, device: torch.device) -> Any:
    if form == FUSED:
        return model
    attention = plain.LTAM_FORMS.get(form, plain.ltam_fft) if name == "dass" else None
    twin: Any = plain.Model(INPUTS, CLASSES, attention).to(device)
    twin.load_state_dict(model.state_dict())
    if form == COMPILED and device.type == "cuda":
        # Stage by stage, so that the three later ones share a compilation. It takes minutes whole.
        for part in (twin.stage1.layers, *twin.stages):
            part.forward = torch.compile(part.forward, dynamic=False)
        twin.loss = torch.compile(twin.loss, dynamic=False)
    return twin


def inference(form: str, frames: int, device: torch.device = CPU) -> Work:
    """The standard DASS, from features on the device to logits."""
    ours, [(x, _)] = _step_inputs("dass", (frames,), 1, device)
    model = _in_form(ours.eval(), form, "dass", device).eval()

    @torch.no_grad()
    def run() -> Tensor:
        return model(x).logits if form == FUSED else model(x)[-1]

    def check() -> None:
        with dk.backend("reference"):
            expected = in_float64(ours)(x.double()).logits
        assert_close(run(), expected, convolution_tolerance(x))

    return Work(run, check)


def step(
    form: str,
    lengths: tuple[int, ...],
    name: str = "dass",
    videos: int = 1,
    dtype: torch.dtype = torch.float32,
    device: torch.device = CPU,
) -> Work:
    """Forward, loss, backward and Adam, once for each length."""
    ours, batches = _step_inputs(name, lengths, videos, device)
    model, on_gpu = _in_form(ours, form, name, device), device.type == "cuda"
    if form != FUSED:
        optimizer: Any = torch.optim.Adam(model.parameters(), 5e-4, fused=True, capturable=on_gpu)
    else:
        optimizer = FlatAdam([model.parameters()], 5e-4)
        optimizer.flatten_stacks(model)

    def eager_loss(x: Tensor, labels: Tensor) -> Tensor:
        return model.loss(model(x), labels)

    loss = (
        torch.compile(eager_loss, dynamic=False) if form == COMPILED and not on_gpu else eager_loss
    )

    def autocast() -> Any:
        return torch.autocast(
            device.type, torch.bfloat16, dtype != torch.float32, cache_enabled=False
        )

    def run() -> None:
        for x, labels in batches:
            optimizer.zero_grad()
            with autocast():
                value = loss(x, labels)
            value.backward()
            optimizer.step()

    def check() -> None:
        with autocast():
            value = model.eval().loss(model(batches[0][0]), batches[0][1])
        actual, expected = (
            loss_and_gradient(model.train(), value),
            _expected_step(name, lengths, videos, device),
        )
        check_step(actual, expected, batches[0][0], dtype)

    # The features take no gradient, so their projection costs two products and not three.
    per_frame = 2 * INPUTS * 64 + 3 * (40 * 4 * 64 * 64 + 7 * 64 * CLASSES)
    per_frame += LTAM_MULTIPLY_ADDS * 64 if name == "dass" else 0
    return Work(run, check, 2 * per_frame * videos * sum(lengths))
