"""The `cuda` backend: CUDA C++, from csrc/cuda. Each pass of an op is one native call."""

import functools
from typing import Any

import torch

from dass_kernels import extension
from dass_kernels.gpu import hardware
from dass_kernels.gpu.arguments import TILE, Precision
from dass_kernels.gpu.variant import Variant
from dass_kernels.reference.activation import NAMES

OPS = frozenset(
    {"adam", "dilated_conv1d", "dilated_stack", "dropout_add", "ltam", "segmentation_loss", "stage"}
)
_CPU = torch.device("cpu")
_TURING, _MAX_STAGE_TAPS = 75, 5


@functools.cache
def load() -> tuple[Any, str | None]:
    return extension.load("_cuda", "the CUDA kernels")


def native() -> Any:
    return load()[0]


def index_of(device: torch.device) -> int:
    """The device's index. It is 0 for the CPU tensors of the tests' emulated module."""
    if device.index is not None:
        return device.index
    return torch.cuda.current_device() if device != _CPU else 0


@functools.cache
def why_missing(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it does not take tensors on {device.type}"
    if obstacle := load()[1] or hardware.why_unsuitable(device, "the CUDA kernels", _TURING):
        return obstacle
    try:
        _card(index_of(device))
    except RuntimeError as error:
        return str(error)
    return None


@functools.cache
def _card(index: int) -> tuple[int, int]:
    """The architecture of the code loaded on this card, and a block's shared memory in bytes."""
    # The query changes the current device, and this context restores the caller's.
    with torch.cuda.device(index if torch.cuda.is_available() else -1):
        architecture, shared_bytes = native().card(index)
    return architecture, shared_bytes


def lacks_activation(variant: Variant) -> bool:
    return variant.op == "dilated_stack" and any(name in variant.has for name in NAMES)


def why_unsupported(variant: Variant, device: torch.device) -> str | None:
    if lacks_activation(variant):
        return "the CUDA kernels have no activation but ReLU"
    if variant.op not in ("dilated_conv1d", "dilated_stack", "stage"):
        return None
    architecture, shared_bytes = _card(index_of(device))
    strict = Precision.of(variant.products, device).strict
    if architecture < hardware.AMPERE and not strict:
        return "on this card the CUDA kernels convolve only in float32"
    if variant.op != "stage":
        return None
    if strict:
        return "the narrow stage kernels need TF32 or half precision"
    if max(variant.widths) > TILE or variant.taps > _MAX_STAGE_TAPS:
        return f"the narrow stage kernels take up to {TILE} channels and {_MAX_STAGE_TAPS} taps"
    slots = variant.taps + ("dual" not in variant.has)
    if variant.depth * slots + 2 > native().MAX_SLOTS:
        return "the stage has too many layers for the narrow stage kernels"
    # The last layer's launch also holds the classifier.
    if (slots + ("classifier" in variant.has)) * slot_bytes(variant.products) > shared_bytes:
        return "a layer's weights do not fit in this card's shared memory"
    return None


def slot_bytes(products: torch.dtype) -> int:
    """The size of a slot: one tap of a narrow stage's convolution, packed as a 64 × 64 matrix."""
    return TILE * TILE * products.itemsize
