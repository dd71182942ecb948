"""Runs the host's code and its program on the same inputs, and compares results and gradients."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dass_kernels import dispatch
from dass_kernels.accelerate.calls import Signature
from dass_kernels.accelerate.twin import OnCpu
from dass_kernels.guards.refusals import Refusal, first_line
from dass_kernels.torch_internals import tree_flatten

_OUTPUT_TOLERANCE = 1e-4
# Relative to a gradient's norm. Rounding can flip the sign of a ReLU's input, which changes a few
# elements by a lot.
_GRADIENT_TOLERANCE = 2e-2


class HostFails(Refusal):
    """The host's own code raises on these inputs."""


class _SharedDropout(OnCpu):
    """Dropout with a fixed mask, so that the host and the program drop the same elements."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in (F.dropout, torch.dropout, F.dropout1d, F.dropout2d):
            return super().__torch_function__(func, types, args, kwargs)
        given = dict(zip(("input", "p", "training"), args, strict=False)) | (kwargs or {})
        x, rate = given["input"], given["p"]
        if not given.get("train", given.get("training")) or rate == 0:
            return x
        size = (
            (*x.shape[:2], *[1] * (x.dim() - 2)) if func in (F.dropout1d, F.dropout2d) else x.shape
        )
        kept = torch.rand(size, generator=torch.Generator().manual_seed(0)) >= rate
        return x * kept / ((1 - rate) or 1)


def confirm(
    twin: nn.Module,
    signature: Signature,
    program: Callable[..., Any],
    values: list[Any],
    drops: bool,
) -> None:
    """Raises a Refusal unless `program` gives the twin's outputs and gradients on `values`.

    With `drops`, the ops run on the reference backend, because a kernel draws its own dropout.
    """

    def run(function: Callable[[list[Any]], Any]) -> tuple[list[Any], Any]:
        torch.default_generator.manual_seed(1)
        inputs = [value.clone() if isinstance(value, Tensor) else value for value in values]
        with dispatch.backend("reference") if drops else nullcontext(), _SharedDropout():
            return tree_flatten(function(inputs))

    try:
        expected, structure = run(lambda inputs: signature.call(twin.forward, inputs))
    except Exception as error:
        raise HostFails(f"it fails on a test input ({first_line(error)})") from error
    try:
        actual, own_structure = run(lambda inputs: program(*inputs))
    except Exception as error:
        raise Refusal(f"its fused form fails on a test input ({first_line(error)})") from error
    if own_structure != structure or not all(map(_same_output, actual, expected)):
        raise Refusal("its fused form gives another result on a test input")
    leaves = [v for v in (*values, *twin.parameters()) if getattr(v, "requires_grad", False)]
    if not _same_gradients(_gradients(actual, leaves), _gradients(expected, leaves)):
        raise Refusal("its fused form gives another gradient on a test input")


def _gradients(outputs: list[Any], leaves: list[Tensor]) -> list[Tensor | None]:
    random = torch.Generator().manual_seed(2)
    terms = [
        (output * torch.randn(output.shape, generator=random)).sum()
        for output in outputs
        if getattr(output, "requires_grad", False)
    ]
    return list(torch.autograd.grad(torch.stack(terms).sum(), leaves, allow_unused=True))


def _same_output(actual: Any, expected: Any) -> bool:
    if not isinstance(expected, Tensor):
        return bool(actual == expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    size = float(expected.detach().float().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=_OUTPUT_TOLERANCE * size, equal_nan=True)


def _same_gradients(actual: list[Any], expected: list[Any]) -> bool:
    if [grad is None for grad in actual] != [grad is None for grad in expected]:
        return False
    pairs = [(a, e) for a, e in zip(actual, expected, strict=True) if e is not None]
    errors = torch.stack([torch.dist(a, e) for a, e in pairs])
    sizes = torch.stack([torch.linalg.vector_norm(e) for _, e in pairs])
    # The second term allows for gradients that are only rounding error, such as the keys' bias's.
    return bool((errors <= _GRADIENT_TOLERANCE * sizes + 1e-4 * sizes.max()).all())
