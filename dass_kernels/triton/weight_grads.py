"""grad_weight[out, in, tap] = Σ_t grad[t, out] · dropout(x)[t + offset(tap), in], and the bias's.

One launch serves a convolution, or both convolutions of every layer in a stack. A program owns
a piece of one tap and every `splits`-th span of frames, and writes a partial sum.
"""

import triton
import triton.language as tl
from torch import Tensor

from dass_kernels.gpu.arguments import Dropout, Precision
from dass_kernels.taps import Taps
from dass_kernels.triton.arguments import ROWS, block, dense, mask, products
from dass_kernels.triton.dropout import drop
from dass_kernels.triton.tiles import RUN_TIME, dot, load_tile, loop_bound, tap_offset, video_length

# The frames of one pipelined loop.
SPAN = tl.constexpr(256)


@triton.jit(do_not_specialize=(*RUN_TIME, "videos", "size"))
def _weight_grads(
    x: tl.tensor,
    grad: tl.tensor,
    partials: tl.tensor,
    lengths: tl.tensor,
    dilations: tl.tensor,
    videos: int,
    frames: int,
    size: int,
    first: int,
    step: int,
    spread: int,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    TAPS: tl.constexpr,
    X_LAST: tl.constexpr,
    GRAD_LAST: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    IN_TILES: tl.constexpr = (IN + BLOCK_IN - 1) // BLOCK_IN
    OUT_TILES: tl.constexpr = (OUT + BLOCK_OUT - 1) // BLOCK_OUT
    job = tl.program_id(0)
    ins = job % IN_TILES * BLOCK_IN + tl.arange(0, BLOCK_IN)
    outs = job // IN_TILES % OUT_TILES * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    tap = job // (IN_TILES * OUT_TILES)
    partials += tl.program_id(1).to(tl.int64) * size
    if dilations is None:
        taps = TAPS
        shift = tap_offset(tap, first, step, spread, TAPS)
    else:
        # x and grad hold two planes a layer, and each layer's last tap is its 1×1.
        layer = (tap // (TAPS + 1)).to(tl.int64)
        tap %= TAPS + 1
        pointwise = tap == TAPS
        plane = (
            (2 * layer + pointwise.to(tl.int64))
            * tl.cdiv(tl.cast(videos, tl.int64) * frames * IN, 8)
            * 8
        )
        x += plane
        grad += plane
        partials += layer * OUT * (IN * (TAPS + 1) + 2)
        partials += tl.where(pointwise, OUT * (IN * TAPS + 1), 0)
        taps = tl.where(pointwise, 1, TAPS)
        shift = tl.where(pointwise, 0, (first + tap * step) * tl.load(dilations + layer))
        tap = tl.where(pointwise, 0, tap)

    sums = tl.zeros((BLOCK_OUT, BLOCK_IN), tl.float32)
    bias_sums = tl.zeros((BLOCK_K, BLOCK_OUT), tl.float32)
    spans = tl.cdiv(frames, SPAN)
    span = tl.program_id(1)
    while span < videos * spans:
        video = span // spans
        length = video_length(lengths, video, frames)
        # Padding frames must read nothing: their gradient is zero, but zero times inf is NaN.
        source_length = length + tl.minimum(shift, 0)
        begin = span % spans * SPAN
        for start in range(0, loop_bound(tl.minimum(length - begin, SPAN)), BLOCK_K):
            t = begin + start + tl.arange(0, BLOCK_K)
            left = load_tile(grad, video, t, outs, length, frames, OUT, GRAD_LAST)
            tile = load_tile(x, video, t + shift, ins, source_length, frames, IN, X_LAST)
            right = drop(tile, video, t + shift, ins, seed, offset, threshold, keep_scale)
            sums = dot(tl.trans(left), right.to(left.dtype), sums, PRECISION)
            bias_sums += left.to(tl.float32)
        span += tl.num_programs(1)

    pointers = partials + (outs[:, None] * IN + ins[None, :]) * taps + tap
    tl.store(pointers, sums, (outs < OUT)[:, None] & (ins < IN)[None, :])
    if (tap == 0) & (job % IN_TILES == 0):
        tl.store(partials + OUT * IN * taps + outs, tl.sum(bias_sums, 0), outs < OUT)


def weight_grads(
    x: Tensor,
    grad: Tensor,
    partials: Tensor,
    lengths: Tensor | None,
    taps: Taps,
    dilations: Tensor | None,
    dropout: Dropout,
    precision: Precision,
) -> None:
    (x, x_last), (grad, grad_last) = dense(x), dense(grad)
    videos, ins, frames = x.shape
    outs = grad.shape[1]
    all_taps = taps.size if dilations is None else len(dilations) * (taps.size + 1)
    jobs = all_taps * triton.cdiv(ins, block(ins)) * triton.cdiv(outs, ROWS)
    options = products(precision)
    # This kernel also holds the bias's sums, and would spill with 64 frames at a time.
    options["BLOCK_K"] = min(options["BLOCK_K"], 32)
    _weight_grads[jobs, len(partials)](
        x,
        grad,
        partials,
        lengths,
        dilations,
        videos,
        frames,
        partials.shape[1],
        taps.first,
        taps.step,
        taps.spread,
        **mask(dropout),
        IN=ins,
        OUT=outs,
        TAPS=taps.size,
        X_LAST=x_last,
        GRAD_LAST=grad_last,
        BLOCK_IN=block(ins),
        BLOCK_OUT=ROWS,
        **options,
    )
