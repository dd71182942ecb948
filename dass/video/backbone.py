"""What an extractor needs of a network."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from dass.video.decoding import Picture

# An array for each stream, with a row for each frame.
Batch = list[NDArray[Any]]


class Backbone(Protocol):
    channels: int
    # All that decides the features, and where the weights are. It goes into their record.
    settings: dict[str, Any]
    uses_motion: bool

    def prepare(self, pictures: Iterable[Picture]) -> Iterator[Batch]:
        """Runs beside the network, in another thread."""

    def embed(self, batch: Batch) -> Tensor:
        """(frames, channels)."""


def digest_of(state: Mapping[str, Tensor]) -> str:
    """Of the values alone, since libraries rename their keys."""
    floats = (
        t.detach().cpu().float().contiguous() for t in state.values() if t.is_floating_point()
    )
    parts = sorted(hashlib.sha256(tensor.numpy().data).digest() for tensor in floats)
    return hashlib.sha256(b"".join(parts)).hexdigest()


def channels_first(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device).movedim(-1, 1).float()
