"""Checks an op against the reference before its first use on a device.

Neither GPU backend has run on real hardware, and a fast wrong number is worse than none.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from dass_kernels.dispatch import BackendError
from dass_kernels.gpu.arguments import TILE, Precision
from dass_kernels.gpu.small_cases import SmallCases

# Each as a share of the largest value.
_TF32_TOLERANCE = 1e-2
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_PRECISIONS = {
    "dilated_conv1d": Precision.of,
    "dilated_stack": Precision.of,
    "window_attention": Precision.of_matmul,
}

_passed: set[tuple[Any, ...]] = set()


def verify(backend: str, op: str, x: Tensor, dtype: torch.dtype) -> None:
    """`dtype` is that of the op's products."""
    # Narrow and wide layers take different paths through the kernels.
    channels = 80 if op == "dilated_stack" and x.shape[1] > TILE else TILE
    precision = _PRECISIONS[op](dtype) if op in _PRECISIONS else Precision(dtype, tf32=False)
    key = (backend, op, x.device, x.dtype, precision, channels)
    # The check waits for the device, which a graph capture forbids; a later call will make it.
    if key in _passed or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    # A new thread has none of the caller's autograd, autocast or dispatch modes.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_check, *key).result()
    _passed.add(key)


def _check(
    backend: str,
    op: str,
    device: torch.device,
    stored: torch.dtype,
    precision: Precision,
    channels: int,
) -> None:
    cases = SmallCases(backend, op, precision.dtype, channels)
    others, reference, fused = getattr(cases, op)()
    leaves = [tensor.clone().requires_grad_() for tensor in (cases.x, *others)]
    y = reference(*leaves)
    grad_x, *grads = torch.autograd.grad(y, leaves, cases.grad_y if y.dim() else None)
    expected = {"output": y.detach(), "input gradient": grad_x}
    if grads:
        expected["other gradient"] = torch.cat([grad.flatten() for grad in grads])

    actual = fused(
        cases.x.to(device, stored),
        [tensor.to(device, torch.float32) for tensor in others],
        cases.lengths.to(device),
        cases.seed.to(device),
    )
    tolerance = _TF32_TOLERANCE if precision.tf32 else _TOLERANCES[precision.dtype]
    for (name, wanted), got in zip(expected.items(), actual, strict=True):
        error = float((got.cpu().double() - wanted).abs().max() / wanted.abs().max())
        if not error <= tolerance:
            raise BackendError(
                f"the {backend} backend failed its check on {device}: the {name} of {op} in "
                f"{precision.dtype} is off by {error:.2g} of its size. Please report this. To go "
                'on, use dk.backend("reference"), or --backend reference'
            )
