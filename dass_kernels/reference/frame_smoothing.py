"""ASRF's smoothing term. As published, its softmaxes run over the frames."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dass_kernels.reference.padding import frame_counts, real_frames, zero_padding


def similarity(x: Tensor, lengths: Tensor | None, sigma: float) -> Tensor:
    """exp(−‖x[t] − x[t−1]‖ / (2·sigma²)), as (batch, frames − 1)."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    # A few channels at a time, so that the differences stay in the cache.
    squares = sum(zero_padding(part, lengths).diff().square().sum(1) for part in x.split(128, 1))
    assert isinstance(squares, Tensor)
    # The root's slope at zero is infinite, where a norm's is taken as zero.
    return (-squares.clamp(min=torch.finfo(squares.dtype).tiny).sqrt() / (2 * sigma**2)).exp()


def frame_smoothing(
    stages: Sequence[Tensor], weights: Tensor | None, lengths: Tensor | None, cap: float
) -> Tensor:
    """The mean of weights · min(Δ², cap) in each video, over the videos, summed over the stages."""
    counts = frame_counts(stages[0], lengths).clamp(0, stages[0].shape[2])
    logits = torch.stack(list(stages))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    later, earlier = logits[..., 1:], logits[..., :-1]
    real = real_frames(counts - 1, later.shape[3])
    if lengths is not None:
        # Finite, because a video of one frame would leave a softmax over nothing but −inf.
        later, earlier = torch.where(real, later, -1e30), torch.where(real, earlier, -1e30)
    jumps = (later.log_softmax(3) - earlier.log_softmax(3)).square().clamp(max=cap).mean(2).sum(0)
    jumps = jumps if weights is None else jumps * weights
    means = torch.where(real[:, 0], jumps, 0).sum(1) / (counts - 1).clamp(min=1)
    return means.sum() / (counts > 0).sum().clamp(min=1)
