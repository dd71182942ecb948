"""Semi-Markov Viterbi. The NumPy form defines it, and runs where the CPU kernels do not."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from dass_kernels import dispatch
from dass_kernels.cpu import recordings


def segment_path(
    cuts: NDArray[np.int64],
    evidence: NDArray[np.float32],
    tables: Sequence[NDArray[np.float64]],
    window: int,
) -> NDArray[np.int64]:
    """The best class of each piece, with at most `window` pieces in a segment.

    `evidence` is (pieces, classes), and `tables` are those of `SegmentPriors.tables`.
    """
    if recordings.is_available(dispatch.requested()):
        scores, *given = map(torch.from_numpy, (evidence, *tables))
        return recordings.segment_path(torch.from_numpy(cuts), scores, given, window).numpy()

    first, last, between, mean, factor = tables
    every = np.arange(len(mean))
    # The recent cuts, in a ring: each one's frame, and the best score of starting each class
    # there, less the evidence before it.
    frames, entries = np.zeros(window), np.zeros((len(mean), window))
    spans = np.empty(evidence.shape, np.min_scalar_type(window))
    previous = np.empty(evidence.shape, np.min_scalar_type(len(mean)))
    total, entering = np.zeros(len(mean)), first
    for piece, own in enumerate(evidence):
        frames[piece % window], entries[:, piece % window] = cuts[piece], entering - total
        total += own
        known = min(piece + 1, window)
        log_lengths = np.log(cuts[piece + 1] - frames[:known])
        scores = entries[:, :known] - np.square((log_lengths - mean) * factor)
        starts = scores.argmax(1)
        ending = scores[every, starts] + total
        onward = ending[:, None] + between
        spans[piece], previous[piece] = (piece - starts) % window + 1, onward.argmax(0)
        entering = onward[previous[piece], every]

    classes = np.empty(len(evidence), np.int64)
    stop, label = len(evidence), (ending + last).argmax()
    while stop:
        start = stop - int(spans[stop - 1, label])
        classes[start:stop] = label
        stop, label = start, previous[start - 1, label]
    return classes
