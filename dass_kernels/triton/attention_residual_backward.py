"""The backward kernels of the layer that attention_residual.py defines, with the same tiles."""

import triton
import triton.language as tl

from dass_kernels.triton.activation import activate, activation_grad
from dass_kernels.triton.attention_planes import four_planes, plane
from dass_kernels.triton.attention_residual import (
    LAYER_RUN_TIME,
    dilated_of,
    dropped,
    gated_of,
    load_pair,
    masked,
    norm_of,
    store_pair,
    times,
)
from dass_kernels.triton.tiles import (
    dot,
    inside,
    load_tile,
    load_weights,
    locate,
    loop_bound,
    store_tile,
)


@triton.jit
def _gate_backward(
    upstream: tl.tensor,
    wide: tl.tensor,
    wide_grads: tl.tensor,
    gated_grad: tl.tensor,
    norms: tl.tensor,
    norm_grad: tl.tensor,
    weights: tl.tensor,
    dilations: tl.tensor,
    layer: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    slope: tl.tensor,
    ACTIVATION: tl.constexpr,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The gradient of a layer's input. Each tap subtracts the norm's means from its own frames."""
    sums = tl.zeros((t.shape[0], c.shape[0]), tl.float32)
    if wide is not None:
        gated, norm = plane(wide, 3 * layer + 1, rows, C), norm_of(norms, layer, frames, c.shape[0])
        hidden_grad = plane(wide_grads, 4 * layer, rows, C)
        weights = dilated_of(weights, layer, C)
        # Take half the channels at a time, in a rolled loop, to avoid spilling registers.
        HALVES: tl.constexpr = 2 if c.shape[0] > 32 else 1
        for index in tl.range(loop_bound(3 * HALVES + tl.minimum(frames, 0)), num_stages=2):
            tap = index // HALVES
            k = index % HALVES * (c.shape[0] // HALVES) + tl.arange(0, c.shape[0] // HALVES)
            source = t + (1 - tap) * step
            own = load_tile(gated, video, source, k, length, frames, C, True)
            grad = load_tile(gated_grad, video, source, k, length, frames, C, True)
            mean, factor = load_pair(norm, video, k, c.shape[0])
            mean_grad, mean_product = load_pair(norm_grad, video, k, c.shape[0])
            centred = gated_of(own, slope, ACTIVATION) - mean
            grad -= factor * (mean_grad + centred * factor * mean_product)
            grad = activation_grad(own, grad, slope, ACTIVATION)
            if ACTIVATION != 0:
                # ReLU is closed on the zeros that are loaded outside the video.
                grad = tl.where(inside(source, k, length, C), grad, 0.0)
            store_tile(hidden_grad, grad, video, tl.where(tap == 1, t, -1), k, frames, C, True)
            right = load_weights(weights, tap, k, c, C, C)
            sums = dot(grad.to(right.dtype), right, sums, PRECISION)
        tl.store(dilations + layer, step, tl.program_id(0) == 0)
    sums += load_tile(upstream, video, t, c, length, frames, C, True).to(tl.float32)
    return tl.where(inside(t, c, length, C), sums, 0.0)


@triton.jit(do_not_specialize=LAYER_RUN_TIME)
def finish_backward(
    layer: int,
    step: int,
    upstream: tl.tensor,
    grad: tl.tensor,
    wide_grads: tl.tensor,
    wide: tl.tensor,
    gated_grad: tl.tensor,
    norms: tl.tensor,
    norm_grad: tl.tensor,
    weights: tl.tensor,
    dilations: tl.tensor,
    narrow: tl.tensor,
    narrow_grads: tl.tensor,
    passing: tl.tensor,
    parameters: tl.tensor,
    mixed_grad: tl.tensor,
    means: tl.tensor,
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
    """Finishes the backward pass of the layer above, if any, and starts this layer's, if any."""
    video, t, length = locate(lengths, frames)
    # If a chain of products ends in a narrow one, Triton picks a layout that idles half the warps.
    c, d = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_C if BLOCK_C > BLOCK_D else BLOCK_D)
    sums = _gate_backward(
        upstream, wide, wide_grads, gated_grad, norms, norm_grad, weights, dilations, layer + 1,
        video, t, c, length, frames, rows, step, slope, ACTIVATION, C, PRECISION,
    )  # fmt: skip
    if narrow is not None:
        sums = masked(sums, frame_mask, video, t, length, frames)
    store_tile(grad, sums, video, t, c, frames, C, True)
    if narrow is not None:
        OPERAND: tl.constexpr = narrow.dtype.element_ty
        _, _, out_grad, branch_grad = four_planes(wide_grads, layer, rows, C)
        attended = plane(narrow, 4 * layer + 3, rows, max(D, DV))
        out_input = plane(narrow_grads, 4 * layer + 3, rows, max(D, DV))
        pointwise = parameters + (layer + 1) * SIZE - C * (C + 1)
        sums = dropped(sums, video, t, c, seeds, layer, threshold, keep_scale)
        store_tile(branch_grad, sums, video, t, c, frames, C, True)
        sums = times(sums, pointwise, c, C, C, True, OPERAND, PRECISION)
        store_tile(mixed_grad, sums, video, t, c, frames, C, True)
        sums = masked(sums, frame_mask, video, t, length, frames)
        sums = tl.where(inside(t, c, length, C), alpha * sums, 0.0)
        store_tile(out_grad, sums, video, t, c, frames, C, True)
        values = load_tile(attended, video, t, d, length, frames, DV, True).to(tl.float32)
        store_tile(out_input, activate(values, slope, ACTIVATION), video, t, d, frames, DV, True)
        grads = times(sums, pointwise - C * (DV + 1), d, C, DV, True, OPERAND, PRECISION)
        # Round as the attention's kernels will, so that the softmax's gradient terms cancel.
        grads = activation_grad(values, grads, slope, ACTIVATION).to(OPERAND).to(tl.float32)
        store_tile(passing, grads, video, t, d, frames, DV, True)
        tl.store(means + video.to(tl.int64) * frames + t, tl.sum(grads * values, 1), t < frames)


