"""Videos as the tensors that a model takes."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dass.data.dataset import Video
from dass.metrics.segments import segments
from dass.models.loss import IGNORED_LABEL

Normalization = dict[str, Tensor]


class Batch(NamedTuple):
    features: Tensor
    labels: Tensor
    lengths: Tensor | None


def measure_normalization(videos: Sequence[Video]) -> Normalization:
    frames = sum(len(video.labels) for video in videos)
    mean = np.sum([v.features().sum(1, np.float64, keepdims=True) for v in videos], 0) / frames
    variance = np.sum([np.square(v.features() - mean).sum(1, keepdims=True) for v in videos], 0)
    deviation = np.sqrt(variance / frames)
    # A constant channel is only centred.
    deviation[deviation <= 1e-7 * np.abs(mean)] = 1
    return {"mean": torch.tensor(mean).float(), "deviation": torch.tensor(deviation).float()}


def model_input(features: NDArray[np.float32], normalization: Normalization) -> Tensor:
    """(1, channels, frames)."""
    # torch takes neither read-only arrays nor negative strides.
    if not features.flags.writeable or min(features.strides) < 0:
        features = features.copy()
    x = torch.from_numpy(features)[None]
    return (x - normalization["mean"]) / normalization["deviation"] if normalization else x


def make_batch(videos: Sequence[Video], normalization: Normalization) -> Batch:
    inputs = [model_input(video.features(), normalization) for video in videos]
    if len(videos) == 1:
        return Batch(inputs[0], torch.from_numpy(videos[0].labels)[None], None)
    lengths = [len(video.labels) for video in videos]
    features = torch.zeros(len(videos), inputs[0].shape[1], max(lengths))
    labels = torch.full((len(videos), max(lengths)), IGNORED_LABEL)
    for row, (video, x, length) in enumerate(zip(videos, inputs, lengths, strict=True)):
        features[row, :, :length] = x[0]
        labels[row, :length] = torch.from_numpy(video.labels)
    return Batch(features, labels, torch.tensor(lengths))


def label_digest(video: Video, classes: Sequence[str]) -> str:
    runs = segments(classes[label] for label in video.labels.tolist())
    text = "".join(f"{label}\t{end}\n" for label, _, end in runs)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
