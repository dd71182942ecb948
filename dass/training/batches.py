"""Training videos as batches of tensors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dass.data.dataset import Video
from dass.inference.inputs import Normalization, model_input
from dass.metrics.labelling import known_frames
from dass_kernels import dispatch
from dass_kernels.cpu import recordings
from dass_kernels.cpu.arguments import pooled

_MAX_STEPS_IN_A_POOL = 16
_MAX_RESIDENT_BYTES_ON_A_CPU = 256 * 2**20


class Example(NamedTuple):
    features: Tensor  # (channels, frames)
    labels: Tensor


class Span(NamedTuple):
    video: int
    start: int
    stop: int


class Batch(NamedTuple):
    features: Tensor
    labels: Tensor
    lengths: Tensor | None


class Examples:
    """The training videos, standardised.

    They stay on the device if they fit in 256 MB on a CPU, or in half of a GPU's free memory.
    Otherwise each is read when it is needed.
    """

    def __init__(
        self,
        videos: Sequence[Video],
        channels: int,
        normalization: Normalization,
        device: torch.device,
        joins: bool = True,
    ) -> None:
        """With `joins`, they lie end to end in one tensor, so that `join` is a single gather."""
        self.videos, self.normalization = videos, normalization
        self.starts = np.cumsum([0, *(len(video.labels) for video in videos)])
        self.pool: Example | None = None
        size = self.starts[-1] * (4 * channels + 8)
        self.resident: list[Example] = []
        on_gpu = device.type == "cuda"
        room = torch.cuda.mem_get_info(device)[0] / 2 if on_gpu else _MAX_RESIDENT_BYTES_ON_A_CPU
        if size <= room and joins:
            self.pool = self._pooled(channels, device)
            places = itertools.pairwise(self.starts.tolist())
            self.resident = [Example(*(t[..., a:b] for t in self.pool)) for a, b in places]
        elif size <= room:
            self.resident = [
                Example(*(tensor.to(device, copy=True) for tensor in self._read(video)))
                for video in videos
            ]

    def length(self, index: int) -> int:
        return len(self.videos[index].labels)

    def __getitem__(self, index: int) -> Example:
        return self.resident[index] if self.resident else self._read(self.videos[index])

    def join(self, spans: Sequence[Span], frames: NDArray[np.int64]) -> Example:
        """Concatenates the spans, and makes a new example of these ascending frames of them."""
        if self.pool is not None:
            places = [np.arange(a, b) + self.starts[video] for video, a, b in spans]
            index = self.to_device(np.concatenate(places)[frames])
            return Example(*(tensor.index_select(-1, index) for tensor in self.pool))
        labels = np.concatenate([self.videos[v].labels[start:stop] for v, start, stop in spans])
        parts = [self.videos[v].stored.read(a, b, frugal=False) for v, a, b in spans]
        features = _gathered(parts, frames, self.normalization)
        return Example(features, torch.from_numpy(labels[frames]))

    def to_device(self, array: NDArray[Any]) -> Tensor:
        """Copies an array to where the examples are, without waiting for the GPU."""
        tensor = torch.from_numpy(array)
        if self.resident and self.resident[0].features.is_cuda:
            return tensor.pin_memory().to(self.resident[0].features.device, non_blocking=True)
        return tensor

    def _pooled(self, channels: int, device: torch.device) -> Example:
        examples = map(self._read, self.videos)
        first, frames = next(examples), int(self.starts[-1])
        # In the layout of the files, so that nothing is transposed on the way in.
        features = first.features.new_empty((channels, frames), device=device)
        if first.features.stride(0) == 1:
            features = features.view(frames, channels).T
        pool = Example(features, first.labels.new_empty(frames, device=device))
        for start, own in zip(self.starts, itertools.chain([first], examples), strict=False):
            for whole, part in zip(pool, own, strict=True):
                whole[..., start : start + len(own.labels)] = part
        return pool

    def _read(self, video: Video) -> Example:
        features = model_input(video.features(), self.normalization)
        return Example(features[0], torch.from_numpy(video.labels))


def _gathered(
    parts: Sequence[NDArray[np.float32]], frames: NDArray[np.int64], normalization: Normalization
) -> Tensor:
    """The standardised frames of the parts, which lie end to end. Each value is copied once."""
    if not recordings.is_available(dispatch.requested()):
        return model_input(np.concatenate(parts, 1).take(frames, 1), normalization)[0]
    tensors, shape = [model_input(part, {})[0] for part in parts], (len(parts[0]), len(frames))
    by_frames = all(own.stride(0) == 1 for own in tensors)
    result = pooled(shape[::-1]).T if by_frames else pooled(shape)
    scaling = [normalization[name] for name in ("mean", "deviation") if normalization]
    starts = np.cumsum([0, *(own.shape[1] for own in tensors)])
    places = itertools.pairwise(frames.searchsorted(starts))
    for own, start, (a, b) in zip(tensors, starts, places, strict=False):
        recordings.gather_frames(
            own, torch.from_numpy(frames[a:b] - start), scaling, result[:, a:b]
        )
    return result


def in_windows(videos: Sequence[Video], most: int) -> list[Video]:
    """Cuts each video of more than `most` frames into equal parts, unless `most` is 0."""
    windows = []
    for video in videos:
        frames = len(video.labels)
        if not 0 < most < frames:
            windows.append(video)
            continue
        cuts = np.linspace(0, frames, 1 + -(-frames // most)).astype(int).tolist()
        windows += [
            Video(video.name, video.stored.between(a, b), video.labels[a:b])
            for a, b in itertools.pairwise(cuts)
            if known_frames(video.labels[a:b]).any()
        ]
    return windows


def group_by_length(
    count: int, length_of: Callable[[int], int], size: int, random: np.random.Generator
) -> list[list[int]]:
    """The videos of each step. Sorting within shuffled pools saves padding, yet batches vary."""
    order = random.permutation(count).tolist()
    if size == 1:
        return [[index] for index in order]
    pool = size * max(2, min(_MAX_STEPS_IN_A_POOL, len(order) // size // 2))
    pools = (sorted(order[n : n + pool], key=length_of) for n in range(0, len(order), pool))
    groups = [own[first : first + size] for own in pools for first in range(0, len(own), size)]
    return [groups[index] for index in random.permutation(len(groups))]


def make_batch(examples: Sequence[Example], device: torch.device) -> Batch:
    if len(examples) == 1:
        features, labels = (tensor.to(device)[None] for tensor in examples[0])
        return Batch(features, labels, None)
    frames = max(len(example.labels) for example in examples)
    batch = empty_batch(len(examples), len(examples[0].features), frames, device)
    fill_batch(batch, examples)
    return batch


def empty_batch(videos: int, channels: int, frames: int, device: torch.device) -> Batch:
    return Batch(
        torch.zeros(videos, channels, frames, device=device),
        torch.zeros(videos, frames, dtype=torch.long, device=device),
        torch.zeros(videos, dtype=torch.long, device=device),
    )


def fill_batch(batch: Batch, examples: Sequence[Example]) -> None:
    """Old values stay in the padding, and spare rows get length zero: neither is ever read."""
    assert batch.lengths is not None
    for row, (features, labels) in enumerate(examples):
        batch.features[row, :, : len(labels)] = features
        batch.labels[row, : len(labels)] = labels
        # An assignment would copy the number from the host, and wait for that.
        batch.lengths[row].fill_(len(labels))
    if len(examples) < len(batch.lengths):
        batch.lengths[len(examples) :].zero_()
