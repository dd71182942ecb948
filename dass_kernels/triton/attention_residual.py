"""The kernels of ASFormer's layer other than its attention. attention_stack.py launches them.

    gated = relu(dilated(x))                      n = instance_norm(gated)
    attended = attention(query(n), key(n), value(memory or n))
    mixed = gated + alpha · out(relu(attended))   y = x + dropout(pointwise(mixed))

A program takes 32 frames of up to 64 channels. The norm needs the whole video, so in each
pass one launch writes each tile's sums, and a small launch adds them up. Tensors are dense and
channels last. The 1×1 weights are read directly from the layer's flat parameters.
"""

import triton
import triton.language as tl

from dass_kernels.reference import instance_norm
from dass_kernels.triton.dropout import drop
from dass_kernels.triton.tiles import (
    BLOCK_T,
    RUN_TIME,
    dot,
    inside,
    load_tile,
    load_weights,
    locate,
    loop_bound,
    store_tile,
    video_length,
)

EPSILON = tl.constexpr(instance_norm.EPSILON)
# A program of `add_tiles` sums this many channels, over this many tiles per step.
SUMMED_CHANNELS, _SUMMED_TILES = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def _times(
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
def _store_pair(
    to: tl.tensor, row: tl.tensor, c: tl.tensor, first: tl.tensor, second: tl.tensor
) -> None:
    to += row.to(tl.int64) * 2 * c.shape[0]
    tl.store(to + c, first)
    tl.store(to + c.shape[0] + c, second)


@triton.jit
def _load_pair(
    pairs: tl.tensor, video: tl.tensor, c: tl.tensor, BLOCK_C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    pairs += video.to(tl.int64) * 2 * BLOCK_C
    return tl.load(pairs + c)[None, :], tl.load(pairs + BLOCK_C + c)[None, :]


@triton.jit(do_not_specialize=RUN_TIME)
def gate(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    gated: tl.tensor,
    tile_sums: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    step: int,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Writes relu(dilated(x)), and each tile's sum and sum of squared deviations for the norm."""
    video, t, length = locate(lengths, frames)
    c = tl.arange(0, BLOCK_C)
    sums = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    # The added zero hides the count from LLVM, which would unroll the loop until it spills.
    for tap in range(loop_bound(3 + tl.minimum(frames, 0))):
        tile = load_tile(x, video, t + (tap - 1) * step, c, length, frames, C, True)
        right = load_weights(weights, tap, c, c, C, C)
        sums = dot(tile.to(right.dtype), right, sums, PRECISION)
    sums += tl.load(bias + c, c < C, other=0.0)[None, :]
    real = inside(t, c, length, C)
    sums = tl.where((sums < 0) | ~real, 0.0, sums)
    store_tile(gated, sums, video, t, c, frames, C, True)
    total = tl.sum(sums, 0)
    count = tl.minimum(tl.maximum(length - tl.min(t), 1), BLOCK_T)
    centred = tl.where(real, sums - total[None, :] / count, 0.0)
    _store_pair(tile_sums, tl.program_id(0), c, total, tl.sum(centred * centred, 0))


@triton.jit(do_not_specialize=RUN_TIME)
def add_tiles(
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
    result += video.to(tl.int64) * 2 * BLOCK_C + c
    tl.store(result, mean.to(tl.float32))
    tl.store(result + BLOCK_C, other.to(tl.float32))


@triton.jit(do_not_specialize=(*RUN_TIME, "layer"))
def project(
    gated: tl.tensor,
    norm: tl.tensor,
    memory: tl.tensor,
    parameters: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    layer: int,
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
    OPERAND: tl.constexpr = q.dtype.element_ty
    query = parameters + layer * SIZE + C * (3 * C + 1)
    mean, factor = _load_pair(norm, video, c, BLOCK_C)
    normed = (load_tile(gated, video, t, c, length, frames, C, True) - mean) * factor
    result = _times(normed, query, d, C, D, False, OPERAND, PRECISION)
    store_tile(q, result, video, t, d, frames, D, True)
    result = _times(normed, query + D * (C + 1), d, C, D, False, OPERAND, PRECISION)
    store_tile(k, result, video, t, d, frames, D, True)
    if memory is not None:
        normed = load_tile(memory, video, t, c, length, frames, C, True).to(tl.float32)
    result = _times(normed, query + 2 * D * (C + 1), d, C, DV, False, OPERAND, PRECISION)
    store_tile(v, result, video, t, d, frames, DV, True)


@triton.jit(do_not_specialize=(*RUN_TIME, "layer"))
def finish(
    x: tl.tensor,
    gated: tl.tensor,
    attended: tl.tensor,
    parameters: tl.tensor,
    mixed: tl.tensor,
    y: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    layer: int,
    alpha: float,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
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
    OPERAND: tl.constexpr = attended.dtype.element_ty
    pointwise, real = parameters + (layer + 1) * SIZE - C * (C + 1), inside(t, c, length, C)
    values = load_tile(attended, video, t, d, length, frames, DV, True).to(tl.float32)
    values = tl.where(values < 0, 0.0, values)
    sums = alpha * _times(values, pointwise - C * (DV + 1), c, DV, C, False, OPERAND, PRECISION)
    sums = tl.where(real, sums + load_tile(gated, video, t, c, length, frames, C, True), 0.0)
    if mixed is not None:
        store_tile(mixed, sums, video, t, c, frames, C, True)
    sums = _times(sums, pointwise, c, C, C, False, OPERAND, PRECISION)
    sums = drop(sums, video, t, c, seed, offset, threshold, keep_scale)
    sums += load_tile(x, video, t, c, length, frames, C, True).to(tl.float32)
    store_tile(y, tl.where(real, sums, 0.0), video, t, c, frames, C, True)


@triton.jit
def _gate_backward(
    upstream: tl.tensor,
    gated: tl.tensor,
    gated_grad: tl.tensor,
    norm: tl.tensor,
    norm_grad: tl.tensor,
    weights: tl.tensor,
    hidden_grad: tl.tensor,
    dilation_slot: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    step: tl.tensor,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The gradient of a layer's input. Each tap subtracts the norm's means from its own frames."""
    sums = tl.zeros((t.shape[0], c.shape[0]), tl.float32)
    if gated is not None:
        # Take half the channels at a time, in a rolled loop, to avoid spilling registers.
        HALVES: tl.constexpr = 2 if c.shape[0] > 32 else 1
        for index in tl.range(loop_bound(3 * HALVES + tl.minimum(frames, 0)), num_stages=2):
            tap = index // HALVES
            k = index % HALVES * (c.shape[0] // HALVES) + tl.arange(0, c.shape[0] // HALVES)
            source = t + (1 - tap) * step
            own = load_tile(gated, video, source, k, length, frames, C, True)
            grad = load_tile(gated_grad, video, source, k, length, frames, C, True)
            mean, factor = _load_pair(norm, video, k, c.shape[0])
            mean_grad, mean_product = _load_pair(norm_grad, video, k, c.shape[0])
            grad -= factor * (mean_grad + (own - mean) * factor * mean_product)
            grad = tl.where(own <= 0, 0.0, grad)
            store_tile(hidden_grad, grad, video, tl.where(tap == 1, t, -1), k, frames, C, True)
            right = load_weights(weights, tap, k, c, C, C)
            sums = dot(grad.to(right.dtype), right, sums, PRECISION)
        tl.store(dilation_slot, step, tl.program_id(0) == 0)
    sums += load_tile(upstream, video, t, c, length, frames, C, True).to(tl.float32)
    return tl.where(inside(t, c, length, C), sums, 0.0)


@triton.jit(do_not_specialize=(*RUN_TIME, "layer"))
def finish_backward(
    upstream: tl.tensor,
    gated_above: tl.tensor,
    gated_grad_above: tl.tensor,
    norm_above: tl.tensor,
    norm_grad_above: tl.tensor,
    weights_above: tl.tensor,
    hidden_grad_above: tl.tensor,
    dilation_slot: tl.tensor,
    step: int,
    grad: tl.tensor,
    attended: tl.tensor,
    parameters: tl.tensor,
    branch_grad: tl.tensor,
    mixed_grad: tl.tensor,
    out_input: tl.tensor,
    out_grad: tl.tensor,
    attended_grad: tl.tensor,
    means: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    layer: int,
    alpha: float,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    C: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Finishes the backward pass of the layer above, if any, and starts this layer's, if any."""
    video, t, length = locate(lengths, frames)
    # If a chain of products ends in a narrow one, Triton picks a layout that idles half the warps.
    c, d = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_C if BLOCK_C > BLOCK_D else BLOCK_D)
    sums = _gate_backward(
        upstream, gated_above, gated_grad_above, norm_above, norm_grad_above, weights_above,
        hidden_grad_above, dilation_slot, video, t, c, length, frames, step, C, PRECISION,
    )  # fmt: skip
    store_tile(grad, sums, video, t, c, frames, C, True)
    if attended is not None:
        OPERAND: tl.constexpr = attended.dtype.element_ty
        pointwise = parameters + (layer + 1) * SIZE - C * (C + 1)
        sums = drop(sums, video, t, c, seed, offset, threshold, keep_scale)
        store_tile(branch_grad, sums, video, t, c, frames, C, True)
        sums = _times(sums, pointwise, c, C, C, True, OPERAND, PRECISION)
        store_tile(mixed_grad, sums, video, t, c, frames, C, True)
        sums = tl.where(inside(t, c, length, C), alpha * sums, 0.0)
        store_tile(out_grad, sums, video, t, c, frames, C, True)
        values = load_tile(attended, video, t, d, length, frames, DV, True).to(tl.float32)
        store_tile(out_input, tl.where(values < 0, 0.0, values), video, t, d, frames, DV, True)
        grads = _times(sums, pointwise - C * (DV + 1), d, C, DV, True, OPERAND, PRECISION)
        # Round as the attention's kernels will, so that the softmax's gradient terms cancel.
        grads = tl.where(values <= 0, 0.0, grads).to(OPERAND).to(tl.float32)
        store_tile(attended_grad, grads, video, t, d, frames, DV, True)
        tl.store(means + video.to(tl.int64) * frames + t, tl.sum(grads * values, 1), t < frames)


@triton.jit(do_not_specialize=(*RUN_TIME, "layer"))
def project_backward(
    gated: tl.tensor,
    norm: tl.tensor,
    parameters: tl.tensor,
    q_grad: tl.tensor,
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    mixed_grad: tl.tensor,
    normed_copy: tl.tensor,
    gated_grad: tl.tensor,
    memory_grad: tl.tensor,
    tile_sums: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    layer: int,
    C: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`gated_grad` still lacks the norm's two mean terms. Their sums are written to `tile_sums`."""
    video, t, length = locate(lengths, frames)
    c, d = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_D)
    OPERAND: tl.constexpr = q_grad.dtype.element_ty
    query, real = parameters + layer * SIZE + C * (3 * C + 1), inside(t, c, length, C)
    grad = load_tile(q_grad, video, t, d, length, frames, D, True)
    sums = _times(grad, query, c, D, C, True, OPERAND, PRECISION)
    grad = load_tile(k_grad, video, t, d, length, frames, D, True)
    sums += _times(grad, query + D * (C + 1), c, D, C, True, OPERAND, PRECISION)
    grad = load_tile(v_grad, video, t, d, length, frames, DV, True)
    values = _times(grad, query + 2 * D * (C + 1), c, DV, C, True, OPERAND, PRECISION)
    if memory_grad is None:
        sums += values
    else:
        values += load_tile(memory_grad, video, t, c, length, frames, C, True)
        store_tile(memory_grad, tl.where(real, values, 0.0), video, t, c, frames, C, True)
    sums = tl.where(real, sums, 0.0)
    mean, factor = _load_pair(norm, video, c, BLOCK_C)
    normed = (load_tile(gated, video, t, c, length, frames, C, True) - mean) * factor
    store_tile(normed_copy, normed, video, t, c, frames, C, True)
    _store_pair(tile_sums, tl.program_id(0), c, tl.sum(sums, 0), tl.sum(sums * normed, 0))
    sums = factor * sums + load_tile(mixed_grad, video, t, c, length, frames, C, True)
    store_tile(gated_grad, sums, video, t, c, frames, C, True)
