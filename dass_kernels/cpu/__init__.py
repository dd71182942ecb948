"""The `cpu` backend: threaded SIMD C++, from csrc/cpu. It computes in float32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dass_kernels import extension

OPS = frozenset(
    {
        "conv_block",
        "dilated_conv1d",
        "dilated_stack",
        "dropout_add",
        "frame_smoothing",
        "ltam",
        "segmentation_loss",
        "attention_residual",
        "causal_stream",
        "span_max_pool",
        "window_attention",
    }
)

native, _why_missing = extension.load("_cpu", "the CPU kernels")


def why_missing(device: torch.device) -> str | None:
    return _why_missing if device.type == "cpu" else f"it does not take tensors on {device.type}"


def instruction_sets() -> list[str]:
    """The instruction sets that this machine can run, fastest first."""
    return list(native.instruction_sets()) if native else []


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Forces "avx512", "avx2" or "portable" in place of the fastest."""
    if native is None:
        raise RuntimeError(_why_missing)
    previous = native.instruction_set()
    native.set_instruction_set(name)
    try:
        yield
    finally:
        native.set_instruction_set(previous)


def has_bfloat16() -> bool:
    """Whether `bfloat16_products` has any effect on this CPU."""
    return bool(native and native.has_bfloat16 and native.instruction_set() == "avx512")


@contextmanager
def bfloat16_products() -> Iterator[None]:
    """Lets this thread's CPU kernels round the operands of their matrix products to bfloat16.

    Tensors and sums stay float32. Run the backward pass inside the block too.
    """
    previous = native and native.round_products(True)
    try:
        yield
    finally:
        if native:
            native.round_products(previous)


def empty_cache() -> int:
    """Frees the idle memory that the CPU kernels keep for reuse.

    Returns:
        The number of bytes freed.
    """
    return int(native.release_idle_blocks()) if native else 0