@triton.jit(do_not_specialize=LAYER_RUN_TIME)
def project_backward(
    layer: int,
    wide: tl.tensor,
    wide_grads: tl.tensor,
    narrow_grads: tl.tensor,
    passing: tl.tensor,
    norms: tl.tensor,
    parameters: tl.tensor,
    mixed_grad: tl.tensor,
    gated_grad: tl.tensor,
    memory_grad: tl.tensor,
    tile_sums: tl.tensor,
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
    """`gated_grad` still lacks the norm's two mean terms. Their sums are written to `tile_sums`."""
    video, t, length = locate(lengths, frames)
    c, d = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_D)
    OPERAND: tl.constexpr = narrow_grads.dtype.element_ty
    gated = plane(wide, 3 * layer + 1, rows, C)
    normed_copy = plane(wide_grads, 4 * layer + 1, rows, C)
    q_grad, k_grad, v_grad, _ = four_planes(narrow_grads, layer, rows, max(D, DV))
    query, real = parameters + layer * SIZE + C * (3 * C + 1), inside(t, c, length, C)
    grad = load_tile(q_grad, video, t, d, length, frames, D, True)
    sums = times(grad, query, c, D, C, True, OPERAND, PRECISION)
    grad = load_tile(k_grad, video, t, d, length, frames, D, True)
    sums += times(grad, query + D * (C + 1), c, D, C, True, OPERAND, PRECISION)
    if frame_mask is None:
        grad = load_tile(v_grad, video, t, d, length, frames, DV, True)
    else:
        grad = load_tile(plane(passing, 1, rows, max(D, DV)), video, t, d, length, frames, DV, True)
        grad = masked(grad.to(tl.float32), frame_mask, video, t, length, frames)
        store_tile(v_grad, grad, video, t, d, frames, DV, True)
    values = times(grad, query + 2 * D * (C + 1), c, DV, C, True, OPERAND, PRECISION)
    if memory_grad is None:
        sums += values
    else:
        values += load_tile(memory_grad, video, t, c, length, frames, C, True)
        store_tile(memory_grad, tl.where(real, values, 0.0), video, t, c, frames, C, True)
    sums = tl.where(real, sums, 0.0)
    mean, factor = load_pair(norm_of(norms, layer, frames, BLOCK_C), video, c, BLOCK_C)
    normed = gated_of(load_tile(gated, video, t, c, length, frames, C, True), slope, ACTIVATION)
    normed = (normed - mean) * factor
    store_tile(normed_copy, normed, video, t, c, frames, C, True)
    store_pair(tile_sums, tl.program_id(0), c, tl.sum(sums, 0), tl.sum(sums * normed, 0))
    sums = factor * sums + load_tile(mixed_grad, video, t, c, length, frames, C, True)
    store_tile(gated_grad, sums, video, t, c, frames, C, True)
