"""The forward kernels of ASFormer's layer other than its attention, for attention_stack.py.

    gated = act(dilated(x))                       n = instance_norm(gated)
    attended = attention(query(n), key(n), value(memory or n))
    mixed = gated + alpha · out(act(attended))    y = x + dropout(pointwise(mixed))

A frame mask biases the keys, and multiplies the values, the result of `out`, and y.

A program takes 32 frames of up to 64 channels. The norm needs the whole video, so in each
pass one launch writes each tile's sums, and a small launch adds them up. attention_planes.py
describes the buffers. The 1×1 weights are read directly from the flat parameters.
"""

import triton
import triton.language as tl

from dass_kernels.reference import instance_norm, window_attention
from dass_kernels.triton.activation import activate
from dass_kernels.triton.attention_planes import four_planes, plane, wide_planes
from dass_kernels.triton.dropout import drop
from dass_kernels.triton.tiles import (
    BLOCK_T,
    RUN_TIME,
    dot,
    inside,
    load_frames,
    load_tile,
    load_weights,
    locate,
    loop_bound,
    store_tile,
    video_length,
)

EPSILON = tl.constexpr(instance_norm.EPSILON)
SOFT_WEIGHT = tl.constexpr(window_attention.SOFT_WEIGHT)
LAYER_RUN_TIME = (*RUN_TIME, "layer", "slot", "y_plane", "rows", "seeds")
# A program of `add_tiles` sums this many channels, over this many tiles per step.
SUMMED_CHANNELS, _SUMMED_TILES = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def times(
    tile: tl.tensor,
    weight: tl.tensor,
    n: tl.tensor,
    FROM: tl.constexpr,
    TO: tl.constexpr,
    BACK: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Applies a 1×1 whose bias is stored after its weight, or with BACK its transpose alone."""
    k = tl.arange(0, tile.shape[1])
    sums = tl.zeros((tile.shape[0], n.shape[0]), tl.float32)
    if BACK:
        right = tl.trans(load_weights(weight, 0, n, k, TO, FROM))
    else:
        right = load_weights(weight, 0, k, n, FROM, TO)
        sums += tl.load(weight + TO * FROM + n, n < TO, other=0.0)[None, :]
    return dot(tile.to(OPERAND), right.to(OPERAND), sums, PRECISION)


@triton.jit
def masked(
    tile: tl.tensor,
    frame_mask: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
) -> tl.tensor:
    if frame_mask is not None:
        tile *= load_frames(frame_mask, video, t, length, frames)[:, None]
    return tile


@triton.jit
def gated_of(saved: tl.tensor, slope: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The plane `gated` holds ReLU's result, but any other activation's input."""
    if ACTIVATION != 0:
        saved = activate(saved, slope, ACTIVATION)
    return saved


@triton.jit
def dropped(
    tile: tl.tensor, video: tl.tensor, t: tl.tensor, c: tl.tensor, seeds: tl.tensor,
    layer: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if seeds is not None:
        offset = tl.full((), 0, tl.int32)
        tile = drop(tile, video, t, c, seeds + layer, offset, threshold, keep_scale)
    return tile


@triton.jit
def store_pair(
    to: tl.tensor, row: tl.tensor, c: tl.tensor, first: tl.tensor, second: tl.tensor
) -> None:
    to += row.to(tl.int64) * 2 * c.shape[0]
    tl.store(to + c, first)
    tl.store(to + c.shape[0] + c, second)


@triton.jit
def load_pair(
    pairs: tl.tensor, video: tl.tensor, c: tl.tensor, BLOCK_C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    pairs += video.to(tl.int64) * 2 * BLOCK_C
    return tl.load(pairs + c)[None, :], tl.load(pairs + BLOCK_C + c)[None, :]


@triton.jit
def dilated_of(weights: tl.tensor, layer: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """One layer's part of what `packed_layers` returns."""
    return weights + layer * ((3 * C * C + 7) // 8 * 8)


@triton.jit
def norm_of(
    norms: tl.tensor, slot: tl.tensor, frames: tl.tensor, BLOCK_C: tl.constexpr
) -> tl.tensor:
    videos = tl.num_programs(0) // tl.cdiv(frames, BLOCK_T)
    return norms + slot.to(tl.int64) * videos * 2 * BLOCK_C


@triton.jit(do_not_specialize=LAYER_RUN_TIME)
def gate(
    layer: int,
    slot: int,
    step: int,
    wide: tl.tensor,
    weights: tl.tensor,
    parameters: tl.tensor,
    tile_sums: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    rows: tl.int64,
    slope: float,
    ACTIVATION: tl.constexpr,
    C: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Writes the plane `gated`, and each tile's sum and sum of squared deviations for the norm."""
    video, t, length = locate(lengths, frames)
    c, bias = tl.arange(0, BLOCK_C), parameters + layer * SIZE + 3 * C * C
    x, gated, _ = wide_planes(wide, slot, rows, C)
    weights = dilated_of(weights, layer, C)
    sums = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    # The added zero hides the count from LLVM, which would unroll the loop until it spills.
    for tap in range(loop_bound(3 + tl.minimum(frames, 0))):
        tile = load_tile(x, video, t + (tap - 1) * step, c, length, frames, C, True)
        right = load_weights(weights, tap, c, c, C, C)
        sums = dot(tile.to(right.dtype), right, sums, PRECISION)
    sums += tl.load(bias + c, c < C, other=0.0)[None, :]
    real = inside(t, c, length, C)
    if ACTIVATION == 0:
        sums = tl.where((sums < 0) | ~real, 0.0, sums)
    store_tile(gated, sums, video, t, c, frames, C, True)
    if ACTIVATION != 0:
        sums = tl.where(real, activate(sums, slope, ACTIVATION), 0.0)
    total = tl.sum(sums, 0)
    count = tl.minimum(tl.maximum(length - tl.min(t), 1), BLOCK_T)
    centred = tl.where(real, sums - total[None, :] / count, 0.0)
    store_pair(tile_sums, tl.program_id(0), c, total, tl.sum(centred * centred, 0))


@triton.jit(do_not_specialize=LAYER_RUN_TIME)
def add_tiles(
    slot: int,
    tile_sums: tl.tensor,
    result: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    BACKWARD: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Forward: each channel's mean and inverse deviation. Backward: the means of the two sums."""
    video, c = tl.program_id(0), tl.program_id(1) * SUMMED_CHANNELS + tl.arange(0, SUMMED_CHANNELS)
    length = video_length(lengths, video, frames)
    tile_sums += video.to(tl.int64) * tl.cdiv(frames, BLOCK_T) * 2 * BLOCK_C + c[None, :]
    firsts = tl.zeros((_SUMMED_TILES, SUMMED_CHANNELS), tl.float64)
    seconds = tl.zeros((_SUMMED_TILES, SUMMED_CHANNELS), tl.float64)
    for start in range(0, loop_bound(tl.cdiv(length, BLOCK_T)), _SUMMED_TILES):
        tile = (start + tl.arange(0, _SUMMED_TILES))[:, None]
        count = tl.minimum(length - tile * BLOCK_T, BLOCK_T)
        pointers = tile_sums + tile.to(tl.int64) * 2 * BLOCK_C
        first = tl.load(pointers, count > 0, other=0.0).to(tl.float64)
        firsts += first
        seconds += tl.load(pointers + BLOCK_C, count > 0, other=0.0).to(tl.float64)
        if not BACKWARD:
            seconds += first * first / tl.maximum(count, 1).to(tl.float64)
    frame_count = tl.maximum(length, 1).to(tl.float64)
    mean, other = tl.sum(firsts, 0) / frame_count, tl.sum(seconds, 0) / frame_count
    if not BACKWARD:
        other = 1 / tl.sqrt(tl.abs(other - mean * mean) + EPSILON)
    result += (video.to(tl.int64) + slot * tl.num_programs(0)) * 2 * BLOCK_C + c
    tl.store(result, mean.to(tl.float32))
    tl.store(result + BLOCK_C, other.to(tl.float32))


@triton.jit(do_not_specialize=LAYER_RUN_TIME)
def project(
    layer: int,
    slot: int,
    wide: tl.tensor,
    narrow: tl.tensor,
    norms: tl.tensor,
    memory: tl.tensor,
    parameters: tl.tensor,
    biases: tl.tensor,
    lengths: tl.tensor,
    frame_mask: tl.tensor,
    frames: int,
    rows: tl.int64,
    slope: float,
    ACTIVATION: tl.constexpr,
    C: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    video, t, length = locate(lengths, frames)
    c, d = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_D)
    OPERAND: tl.constexpr = narrow.dtype.element_ty
    gated = plane(wide, 3 * slot + 1, rows, C)
    q, k, v, _ = four_planes(narrow, slot, rows, max(D, DV))
    query = parameters + layer * SIZE + C * (3 * C + 1)
    mean, factor = load_pair(norm_of(norms, slot, frames, BLOCK_C), video, c, BLOCK_C)
    normed = gated_of(load_tile(gated, video, t, c, length, frames, C, True), slope, ACTIVATION)
    normed = (normed - mean) * factor
    result = times(normed, query, d, C, D, False, OPERAND, PRECISION)
    store_tile(q, result, video, t, d, frames, D, True)
    result = times(normed, query + D * (C + 1), d, C, D, False, OPERAND, PRECISION)
    store_tile(k, result, video, t, d, frames, D, True)
    if memory is not None:
        normed = load_tile(memory, video, t, c, length, frames, C, True).to(tl.float32)
    result = times(normed, query + 2 * D * (C + 1), d, C, DV, False, OPERAND, PRECISION)
    if frame_mask is not None:
        shown = load_frames(frame_mask, video, t, length, frames)
        result *= shown[:, None]
        bias = tl.log((shown + SOFT_WEIGHT) / (1 + SOFT_WEIGHT))
        tl.store(biases + video.to(tl.int64) * frames + t, bias, t < frames)
    store_tile(v, result, video, t, d, frames, DV, True)


@triton.jit(do_not_specialize=LAYER_RUN_TIME)
def finish(
    layer: int,
    slot: int,
    y_plane: int,
    wide: tl.tensor,
    narrow: tl.tensor,
    parameters: tl.tensor,
    y: tl.tensor,
    SAVE: tl.constexpr,
    alpha: float,
    seeds: tl.tensor,
    threshold: int,
    keep_scale: float,
    lengths: tl.tensor,
    frame_mask: tl.tensor,
    frames: int,
    rows: tl.int64,
    slope: float,
    ACTIVATION: tl.constexpr,
    C: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    video, t, length = locate(lengths, frames)
    c, d = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_D)
    OPERAND: tl.constexpr = narrow.dtype.element_ty
    x, gated, mixed = wide_planes(wide, slot, rows, C)
    attended, y = plane(narrow, 4 * slot + 3, rows, max(D, DV)), plane(y, y_plane, rows, C)
    pointwise, real = parameters + (layer + 1) * SIZE - C * (C + 1), inside(t, c, length, C)
    values = load_tile(attended, video, t, d, length, frames, DV, True).to(tl.float32)
    values = activate(values, slope, ACTIVATION)
    sums = alpha * times(values, pointwise - C * (DV + 1), c, DV, C, False, OPERAND, PRECISION)
    sums = masked(sums, frame_mask, video, t, length, frames)
    sums += gated_of(load_tile(gated, video, t, c, length, frames, C, True), slope, ACTIVATION)
    sums = tl.where(real, sums, 0.0)
    if SAVE:
        store_tile(mixed, sums, video, t, c, frames, C, True)
    sums = times(sums, pointwise, c, C, C, False, OPERAND, PRECISION)
    sums = dropped(sums, video, t, c, seeds, layer, threshold, keep_scale)
    sums += load_tile(x, video, t, c, length, frames, C, True).to(tl.float32)
    sums = masked(sums, frame_mask, video, t, length, frames)
    store_tile(y, tl.where(real, sums, 0.0), video, t, c, frames, C, True)
