"""The `triton` backend. Triton itself is imported only when it is needed."""

import functools

import torch

from dass_kernels.gpu import hardware

OPS = frozenset(
    {
        "dilated_conv1d",
        "dilated_stack",
        "dropout_add",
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
        return hardware.why_unsuitable(device)
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    return f"it does not take tensors on {device.type}"
