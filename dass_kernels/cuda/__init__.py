"""The `cuda` backend: CUDA C++, from csrc/cuda."""

import functools
from typing import Any

import torch

from dass_kernels import extension
from dass_kernels.gpu import hardware

OPS = frozenset({"dilated_conv1d", "dilated_stack", "dropout_add", "ltam", "segmentation_loss"})


@functools.cache
def load() -> tuple[Any, str | None]:
    return extension.load("_cuda", "the CUDA kernels")


def native() -> Any:
    return load()[0]


@functools.cache
def why_missing(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it does not take tensors on {device.type}"
    if obstacle := load()[1] or hardware.why_unsuitable(device):
        return obstacle
    with torch.cuda.device(device):
        return native().why_unusable(torch.cuda.current_device()) or None
