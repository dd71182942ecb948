"""Registers the fused passes with torch, and routes each to its backend's launcher."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dass_kernels import layout

_LIBRARY = torch.library.Library("dass_kernels", "DEF")


@functools.cache
def _module(package: str, op: str) -> Any:
    return importlib.import_module(f"dass_kernels.{package}.{op}")


def register(op: str, direction: str, schema: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Defines `dass_kernels::{op}_{direction}`, whose first argument names the backend.

    The work is done by the function `direction` of `dass_kernels.cpu.{op}`, or by that of
    `dass_kernels.gpu.{op}` with the launchers in `dass_kernels.{backend}.{op}`.
    """

    def run(backend: str, x: Tensor, *args: Any) -> Any:
        if backend == "cpu":
            return getattr(_module("cpu", op), direction)(x, *args)
        return getattr(_module("gpu", op), direction)(_module(backend, op), x, *args)

    name = f"{op}_{direction}"
    _LIBRARY.define(name + schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dass_kernels::{name}", fake, lib=_LIBRARY)
    overload: Callable[..., Any] = getattr(torch.ops.dass_kernels, name).default
    return overload


def split_gradients(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """A weight's gradient, then its bias's, for each weight in turn."""
    sizes = [size for weight in weights for size in (weight.numel(), weight.shape[0])]
    pieces = flat.split_with_sizes(sizes)
    return [
        piece if index % 2 else piece.view_as(weights[index // 2])
        for index, piece in enumerate(pieces)
    ]


def draw_seed(backend: str, x: Tensor, rate: float) -> Tensor | None:
    """Drawn as a tensor, so that checkpointing and graph capture treat it as they do dropout."""
    if rate == 0 or backend == "reference":
        return None
    return torch.randint(2**63 - 1, (1,), device=x.device)


def wants_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def as_checked(backend: str, grad_y: Tensor, channels_last: bool) -> Tensor:
    """Triton compiles a kernel for each layout, and the first-use check tries only the output's."""
    return layout.arrange(grad_y, channels_last) if backend == "triton" else grad_y


def refuse_second_derivative(op: str) -> None:
    # torch's once_differentiable stays silent when the upstream gradient is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"the fused {op} has no second derivative, so it refuses create_graph=True; "
            'run the forward pass under dass_kernels.backend("reference")'
        )
