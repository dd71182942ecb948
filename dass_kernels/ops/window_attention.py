import math
from typing import Any, Literal

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.reference import window_attention as reference
from dass_kernels.reference.window_attention import CORRECTED, HARD, RELEASED, UNBOUNDED, Window

Blocks = Literal["released", "corrected"]
MAX_WINDOW = 2**20
_BLOCK_MASKS = {"released": RELEASED, "corrected": CORRECTED}


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None = None,
    *,
    causal: bool = False,
    blocks: Blocks | None = None,
    scale: float | None = None,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Single-head attention from each frame to a window of frames, or to the whole video.

    Args:
        q: The queries, (batch, channels, frames).
        k: The keys, with the shape of `q`.
        v: The values, (batch, value_channels, frames).
        window: The number of frames that each frame attends to, or None for all. It must be odd
            unless `causal`. With `blocks` it is ASFormer's block size, which must be 1 or even.
        causal: Whether the window ends at the frame, instead of being centred on it.
        blocks: ASFormer's "released" or "corrected" window mask. Both are soft: a hidden key adds
            no value, but stays in the softmax with a millionth of its weight.
        scale: The factor on the scores, by default 1/√channels.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.
        mask: (batch, rows, frames), only with `blocks`. Its first row hides keys in the same soft
            way.

    Returns:
        (batch, value_channels, frames), in the memory layout of `v`.
    """
    _check_tensors(q, k, v)
    lengths, mask = checks.checked_lengths(lengths, q), checks.checked_mask(mask, q)
    if mask is not None and blocks is None:
        raise ValueError("mask is for ASFormer and needs blocks; for padding alone, pass lengths")
    reach = checked_window(window, causal, blocks)
    if scale is not None and not (isinstance(scale, int | float) and abs(scale) < math.inf):
        raise ValueError(f"scale must be None or a finite number, not {scale!r}")
    scale = q.shape[1] ** -0.5 if scale is None else float(scale)
    dtype = checks.product_dtype(q)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    biases = None
    if mask is not None:
        v, biases = v * mask.to(dtype), reference.key_biases(mask, dtype)

    def describe() -> Variant:
        return Variant.of(
            "window_attention",
            q,
            widths=[v.shape[1]],
            channels_last=[layout.is_channels_last(v)],
            whole_video=window is None,
            lengths=lengths is not None,
            mask=mask is not None,
            gradients=library.wants_gradients(q, k, v),
        )

    backend = dispatch.select(q, "window_attention", describe)
    return _run(backend, q, k, v, lengths, biases, reach, scale)


def _run(
    backend: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: Window,
    scale: float,
) -> Tensor:
    if backend == "reference":
        y: Tensor = reference.window_attention(q, k, v, window, scale, lengths, biases)
        return layout.arrange_like(y, v)
    # torch.compile refuses one tensor as two arguments of an autograd function.
    y = _Attention.apply(
        backend, q, k.view_as(k), v.view_as(v), lengths, biases, tuple(window), scale
    )
    return y


@first_use.trial("window_attention")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    q, k, v, mask = sample.input(), sample.input(), sample.input(1, 1), sample.mask()
    biases, window = None if mask is None else mask - 1, checked_window(32, False, "corrected")
    return _run(backend, q, k, v, sample.lengths, biases, window, 2 * q.shape[1] ** -0.5)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.check_input(tensor, name)
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device} but q is on {q.device}")
        if checks.product_dtype(tensor) != checks.product_dtype(q):
            raise TypeError(f"{name} is {tensor.dtype} but q is {q.dtype}")
    if q.shape[2] > UNBOUNDED:
        raise ValueError(f"attention takes {UNBOUNDED} frames at most, not {q.shape[2]}")
    if k.shape != q.shape or (v.shape[0], v.shape[2]) != (q.shape[0], q.shape[2]):
        raise ValueError(
            "q and k must have one shape, and v must have the same videos and frames, not "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )


def checked_window(size: int | None, causal: bool, blocks: Blocks | None) -> Window:
    if size is not None and not (isinstance(size, int) and 1 <= size <= MAX_WINDOW):
        raise ValueError(f"window must be None or an integer from 1 to {MAX_WINDOW}, not {size}")
    if blocks is not None:
        if blocks not in _BLOCK_MASKS:
            raise ValueError(f'blocks must be "released" or "corrected", not {blocks!r}')
        if causal or size is None or (size > 1 and size % 2):
            raise ValueError("with blocks, the window must be 1 or even, and cannot be causal")
        if size > 1:
            return Window(size, size // 2, 3 * size // 2, _BLOCK_MASKS[blocks])
    if size is None:
        return Window(1, UNBOUNDED, 1 if causal else UNBOUNDED, HARD)
    if causal:
        return Window(1, size - 1, 1, HARD)
    if size % 2 == 0:
        raise ValueError(f"window must be odd unless causal, not {size}")
    return Window(1, size // 2, size // 2 + 1, HARD)


def _fake_forward(backend: str, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return layout.empty_like(v), q.new_empty((q.shape[0], q.shape[2]), dtype=torch.float32)


def _fake_backward(
    backend: str, grad_y: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return layout.empty_like(q), layout.empty_like(k), layout.empty_like(v)


_OPTIONS = "Tensor? lengths, Tensor? key_biases, int[] window, float scale"
# Returns the output, and the base-2 logarithm of each softmax's denominator.
_forward = library.register(
    "window_attention",
    "forward",
    f"(str backend, Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)",
    _fake_forward,
)
_backward = library.register(
    "window_attention",
    "backward",
    "(str backend, Tensor grad_y, Tensor q, Tensor k, Tensor v, Tensor y, Tensor log_sums,"
    f" {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _fake_backward,
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Tensor | None,
        biases: Tensor | None,
        window: tuple[int, ...],
        scale: float,
    ) -> Any:
        y, log_sums = _forward(backend, q, k, v, lengths, biases, window, scale)
        ctx.save_for_backward(q, k, v, y, log_sums, lengths, biases)
        ctx.backend, ctx.options = backend, (window, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("attention")
        grads = _backward(ctx.backend, grad_y, *ctx.saved_tensors, *ctx.options)
        return None, *grads, None, None, None, None
