"""y[t] = bias + Σ_tap x[t + offset(tap)] · weights[tap], with an optional epilogue for layers.

With transposed weights and negated offsets this is the input's gradient. A program computes up to
64 frames by 128 channels in one pipelined loop over taps and channels. A long sum into few
channels, as in a first projection, is split among four programs, so that one video fills the card.
Backward reads x again and recomputes the mask.
"""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import layout
from dass_kernels.arguments import Taps
from dass_kernels.gpu.arguments import TILE, Dropout, Precision, convolution_input
from dass_kernels.triton.arguments import (
    PRODUCT_ROWS,
    ROWS,
    block,
    ceil_div,
    count_tiles,
    dense,
    in_fours,
    mask,
    packed,
    products,
)
from dass_kernels.triton.dropout import drop, drop_keyed, frame_keys
from dass_kernels.triton.tiles import (
    RUN_TIME,
    dot,
    inside,
    load_frames,
    load_tile,
    load_weights,
    locate,
    loop_bound,
    store_tile,
    tap_offset,
)
from dass_kernels.triton.weight_grads import Sources, weight_grads

_SPLITS, _MIN_DEPTH_TO_SPLIT = 4, 1024
_NO_TAPS, _NO_DROPOUT = Taps(0, 0, 0), Dropout()


