"""What an extractor needs of a network."""

from collections.abc import Iterable, Iterator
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


def channels_first(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device).movedim(-1, 1).float()
