"""Trains overlapping classes. Each combination that occurs is numbered like a class of its own, so
that batches and augmentation need only one label for each frame. The loss looks the classes up.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dass.data.videos import Video
from dass.metrics.labelling import UNKNOWN, known_frames
from dass.models.segmenter import Output


def numbered_combinations(videos: Sequence[Video]) -> tuple[list[Video], NDArray[np.int8]]:
    """The videos with (frames,) labels, and the (combinations, classes) that those index."""
    starts = [np.flatnonzero(np.diff(v.labels, axis=0, prepend=2).any(1)) for v in videos]
    rows = np.concatenate([video.labels[own] for video, own in zip(videos, starts, strict=True)])
    table, numbers = np.unique(rows, axis=0, return_inverse=True)
    numbers = np.where(known_frames(rows), numbers.ravel(), UNKNOWN)
    by_video = np.split(numbers, np.cumsum([len(own) for own in starts[:-1]], dtype=np.int64))
    return [
        replace(video, labels=own.repeat(np.diff(firsts, append=len(video.labels))))
        for video, firsts, own in zip(videos, starts, by_video, strict=True)
    ], table.astype(np.int8)


class TrackLoss(nn.Module):
    """A model's own loss, for labels that are numbers of combinations."""

    def __init__(self, table: NDArray[np.int8], loss: Callable[[Output, Tensor], Tensor]) -> None:
        super().__init__()
        # The last row serves the unknown frames.
        rows = np.pad(table, ((0, 1), (0, 0)), constant_values=UNKNOWN)
        self.table, self.loss = nn.Buffer(torch.from_numpy(rows).long()), loss

    def forward(self, output: Output, labels: Tensor) -> Tensor:
        return self.loss(output, self.table[labels.clamp(min=-1)].transpose(1, 2))
