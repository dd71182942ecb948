"""The terms that ASRF, ED-TCN and BCN have beyond MS-TCN's loss.

Each term is computed for each video alone, and averaged over the videos that have frames.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dass.models.segmenter import Output
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL, labelled_frames
from dass_kernels.reference.padding import frame_counts


def mean_over_labelled(values: Tensor, labels: Tensor, output: Output) -> Tensor:
    """Averages over each video's labelled frames, and then over the videos."""
    counts = frame_counts(output.logits, output.lengths)
    counted = labelled_frames(labels, counts)
    means = torch.where(counted, values, 0).sum(1) / counted.sum(1).clamp(min=1)
    return means.sum() / (counts > 0).sum().clamp(min=1)


def median_frequency_weights(videos: Sequence[Tensor], classes: int) -> Tensor:
    """Each class's weight: the median frequency divided by its own, or 1 if it never occurs."""
    labels = torch.cat(list(videos))
    counts = labels[labels != IGNORED_LABEL].bincount(minlength=classes).float()
    return torch.where(counts > 0, counts[counts > 0].median() / counts, 1)
