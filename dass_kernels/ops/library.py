"""Registers the fused passes with torch, and routes each to its backend's launcher."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("dass_kernels", "DEF")


def register(op: str, direction: str, schema: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Defines `dass_kernels::{op}_{direction}`, whose first argument names the backend.

    The work is done by `dass_kernels.{backend}.{op}.{direction}`.
    """

    @functools.cache
    def launcher(backend: str) -> Any:
        return getattr(importlib.import_module(f"dass_kernels.{backend}.{op}"), direction)

    name = f"{op}_{direction}"
    _LIBRARY.define(name + schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(
        name, lambda backend, *args: launcher(backend)(*args), "CompositeExplicitAutograd"
    )
    torch.library.register_fake(f"dass_kernels::{name}", fake, lib=_LIBRARY)
    overload: Callable[..., Any] = getattr(torch.ops.dass_kernels, name).default
    return overload


def draw_seed(x: Tensor, rate: float) -> Tensor | None:
    """Drawn as a tensor, so that checkpointing and graph capture treat it as they do dropout."""
    return torch.randint(2**63 - 1, (1,), device=x.device) if rate > 0 else None


def refuse_second_derivative(op: str) -> None:
    # torch's once_differentiable stays silent when the upstream gradient is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"the fused {op} has no second derivative, so it refuses create_graph=True; "
            'run the forward pass under dass_kernels.backend("reference")'
        )
