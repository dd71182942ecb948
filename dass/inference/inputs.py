"""Checks a video's features against a run's, and standardises them with the run's statistics."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dass.data.dataset import Video
from dass.data.feature_files import open_features, wrap_features
from dass.data.features import Features, Scratch
from dass.data.options import ReadOptions
from dass.data.origins import Extraction
from dass.data.poses import PoseRecipe

Source = NDArray[Any] | Tensor | Path | str | Features
# Each channel's `mean` and `deviation` as (channels, 1), or empty if features are used as they are.
Normalization = dict[str, Tensor]


def open_input(
    source: Source,
    options: ReadOptions,
    channels: int,
    columns: list[str] | None,
    extraction: Extraction | None,
    check_length: Callable[[int, str], None] = lambda frames, source: None,
    scratch: Scratch | None = None,
    poses: PoseRecipe | None = None,
    pace: Callable[[Features], float] = lambda features: 1,
    with_digest: bool = False,
) -> Features:
    """`check_length` may refuse a long video before its values are read.

    `channels` is the width of the source. `poses` are derived from it at its `pace`.
    """
    if isinstance(source, Features):
        check_length(source.frames, source.source)
        return source
    scratch = scratch or Scratch()
    if isinstance(source, Path | str):
        file = open_features(Path(source), options.for_run(columns), scratch).for_run(
            channels, columns
        )
        file = file.unlabelled(options.fill_gaps)
        if extraction:
            extraction.check(file.origin, file.source)
    elif isinstance(source, Tensor):
        file = wrap_features(source.detach().float().cpu().numpy())
    else:
        file = wrap_features(np.asarray(source))
    features = file.for_width(channels, options.layout)
    check_length(features.frames, features.source)
    used = features.frames if with_digest else None
    return file.checked(features, columns, options.fill_gaps, scratch, used, poses, pace(features))


class ChannelStats(NamedTuple):
    frames: int
    mean: NDArray[np.float64]  # (channels, 1)
    variance: NDArray[np.float64]


def measure_channels(videos: Sequence[Video]) -> ChannelStats:
    frames = sum(len(video.labels) for video in videos)
    mean = np.sum([v.features().sum(1, np.float64, keepdims=True) for v in videos], 0) / frames
    variance = np.sum([np.square(v.features() - mean).sum(1, keepdims=True) for v in videos], 0)
    return ChannelStats(frames, mean, variance / frames)


def pooled(parts: Sequence[ChannelStats]) -> ChannelStats:
    frames = sum(part.frames for part in parts)
    mean = np.sum([part.frames * part.mean for part in parts], 0) / frames
    squares = np.sum([p.frames * (p.variance + np.square(p.mean - mean)) for p in parts], 0)
    return ChannelStats(frames, mean, squares / frames)


def as_normalization(stats: ChannelStats) -> Normalization:
    mean, deviation = stats.mean, np.sqrt(stats.variance)
    # A constant channel is only centred.
    deviation[deviation <= 1e-7 * np.abs(mean)] = 1
    return {"mean": torch.tensor(mean).float(), "deviation": torch.tensor(deviation).float()}


def model_input(features: NDArray[np.float32], normalization: Normalization) -> Tensor:
    """Standardises (channels, frames), and returns it as a batch of one."""
    # torch takes neither read-only arrays nor negative strides.
    if not features.flags.writeable or min(features.strides) < 0:
        features = features.copy()
    x = torch.from_numpy(features)[None]
    return (x - normalization["mean"]).div_(normalization["deviation"]) if normalization else x
