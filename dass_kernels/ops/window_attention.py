import math
from typing import Any, Literal

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.ops.library import draw_seed
from dass_kernels.reference import window_attention as reference
from dass_kernels.reference.window_attention import (
    CORRECTED,
    HARD,
    RELEASED,
    SOFT,
    UNBOUNDED,
    Window,
)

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
    overlap: tuple[int, int] | None = None,
    dilation: int = 1,
    soft: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    training: bool = False,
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
            With `overlap` it is any block size.
        causal: Whether the window ends at the frame, instead of being centred on it.
        blocks: ASFormer's "released" or "corrected" window mask. Both are soft: a hidden key adds
            no value, but stays in the softmax with a millionth of its weight.
        overlap: (before, after). Each frame attends to its whole block of `window` frames, and to
            this many frames on either side of that block.
        dilation: Each frame attends only to the frames that are a multiple of this away. The
            window, its blocks and the overlap count those frames.
        soft: Whether the window's frames outside the video are zero keys, hidden in that soft way.
        scale: The factor on the scores, by default 1/√channels.
        dropout: The dropout probability of the attention weights.
        training: Whether dropout applies.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.
        mask: (batch, rows, frames), whose first row hides keys: softly with `blocks` or `soft`,
            and otherwise wholly, for which it must be boolean. A frame with no key gives zero.

    Returns:
        (batch, value_channels, frames), in the memory layout of `v`.
    """
    _check_tensors(q, k, v)
    lengths, mask = checks.checked_lengths(lengths, q), checks.checked_mask(mask, q)
    is_soft = soft or blocks is not None
    if mask is not None and not is_soft and mask.dtype != torch.bool:
        raise ValueError(
            f"a mask of {mask.dtype} is soft, and needs blocks or soft=True; a hard mask must be "
            "boolean; for padding alone, pass lengths"
        )
    reach = checked_window(window, causal, blocks, overlap, soft)
    if not isinstance(dilation, int) or not 1 <= dilation <= MAX_WINDOW:
        raise ValueError(f"dilation must be an integer from 1 to {MAX_WINDOW}, not {dilation}")
    rate = checks.dropout_rate(dropout, training)
    if scale is not None and not (isinstance(scale, int | float) and abs(scale) < math.inf):
        raise ValueError(f"scale must be None or a finite number, not {scale!r}")
    scale = q.shape[1] ** -0.5 if scale is None else float(scale)
    dtype = checks.product_dtype(q)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    biases = None
    if mask is not None and is_soft:
        v, biases = v * mask.to(dtype), reference.key_biases(mask, dtype)
    elif mask is not None:
        biases = reference.hard_biases(mask)

    def describe() -> Variant:
        return Variant.of(
            "window_attention",
            q,
            widths=[v.shape[1]],
            channels_last=[layout.is_channels_last(v)],
            whole_video=window is None and dilation == 1 and mask is None and rate == 0,
            few_taps=reach.has_few_taps(max(q.shape[1], v.shape[1])),
            dilation=dilation > 1,
            dropout=rate > 0,
            lengths=lengths is not None,
            mask=mask is not None,
            gradients=library.wants_gradients(q, k, v),
        )

    backend = dispatch.select(q, "window_attention", describe)
    seed = draw_seed(backend, q, rate)
    return _run(backend, q, k, v, lengths, biases, reach, scale, dilation, seed, rate)


def _run(
    backend: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: Window,
    scale: float,
    dilation: int,
    seed: Tensor | None,
    rate: float,
) -> Tensor:
    if backend == "reference":
        y: Tensor = reference.window_attention(
            q, k, v, window, scale, lengths, biases, dilation, rate, seed
        )
        return layout.arrange_like(y, v)
    # torch.compile refuses one tensor as two arguments of an autograd function.
    options = (tuple(window), scale, dilation, seed, rate)
    y = _Attention.apply(backend, q, k.view_as(k), v.view_as(v), lengths, biases, *options)
    return y


@first_use.trial("window_attention")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    q, k, v, mask = sample.input(), sample.input(), sample.input(1, 1), sample.mask()
    biases, window = None if mask is None else mask - 1, checked_window(32, False, "corrected")
    if sample.has("few_taps"):
        window = checked_window(5, False, None, soft=True)
    options = (2 * q.shape[1] ** -0.5, 3 if sample.has("dilation") else 1, sample.seeds())
    return _run(backend, q, k, v, sample.lengths, biases, window, *options, sample.rate)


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


def checked_window(
    size: int | None,
    causal: bool,
    blocks: Blocks | None,
    overlap: tuple[int, int] | None = None,
    soft: bool = False,
) -> Window:
    if size is not None and not (isinstance(size, int) and 1 <= size <= MAX_WINDOW):
        raise ValueError(f"window must be None or an integer from 1 to {MAX_WINDOW}, not {size}")
    if size is None and soft:
        raise ValueError("soft needs a window")
    edges = SOFT if soft else HARD
    if overlap is not None:
        if size is None or causal or blocks is not None:
            raise ValueError("overlap needs a window, and goes with neither causal nor blocks")
        sides = overlap if isinstance(overlap, tuple | list) else ()
        if [isinstance(n, int) and 0 <= n <= MAX_WINDOW for n in sides] != [True, True]:
            raise ValueError(f"overlap must be two integers from 0 to {MAX_WINDOW}, not {overlap}")
        return Window(size, overlap[0], size + overlap[1], edges)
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
        return Window(1, size - 1, 1, edges)
    if size % 2 == 0:
        raise ValueError(f"window must be odd unless causal, not {size}")
    return Window(1, size // 2, size // 2 + 1, edges)


def _fake_forward(backend: str, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return layout.empty_like(v), q.new_empty((q.shape[0], q.shape[2]), dtype=torch.float32)


def _fake_backward(
    backend: str, grad_y: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return layout.empty_like(q), layout.empty_like(k), layout.empty_like(v)


_OPTIONS = (
    "Tensor? lengths, Tensor? key_biases, int[] window, float scale, int dilation, Tensor? seed,"
    " float rate"
)
# Returns the output, and the base-2 logarithm of each softmax's denominator. The CPU's
# backward pass needs none for a few taps.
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
        dilation: int,
        seed: Tensor | None,
        rate: float,
    ) -> Any:
        y, log_sums = _forward(
            backend, q, k, v, lengths, biases, window, scale, dilation, seed, rate
        )
        ctx.save_for_backward(q, k, v, y, log_sums, lengths, biases, seed)
        ctx.backend, ctx.options, ctx.rate = backend, (window, scale, dilation), rate
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("attention")
        *saved, seed = ctx.saved_tensors
        grads = _backward(ctx.backend, grad_y, *saved, *ctx.options, seed, ctx.rate)
        return None, *grads, *[None] * 7
