"""How the attention stack's kernels find a layer's tensors, and the attention on those tensors.

A buffer has a few planes for each layer. A plane is a dense, channels-last batch with room for
`rows` frames, a multiple of eight. The kernels find their own planes, because a view for each would
cost the host more than the launch's other arguments do.

    wide            x, gated, mixed
    narrow          q, k, v, attended
    wide_grads      the gradient of dilated(x), the norm's result, those of out and pointwise
    narrow_grads    the gradients of q, k and v, and act(attended)
    passing         the gradient of attended, and with a mask that of v · mask; all layers share it

If nothing is saved for backward, every layer has slot 0. Otherwise its slot is its index.
"""

import triton
import triton.language as tl

from dass_kernels.triton.window_attention import RUN_TIME, attend, key_grads, query_grads


@triton.jit
def plane(buffer: tl.tensor, index: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    # Dividing and multiplying tells the compiler that the plane stays aligned.
    return buffer + rows // 8 * index * (8 * WIDTH)


@triton.jit
def wide_planes(wide: tl.tensor, slot: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> tl.tuple:
    first = plane(wide, 3 * slot, rows, C)
    return first, plane(first, 1, rows, C), plane(first, 2, rows, C)


@triton.jit
def four_planes(
    buffer: tl.tensor, slot: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    first = plane(buffer, 4 * slot, rows, WIDTH)
    third = plane(first, 2, rows, WIDTH)
    return first, plane(first, 1, rows, WIDTH), third, plane(third, 1, rows, WIDTH)


@triton.jit(do_not_specialize=(*RUN_TIME, "slot", "rows"))
def attend_layer(
    slot: int,
    block: int,
    before: int,
    after: int,
    kind: int,
    narrow: tl.tensor,
    log_sums: tl.tensor,
    lengths: tl.tensor,
    biases: tl.tensor,
    frames: int,
    rows: tl.int64,
    scale: float,
    D: tl.constexpr,
    DV: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    q, k, v, attended = four_planes(narrow, slot, rows, max(D, DV))
    attend(
        q, k, v, attended, plane(log_sums, slot, rows, 1), lengths, biases,
        frames, block, before, after, kind, scale, D, DV, True, PRECISION,
    )  # fmt: skip


@triton.jit(do_not_specialize=(*RUN_TIME, "slot", "rows"))
def attend_layer_backward(
    slot: int,
    block: int,
    before: int,
    after: int,
    kind: int,
    narrow: tl.tensor,
    narrow_grads: tl.tensor,
    passing: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    lengths: tl.tensor,
    biases: tl.tensor,
    frames: int,
    rows: tl.int64,
    scale: float,
    D: tl.constexpr,
    DV: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """All gradients in one launch, given the mean terms. The keys' programs take longer."""
    q, k, v, _ = four_planes(narrow, slot, rows, max(D, DV))
    grad_q, grad_k, grad_v, _ = four_planes(narrow_grads, slot, rows, max(D, DV))
    if biases is not None:
        grad_v = plane(passing, 1, rows, max(D, DV))
    log_sums = plane(log_sums, slot, rows, 1)
    if tl.program_id(2) == 0:
        key_grads(
            q, k, v, passing, grad_k, grad_v, log_sums, means, lengths, biases,
            frames, block, before, after, kind, scale, D, DV, True, PRECISION,
        )  # fmt: skip
    else:
        query_grads(
            q, k, v, None, passing, grad_q, log_sums, means, lengths, biases,
            frames, block, before, after, kind, scale, D, DV, True, PRECISION,
        )  # fmt: skip
