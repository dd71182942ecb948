"""Measures the training videos, so that a recipe can be fitted to them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dass.data.dataset import Video
from dass.metrics.labelling import UNKNOWN
from dass.models.priors import runs_of

# The features are measured on about this many frames, from this many videos at most.
_FRAMES, _VIDEOS = 8192, 64
# The variance of the noise that dropping half of the standardised features adds. The second value
# stands for none, and only keeps the equations solvable.
_DROPOUT_NOISE, _NO_NOISE = 1.0, 0.01


class Lengths(NamedTuple):
    """What the labels show. Lengths are in frames."""

    longest_video: int
    median_video: float
    median_segment: float
    # The tenth percentile of all segments, or the median of the briefest class if that is less.
    brief_segment: float
    # The deviation of the logarithm of a class's segment lengths, for the median class.
    spread: float


class Redundancy(NamedTuple):
    """What survives if half of the features are dropped. Each is a share, from 0 to 1."""

    # Of a channel's variance. Independent channels keep a half.
    variance: float
    # Of what a linear classifier can tell about the classes.
    class_information: float


def measure_lengths(videos: Sequence[Video]) -> Lengths:
    runs = [runs_of(torch.from_numpy(video.labels)) for video in videos]
    classes, lengths = (torch.cat(parts).numpy() for parts in zip(*runs, strict=True))
    by_class = [lengths[classes == label] for label in np.unique(classes)]
    spreads = [np.log(own).std() for own in by_class if len(own) > 1]
    return Lengths(
        max(len(video.labels) for video in videos),
        float(np.median([len(video.labels) for video in videos])),
        float(np.median(lengths)),
        float(min(np.percentile(lengths, 10), *map(np.median, by_class))),
        float(np.median(spreads or [0])),
    )


def measure_redundancy(videos: Sequence[Video]) -> Redundancy:
    x, labels = _sample(videos)
    x = x[x.std(1, correction=0) > 1e-7 * x.mean(1).abs()]
    if len(x) == 0 or len(labels.unique()) < 2:
        return Redundancy(0.0, 0.0)
    x = ((x - x.mean(1, keepdim=True)) / x.std(1, correction=0, keepdim=True)).float()
    covariance, identity = (x @ x.T).double() / len(labels), torch.eye(len(x))
    members = (labels[:, None] == labels.unique()).float()
    with_classes = (x @ members).double() / len(labels)

    factors = [
        torch.linalg.cholesky(covariance + noise * identity)
        for noise in (_DROPOUT_NOISE, _NO_NOISE)
    ]
    noisy, clean = (
        float((with_classes * torch.cholesky_solve(with_classes, own)).sum()) for own in factors
    )
    # With noise n, the trace of (C + n)⁻¹·C is the number of channels less n·trace((C + n)⁻¹).
    lost = 1 - _DROPOUT_NOISE * float(torch.cholesky_inverse(factors[0]).trace()) / len(x)
    return Redundancy(1 - lost, noisy / clean if clean > 0 else 0.0)


def _sample(videos: Sequence[Video]) -> tuple[Tensor, Tensor]:
    """Evenly spaced known frames, as (channels, frames) in float64, and their labels."""
    videos = videos[:: math.ceil(len(videos) / _VIDEOS)]
    known = [np.flatnonzero(video.labels != UNKNOWN) for video in videos]
    step = math.ceil(sum(map(len, known)) / _FRAMES) or 1
    pairs = [(video, own[::step]) for video, own in zip(videos, known, strict=True)]
    features = np.concatenate(
        [video.features()[:, own] for video, own in pairs], 1, dtype=np.float64
    )
    labels = np.concatenate([video.labels[own] for video, own in pairs])
    return torch.from_numpy(features), torch.from_numpy(labels)
