"""The `triton` backend. Triton itself is imported only when it is needed."""

import functools
import os
import shutil

import torch

from dass_kernels.gpu import hardware
from dass_kernels.gpu.arguments import TILE, plane_size
from dass_kernels.gpu.variant import Variant

OPS = frozenset(
    {
        "attention_stack",
        "conv_block",
        "dilated_conv1d",
        "dilated_stack",
        "dropout_add",
        "frame_smoothing",
        "ltam",
        "segmentation_loss",
        "span_max_pool",
        "window_attention",
    }
)


@functools.cache
def why_missing(device: torch.device) -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton does not import: {error}"
    if device.type == "cuda":
        unsuitable = hardware.why_unsuitable(device, "the Triton kernels", hardware.AMPERE)
        return unsuitable or _why_no_compiler()
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    return f"it does not take tensors on {device.type}"


def _why_no_compiler() -> str | None:
    """Triton compiles a small C module before its first launch, with one of these compilers."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if any(map(shutil.which, compilers)):
        return None
    return (
        f"Triton needs a C compiler, and finds no {' or '.join(compilers)}; install one or set CC"
    )


def why_unsupported(variant: Variant, device: torch.device) -> str | None:
    if variant.op == "attention_stack" and max(variant.widths) > TILE:
        return f"ASFormer's layer runs as one op only up to {TILE} channels"
    return None


def empty_attention_stack(
    x: torch.Tensor, keys: int, values: int, depth: int, dtype: torch.dtype, masked: bool
) -> list[torch.Tensor]:
    """Allocates what the attention stack saves for backward.

    That is the layers' activations, the attention's activations, the softmaxes' log-sums, the
    norms' statistics and the keys' biases. It is here because tracing needs the shapes, and must
    not import Triton.
    """
    rows = plane_size(x, 1)
    return [
        x.new_empty((3 * depth, rows * x.shape[1]), dtype=torch.float32),
        x.new_empty((4 * depth, rows * max(keys, values)), dtype=dtype),
        x.new_empty((depth, rows), dtype=torch.float32),
        x.new_empty((depth, x.shape[0] * 2 * TILE), dtype=torch.float32),
        x.new_empty((rows if masked else 0,), dtype=torch.float32),
    ]
