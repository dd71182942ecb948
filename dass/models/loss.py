"""The terms that ASRF, ED-TCN and BCN have beyond MS-TCN's loss.

Each term is computed for each video alone, and averaged over the videos that have frames.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import dass_kernels as dk
from dass.models.segmenter import Output
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL, labelled_frames
from dass_kernels.reference.padding import frame_counts, real_frames, zero_padding


def mean_over_labelled(values: Tensor, labels: Tensor, output: Output) -> Tensor:
    counts = frame_counts(output.logits, output.lengths)
    return _mean_over_videos(values, labelled_frames(labels, counts), counts)


def _mean_over_videos(values: Tensor, counted: Tensor, counts: Tensor) -> Tensor:
    """Averages over each video's `counted` frames, and then over the videos."""
    means = torch.where(counted, values, 0).sum(1) / counted.sum(1).clamp(min=1)
    return means.sum() / (counts > 0).sum().clamp(min=1)


def median_frequency_weights(videos: Sequence[Tensor], classes: int) -> Tensor:
    """Each class's weight: the median frequency divided by its own, or 1 if it never occurs."""
    labels = torch.cat(list(videos))
    counts = labels[labels != IGNORED_LABEL].bincount(minlength=classes).float()
    return torch.where(counts > 0, counts[counts > 0].median() / counts, 1)


def weighted_cross_entropy(output: Output, labels: Tensor, class_weights: Tensor) -> Tensor:
    """Cross-entropy with a weight for each class, summed over the stages."""
    weights = class_weights[labels.clamp(0, len(class_weights) - 1)]
    return dk.segmentation_loss(
        output.stages, labels, lengths=output.lengths, smoothing=0, weights=weights
    )


def smoothing_over_time(output: Output, similarity: Tensor | None = None) -> Tensor:
    """ASRF's smoothing, summed over the stages. As published, its softmaxes run over time."""
    steps = frame_counts(output.logits, output.lengths) - 1
    real = real_frames(steps, output.logits.shape[2] - 1)
    logits = torch.stack(output.stages)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    later, earlier = logits[..., 1:], logits[..., :-1]
    if output.lengths is not None:
        # Finite, because a video of one frame would leave a softmax over nothing but −inf.
        later, earlier = torch.where(real, later, -1e30), torch.where(real, earlier, -1e30)
    jumps = (later.log_softmax(3) - earlier.log_softmax(3)).square().clamp(max=16).mean(2).sum(0)
    jumps = jumps if similarity is None else jumps * similarity
    return _mean_over_videos(jumps, real[:, 0], steps + 1)


def neighbour_similarity(x: Tensor, lengths: Tensor | None) -> Tensor:
    """exp(−‖x[t] − x[t−1]‖ / 2), as (batch, frames − 1)."""
    # A few channels at a time, so that the differences stay in the cache.
    squares = sum(zero_padding(part, lengths).diff().square().sum(1) for part in x.split(128, 1))
    assert isinstance(squares, Tensor)
    # The root's slope at zero is infinite, where a norm's is taken as zero.
    return (-squares.clamp(min=torch.finfo(squares.dtype).tiny).sqrt() / 2).exp()
