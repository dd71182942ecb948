"""Checks an op against the reference before its first use on a device.

Neither GPU backend has run on real hardware, and a fast wrong number is worse than none.
"""

import functools
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from dass_kernels.dispatch import BackendError
from dass_kernels.gpu.arguments import Precision
from dass_kernels.reference.dilated_conv1d import dilated_conv1d
from dass_kernels.reference.dilated_stack import dilated_stack
from dass_kernels.reference.dropout import keep_mask
from dass_kernels.reference.ltam import ltam

# Each as a share of the largest value.
_TF32_TOLERANCE = 1e-2
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_LENGTHS, _SEED, _RATE = (100, 37), 0x1234_5678_9ABC_DEF0, 0.5

_passed: set[tuple[Any, ...]] = set()


def verify(backend: str, op: str, x: Tensor, dtype: torch.dtype) -> None:
    """`dtype` is that of the op's products."""
    # Narrow and wide layers take different paths through the kernels.
    channels = 64 if x.shape[1] <= 64 else 80
    key = (backend, op, x.device, x.dtype, Precision.of(dtype), channels)
    # The check waits for the device, which a graph capture forbids; a later call will make it.
    if key in _passed or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    case = _Case(backend, op, x.device, x.dtype, dtype, channels)
    # A new thread has none of the caller's autograd, autocast or dispatch modes.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(case.check).result()
    _passed.add(key)


class _Case:
    def __init__(
        self,
        backend: str,
        op: str,
        device: torch.device,
        stored: torch.dtype,
        dtype: torch.dtype,
        channels: int,
    ) -> None:
        self.backend, self.op, self.device = backend, op, device
        self.stored, self.dtype, self.channels = stored, dtype, channels
        passes = importlib.import_module(f"dass_kernels.gpu.{op}")
        kernels = importlib.import_module(f"dass_kernels.{backend}.{op}")
        self.forward = functools.partial(passes.forward, kernels)
        self.backward = functools.partial(passes.backward, kernels)
        self.random = torch.Generator().manual_seed(0)
        self.lengths, self.seed = torch.tensor(_LENGTHS), torch.tensor([_SEED])
        self.shape = (len(_LENGTHS), channels, max(_LENGTHS))
        self.x, self.grad_y = self.integers(*self.shape), self.integers(*self.shape)

    def integers(self, *shape: int, density: float = 1.0) -> Tensor:
        """−1, 0 and 1. Their sums are exact in every dtype, so no ReLU falls on the other side."""
        values = torch.randint(-1, 2, shape, generator=self.random, dtype=torch.float64)
        return values * (torch.rand(shape, generator=self.random) < density)

    def convolution(self, kernel_size: int) -> list[Tensor]:
        density = 3 / (self.channels * kernel_size)
        weight = self.integers(self.channels, self.channels, kernel_size, density=density)
        return [weight, self.integers(self.channels)]

    def drop(self, x: Tensor, offset: int = 0) -> Tensor:
        return x * keep_mask(_SEED, offset, self.shape, _RATE) / (1 - _RATE)

    def check(self) -> None:
        parameters, reference, fused = getattr(self, self.op)()
        leaves = [tensor.clone().requires_grad_() for tensor in (self.x, *parameters)]
        y = reference(*leaves)
        grad_x, *grads = torch.autograd.grad(y, leaves, self.grad_y)
        expected = {"output": y.detach(), "input gradient": grad_x}
        if grads:
            expected["parameter gradient"] = torch.cat([grad.flatten() for grad in grads])

        actual = fused(
            self.x.to(self.device, self.stored),
            [parameter.to(self.device, torch.float32) for parameter in parameters],
            self.lengths.to(self.device),
            self.seed.to(self.device),
        )
        tolerance = _TOLERANCES[self.dtype]
        if self.op != "ltam" and Precision.of(self.dtype).tf32:
            tolerance = _TF32_TOLERANCE
        for (name, wanted), got in zip(expected.items(), actual, strict=True):
            error = float((got.cpu().double() - wanted).abs().max() / wanted.abs().max())
            if not error <= tolerance:
                raise BackendError(
                    f"the {self.backend} backend failed its check on {self.device}: the {name} of "
                    f"{self.op} in {self.dtype} is off by {error:.2g} of its size. Please report "
                    'this. To go on, use dk.backend("reference"), or --backend reference'
                )

    # Each returns the op's parameters, its reference, and a function for its fused passes.

    def ltam(self) -> tuple[list[Tensor], Callable[..., Tensor], Callable[..., Any]]:
        def fused(x: Tensor, _: list[Tensor], lengths: Tensor, seed: Tensor) -> Any:
            y, attention = self.forward(x, lengths, 75, 0.05, True)
            return y, self.backward(self.grad_y.to(y), x, attention, lengths, 0.05, True)

        return [], lambda x: ltam(x, 75, 0.05, True, self.lengths), fused

    def dilated_conv1d(self) -> tuple[list[Tensor], Callable[..., Tensor], Callable[..., Any]]:
        def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return dilated_conv1d(x, weight, bias, 5, False, self.drop, self.lengths)

        def fused(x: Tensor, parameters: list[Tensor], lengths: Tensor, seed: Tensor) -> Any:
            options = (lengths, seed, 5, False, _RATE, self.dtype)
            y = self.forward(x, *parameters, *options)
            grad_y = self.grad_y.to(y)
            return y, *self.backward(grad_y, x, parameters[0], *options, True, True)

        return self.convolution(3), reference, fused

    def dilated_stack(self) -> tuple[list[Tensor], Callable[..., Tensor], Callable[..., Any]]:
        dilations = [1, 40, 8]

        def reference(x: Tensor, *parameters: Any) -> Tensor:
            layers: Any = [parameters[i : i + 4] for i in range(0, len(parameters), 4)]
            return dilated_stack(x, layers, dilations, False, self.drop, self.lengths)

        def fused(x: Tensor, parameters: list[Tensor], lengths: Tensor, seed: Tensor) -> Any:
            options = (parameters, lengths, seed, dilations, False, _RATE, self.dtype)
            y, saved = self.forward(x, *options, True)
            return y, *self.backward(self.grad_y.to(y), saved, *options, False)

        return [p for size in (3, 1) * 3 for p in self.convolution(size)], reference, fused
