"""Registers the fused passes with torch, and routes each to its backend's launcher."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from dass_kernels import flat_parameters
from dass_kernels.gpu.arguments import MAX_FRAMES, on_device_of
from dass_kernels.torch_internals import any_is_lazy, count_dispatch_modes, is_batched

_LIBRARY = torch.library.Library("dass_kernels", "DEF")


@functools.cache
def _module(package: str, op: str) -> Any:
    return importlib.import_module(f"dass_kernels.{package}.{op}")


def register(op: str, direction: str, schema: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Defines `dass_kernels::{op}_{direction}`, whose first argument names the backend.

    The work is done by the function `direction` of `dass_kernels.{backend}.{op}`.
    """

    def run(backend: str, x: Tensor, *args: Any) -> Any:
        work = getattr(_module(backend, op), direction)
        if backend == "cpu":
            return work(x, *args)
        if x.shape[-1] >= MAX_FRAMES:
            raise ValueError(
                f"the GPU backends need fewer than {MAX_FRAMES} frames, not {x.shape[-1]}"
            )
        with on_device_of(x):
            return work(x, *args)

    name = f"{op}_{direction}"
    _LIBRARY.define(name + schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dass_kernels::{name}", fake, lib=_LIBRARY)
    overload: Callable[..., Any] = getattr(torch.ops.dass_kernels, name).default

    def call(backend: str, x: Tensor, *args: Any) -> Any:
        # Eager calls skip torch's dispatcher, which takes as long as five kernel launches.
        is_direct = not (_is_traced(x) or any_is_lazy((x, *args)))
        # On the CPU that costs little enough to let a `TorchFunctionMode` see the op.
        is_direct = is_direct and not (backend == "cpu" and has_torch_function((x,)))
        try:
            return run(backend, x, *args) if is_direct else overload(backend, x, *args)
        except RuntimeError as error:
            # Only a backward pass gets here under `vmap`, when its forward pass ran outside it.
            if any(is_batched(argument) for argument in (x, *args)):
                raise RuntimeError(
                    f"the fused {op} cannot take a batch of gradients; use torch.func.jacrev, "
                    'or run the forward pass under dass_kernels.backend("reference")'
                ) from error
            raise

    return call


def _is_traced(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or count_dispatch_modes() > 0
        or torch.jit.is_tracing()
    )


def split_gradients(flat: Tensor, parameters: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Splits a flat gradient into one view per parameter."""
    if len(parameters) == 1:
        return [flat]
    pieces = zip(
        parameters, flat.split_with_sizes(flat_parameters.sizes_of(parameters)), strict=True
    )
    return [None if p is None else grad.view_as(p) if p.dim() > 1 else grad for p, grad in pieces]


def draw_seed(backend: str, x: Tensor, rate: float, count: int = 1) -> Tensor | None:
    """Dropout's seeds, or None if the kernels need none.

    They come from torch's generator as a tensor, so checkpointing and CUDA graphs handle them as
    they do torch's own dropout.
    """
    if rate == 0 or backend == "reference":
        return None
    return torch.randint(2**63 - 1, (count,), device=x.device)


def wants_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def refuse_second_derivative(op: str) -> None:
    # torch's once_differentiable would not raise when the upstream gradient is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"the fused {op} has no second derivative, so it refuses create_graph=True; "
            'run the forward pass under dass_kernels.backend("reference")'
        )
