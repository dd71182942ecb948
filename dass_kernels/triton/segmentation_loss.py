"""Each frame's loss and gradient; csrc/cpu/segmentation_loss.cpp gives the formulas.

A program takes 32 frames of one stage, and goes through their classes 32 at a time.
"""

import triton
import triton.language as tl
from torch import Tensor

from dass_kernels.arguments import LossOperands
from dass_kernels.triton.arguments import LAUNCH, count_tiles
from dass_kernels.triton.tiles import RUN_TIME, inside, load_tile, locate, store_tile

BLOCK_N = tl.constexpr(32)


@triton.jit
def _normalizers(
    logits: tl.tensor,
    row: tl.tensor,
    t: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Two terms per frame. A logit minus the first and then the second is its log-softmax."""
    largest = tl.full((t.shape[0], 1), -3e38, tl.float32)
    total = tl.zeros((t.shape[0], 1), tl.float32)
    for first in range(0, C, BLOCK_N):
        c = first + tl.arange(0, BLOCK_N)
        tile = load_tile(logits, row, t, c, length, frames, C, False)
        tile = tl.where(c[None, :] < C, tile, -float("inf"))
        top = tl.maximum(largest, tl.max(tile, 1, keep_dims=True))
        total = total * tl.exp(largest - top) + tl.sum(tl.exp(tile - top), 1, keep_dims=True)
        largest = top
    return largest, tl.log(total)


@triton.jit(do_not_specialize=(*RUN_TIME, "videos"))
def _loss_and_gradient(
    logits: tl.tensor,
    labels: tl.tensor,
    entropy_weights: tl.tensor,
    jump_weights: tl.tensor,
    losses: tl.tensor,
    grad: tl.tensor,
    lengths: tl.tensor,
    videos: int,
    frames: int,
    cap: float,
    C: tl.constexpr,
) -> None:
    video, t, length = locate(lengths, frames)
    row = tl.program_id(1) * videos + video
    # Frame 0 serves as its own predecessor, so it adds no smoothing loss.
    before = tl.maximum(t - 1, 0)
    largest, log_total = _normalizers(logits, row, t, length, frames, C)
    largest_before, log_total_before = _normalizers(logits, row, before, length, frames, C)
    at = video.to(tl.int64) * frames + t
    label = tl.load(labels + at, t < length, other=0)[:, None]
    entropy_weight = tl.load(entropy_weights + at, t < length, other=0.0)[:, None]
    jump_weight = tl.load(jump_weights + video)

    loss, grad_total = tl.zeros(t.shape, tl.float32), tl.zeros(t.shape, tl.float32)
    # The first sweep sums over the classes, and the second needs that sum.
    for sweep in tl.static_range(2):
        for first in range(0, C, BLOCK_N):
            c = first + tl.arange(0, BLOCK_N)
            real = inside(t, c, length, C)
            own = load_tile(logits, row, t, c, length, frames, C, False) - largest - log_total
            earlier = load_tile(logits, row, before, c, length, frames, C, False)
            jump = own - (earlier - largest_before - log_total_before)
            capped, true = jump * jump > cap, label == c[None, :]
            slope = tl.where(capped, 0.0, 2 * jump_weight * jump)
            slope = tl.where(real, slope - tl.where(true, entropy_weight, 0.0), 0.0)
            if sweep == 0:
                terms = jump_weight * tl.where(capped, cap, jump * jump)
                terms -= tl.where(true, entropy_weight * own, 0.0)
                loss += tl.sum(tl.where(real, terms, 0.0), 1)
                grad_total += tl.sum(slope, 1)
            else:
                slope -= tl.where(real, tl.exp(own) * grad_total[:, None], 0.0)
                store_tile(grad, slope, row, t, c, frames, C, False)
    tl.store(losses + row.to(tl.int64) * frames + t, loss, t < frames)


def forward(
    labels: Tensor,
    stages: list[Tensor],
    lengths: Tensor | None,
    weights: Tensor | None,
    smoothing: float,
    cap: float,
) -> tuple[Tensor, Tensor]:
    operands = LossOperands.of(stages, labels, lengths, weights, smoothing)
    count, videos, classes, frames = operands.logits.shape
    if operands.logits.numel() > 0:
        _loss_and_gradient[count_tiles(stages[0]), count](
            *operands, lengths, videos, frames, cap, C=classes, **LAUNCH
        )
    return operands.losses.sum(), operands.grad