@triton.jit(do_not_specialize=(*RUN_TIME, "videos"))
def _convolve(
    x: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    splits: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    frame_mask: tl.tensor,
    dropped: tl.tensor,
    dilation_slot: tl.tensor,
    lengths: tl.tensor,
    videos: int,
    frames: int,
    first: int,
    step: int,
    spread: int,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    DROPS: tl.constexpr,
    RELU: tl.constexpr,
    FROM: tl.constexpr,
    TO: tl.constexpr,
    TAPS: tl.constexpr,
    SPLITS: tl.constexpr,
    X_LAST: tl.constexpr,
    Y_LAST: tl.constexpr,
    IN_FOURS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """With `splits`, a launch given x writes partial sums there, and one without x adds them up."""
    # Neighbouring programs read the same frames, so those stay in the cache.
    COLUMNS: tl.constexpr = (TO + BLOCK_N - 1) // BLOCK_N
    video, t, length = locate(lengths, frames, BLOCK_T, tl.program_id(0) // COLUMNS)
    n = tl.program_id(0) % COLUMNS * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    if x is not None:
        CHUNKS: tl.constexpr = (FROM + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
        if DROPS == "input":
            keys = frame_keys(video, t, seed, offset)
        # The added zero hides the count from LLVM, which would unroll the loop until it spills.
        for index in range(loop_bound(TAPS * CHUNKS + tl.minimum(frames, 0))):
            tap, source = 0, t
            if TAPS > 1:
                # A dilated halo can be many tiles wide, so each tap loads its own shifted tile.
                tap = index // CHUNKS
                source += tap_offset(tap, first, step, spread, TAPS)
            k = (tl.program_id(1) * CHUNKS + index % CHUNKS) * BLOCK_K + tl.arange(0, BLOCK_K)
            if IN_FOURS:
                # This reads padding too, but a 1×1's frames do not mix.
                tile = load_tile(x, video, t, k, frames // 4 * 4, frames // 4 * 4, FROM, X_LAST)
            else:
                tile = load_tile(x, video, source, k, length, frames, FROM, X_LAST)
            if DROPS == "input":
                tile = drop_keyed(tile, keys, k, threshold, keep_scale)
            right = load_weights(weights, tap, k, n, FROM, TO)
            sums = dot(tile.to(right.dtype), right, sums, PRECISION)
    if splits is not None and x is not None:
        store_tile(splits, sums, tl.program_id(1) * videos + video, t, n, frames, TO, True)
    else:
        if splits is not None:
            for split in tl.static_range(SPLITS):
                sums += load_tile(splits, split * videos + video, t, n, length, frames, TO, True)
        if bias is not None:
            sums += tl.load(bias + n, n < TO, other=0.0)[None, :]
        if RELU:
            # Compare instead of taking a maximum, which would turn NaN into zero.
            sums = tl.where(sums < 0, 0.0, sums)
        if gate is not None:
            gates = load_tile(gate, video, t, n, length, frames, TO, True).to(tl.float32)
            sums = tl.where(gates <= 0, 0.0, sums)
        if DROPS == "output":
            sums = drop(sums, video, t, n, seed, offset, threshold, keep_scale)
        if residual is not None:
            sums += load_tile(residual, video, t, n, length, frames, TO, True).to(tl.float32)
        if frame_mask is not None:
            sums *= load_frames(frame_mask, video, t, length, frames)[:, None]
        sums = tl.where(inside(t, n, length, TO), sums, 0.0)
        store_tile(y, sums, video, t, n, frames, TO, Y_LAST)
        if dropped is not None:
            sums = drop(sums, video, t, n, seed, offset, threshold, keep_scale)
            store_tile(dropped, sums, video, t, n, frames, TO, True)
    if dilation_slot is not None:
        tl.store(dilation_slot, -step, tl.program_id(0) == 0)


def convolve(
    x: Tensor | None,
    y: Tensor,
    weights: Tensor | None,
    lengths: Tensor | None,
    precision: Precision,
    taps: Taps = _NO_TAPS,
    dropout: Dropout = _NO_DROPOUT,
    drops: Literal["input", "output", "copy"] = "output",
    *,
    bias: Tensor | None = None,
    relu: bool = False,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    frame_mask: Tensor | None = None,
    dropped: Tensor | None = None,
    dilation_slot: Tensor | None = None,
) -> None:
    """y = (residual + relu(bias + convolution) where gate > 0) · frame_mask, each part optional.

    Dropout applies to a 1×1's input, to the term beside the residual, or to a copy of y in
    `dropped`. The optional tensors are dense and channels last. A backward launch leaves its
    dilation in `dilation_slot` for `weight_grads`, since a graph cannot copy it from the host.
    """
    videos, channels, frames = y.shape
    x, x_last = (None, True) if x is None else dense(x)
    depth = 0 if x is None else x.shape[1]
    options = products(precision)
    options["BLOCK_K"] = block(depth, options["BLOCK_K"])
    splits = None
    if depth >= _MIN_DEPTH_TO_SPLIT and channels <= TILE:
        splits = y.new_empty((_SPLITS * videos, frames, channels), dtype=torch.float32)
    rows, columns = ROWS, block(channels)
    if x is not None and not precision.strict and (channels > TILE or splits is not None):
        rows, columns = PRODUCT_ROWS, block(channels, 2 * TILE)

    def launch(source: Tensor | None, rows: int, count: int) -> None:
        _convolve[count_tiles(y, rows) * ceil_div(channels, columns), count](
            source, y, weights, splits, bias, gate, residual, frame_mask, dropped, dilation_slot,
            lengths, videos, frames, taps.first, taps.step, taps.spread, **mask(dropout),
            DROPS="" if dropout.seed is None else drops, RELU=relu, FROM=depth, TO=channels,
            TAPS=taps.size, SPLITS=1 if splits is None else _SPLITS, X_LAST=x_last,
            Y_LAST=layout.is_channels_last(y), BLOCK_T=rows, BLOCK_N=columns,
            IN_FOURS=source is not None and in_fours(source, x_last, taps), **options,
        )  # fmt: skip

    launch(x, rows, 1 if splits is None else _SPLITS)
    if splits is not None:
        launch(None, ROWS, 1)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    first: int,
    dilation: int,
    spread: int,
    rate: float,
    dtype: torch.dtype,
    channels_last: bool,
) -> Tensor:
    y = layout.empty(x, channels_last, weight.shape[0], dtype)
    if y.numel() > 0:
        taps, precision = (
            Taps(weight.shape[2], first, dilation, spread),
            Precision.of(dtype, x.device),
        )
        options = (lengths, precision, taps, Dropout.of(rate, seed))
        bias = None if bias is None else bias.float().contiguous()
        convolve(
            convolution_input(x, dtype), y, packed(weight, dtype), *options, "input", bias=bias
        )
    return y


def backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    lengths: Tensor | None,
    seed: Tensor | None,
    first: int,
    dilation: int,
    spread: int,
    rate: float,
    dtype: torch.dtype,
    for_input: bool,
    for_parameters: bool,
) -> list[Tensor]:
    taps, dropout = Taps(weight.shape[2], first, dilation, spread), Dropout.of(rate, seed)
    precision, source, grads = Precision.of(dtype, x.device), convolution_input(x, dtype), []
    if for_input:
        grad_x = layout.empty_like(x, dtype=source.dtype)
        if x.numel() > 0:
            weights = packed(weight, dtype, transposed=True)
            convolve(grad_y, grad_x, weights, lengths, precision, taps.negated(), dropout)
        grads.append(grad_x.to(x.dtype))
    if for_parameters:
        sources = Sources(source, grad_y, taps, dropout=dropout)
        grads.append(weight_grads([sources], 1, lengths, precision))
    return grads
