"""Argument checks that the ops share. The kernels do not check their arguments again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dass_kernels.torch_internals import is_any_autocast_enabled, is_transformed

# Together these keep a tap's offset within 32 bits.
MAX_DILATION, MAX_KERNEL_SIZE = 2**24, 63
MAX_WINDOW = 2**16 - 1
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_input(x: Tensor, name: str = "x") -> None:
    if x.dim() != 3 or x.shape[1] == 0:
        raise ValueError(f"{name} must be (batch, channels, frames), not {tuple(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"{name} must hold floating-point numbers, not {x.dtype}")


def checked_lengths(lengths: Tensor | None, x: Tensor) -> Tensor | None:
    """`lengths` as the kernels read it: contiguous int64, on the device of `x`."""
    if lengths is None:
        return None
    if not isinstance(lengths, Tensor) or lengths.dtype not in _INTEGER_DTYPES:
        raise TypeError("lengths must be a tensor of integers")
    if lengths.dim() != 1 or lengths.shape[0] != x.shape[0]:
        raise ValueError(f"lengths must have shape ({x.shape[0]},), not {tuple(lengths.shape)}")
    if can_read_values(lengths) and not all(0 <= n <= x.shape[2] for n in lengths.tolist()):
        raise ValueError(f"lengths must be from 0 to {x.shape[2]}, not {lengths.tolist()}")
    if lengths.dtype != torch.int64 or lengths.device != x.device:
        lengths = lengths.to(x.device, torch.int64)
    return lengths.contiguous()


def checked_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """The first row of `mask`, as (batch, 1, frames) on the device of `x`."""
    if mask is None:
        return None
    videos, _, frames = x.shape
    if mask.dim() != 3 or mask.shape[0] not in (1, videos) or mask.shape[2] != frames:
        raise ValueError(f"mask must be ({videos}, rows, {frames}), not {tuple(mask.shape)}")
    if mask.requires_grad:
        raise ValueError("mask gets no gradient, so it must not require one")
    if mask.shape == (videos, 1, frames) and mask.dtype == x.dtype and mask.device == x.device:
        return mask
    # A mask made in NumPy is float64, and must not promote a float32 model's result.
    dtype = x.dtype if mask.dtype == torch.float64 else mask.dtype
    return mask[:, :1].to(x.device, dtype).expand(videos, 1, frames)


def times_mask(y: Tensor, mask: Tensor | None) -> Tensor:
    row = checked_mask(mask, y)
    return y if row is None else y * row


def can_read_values(tensor: Tensor) -> bool:
    """Whether Python may read the tensor's values.

    It may not if that would wait for a device, or turn them into constants of a traced graph.
    Under `torch.func`, the tensor may stand for a whole batch of tensors.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed():
        return False
    return tensor.is_cpu and type(tensor) is Tensor


def dropout_rate(dropout: float, training: bool) -> float:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be from 0 to 1, not {dropout}")
    return float(dropout) if training else 0.0


def check_taps(kernel_size: int, dilation: int, causal: bool) -> None:
    if not isinstance(dilation, int) or not 1 <= dilation <= MAX_DILATION:
        raise ValueError(f"dilation must be an integer from 1 to {MAX_DILATION}, not {dilation}")
    if kernel_size > MAX_KERNEL_SIZE:
        raise ValueError(f"the kernel size must be at most {MAX_KERNEL_SIZE}, not {kernel_size}")
    if kernel_size < 1 or (kernel_size % 2 == 0 and not causal):
        raise ValueError(f"the kernel size must be odd unless causal, not {kernel_size}")


def is_one_sided(causal: bool, ahead: bool) -> bool:
    if causal and ahead:
        raise ValueError("a layer cannot be both causal and ahead")
    return causal or ahead


def check_centred_window(window: int) -> None:
    if not isinstance(window, int) or not 1 <= window <= MAX_WINDOW or window % 2 == 0:
        raise ValueError(f"window must be an odd integer from 1 to {MAX_WINDOW}, not {window}")


def check_parameters(
    names: Sequence[str],
    tensors: Sequence[Tensor | None],
    shapes: Sequence[Sequence[int]],
    x: Tensor,
) -> None:
    """Raises unless each tensor is None, or has its shape and the device and dtype of `x`."""
    if (mismatch := _find_mismatch(tensors, shapes, x)) is None:
        return
    index, tensor, fault = mismatch
    if fault == "shape":
        raise ValueError(
            f"{names[index]} must have shape {shapes[index]} for an input of {x.shape[1]} "
            f"channels, not {tuple(tensor.shape)}"
        )
    if fault == "device":
        raise ValueError(f"{names[index]} is on {tensor.device} but x is on {x.device}")
    raise TypeError(f"{names[index]} is {tensor.dtype} but x is {x.dtype}")


def all_fit(tensors: Sequence[Tensor | None], shapes: Sequence[Sequence[int]], x: Tensor) -> bool:
    """Whether `check_parameters` would pass."""
    return len(tensors) == len(shapes) and _find_mismatch(tensors, shapes, x) is None


def _find_mismatch(
    tensors: Sequence[Tensor | None], shapes: Sequence[Sequence[int]], x: Tensor
) -> tuple[int, Tensor, str] | None:
    """The index of the first tensor that does not suit `x`, that tensor, and what is wrong."""
    device, dtype = x.device, x.dtype
    for index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if tensor.shape != shapes[index]:
            return index, tensor, "shape"
        if tensor.device != device:
            return index, tensor, "device"
        if tensor.dtype != dtype and product_dtype(tensor) != product_dtype(x):
            return index, tensor, "dtype"
    return None


def with_biases(weights: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The weights' shapes, each followed by the shape of its bias."""
    return [part for shape in weights for part in (shape, shape[:1])]


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which torch's convolution would compute on `tensor`, given any autocast."""
    # A shortcut for the usual case, which takes a third of the time.
    if (tensor.is_cuda or tensor.is_cpu) and not is_any_autocast_enabled():
        return tensor.dtype
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and device != "meta"
    if eligible and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def residual_dtype(skip: torch.dtype, branch: torch.dtype, mask: Tensor | None) -> torch.dtype:
    """The dtype in which torch would give (skip + branch) · mask."""
    dtype = torch.promote_types(skip, branch)
    return dtype if mask is None else torch.promote_types(dtype, mask.dtype)
