"""What a site needs of its data, be that videos or images."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dass.federated.config import Config, Plan
from dass.federated.schema import FeatureSchema
from dass.inference.normalization import ChannelStats, Normalization
from dass.models.segmenter import Output
from dass.training.batches import Batch


class SiteLoader(Protocol):
    """The data, ready for one plan."""

    def in_order(self) -> Iterator[Batch]: ...

    def shuffled(
        self, seed: Sequence[int], guesses: Sequence[Tensor]
    ) -> Iterator[tuple[Batch, Tensor | None]]:
        """One epoch, augmented. Any `guesses` label each example, and move as its labels do."""

    def loss(self, output: Output, labels: Tensor) -> Tensor: ...


class SiteData(Protocol):
    """A site's training data."""

    @property
    def schema(self) -> FeatureSchema: ...

    @property
    def names(self) -> list[str]:
        """Of the labels, in the site's own spelling and order."""

    def __len__(self) -> int: ...

    def occurring(self) -> list[str]: ...

    def channel_stats(self, config: Config) -> ChannelStats | None:
        """None unless the model's recipe standardises."""

    def loader(
        self,
        plan: Plan,
        table: NDArray[np.int64],
        labelled: Tensor,
        normalization: Normalization,
        device: torch.device,
    ) -> SiteLoader:
        """`table` turns the site's labels into those of `back_cross_entropy` with `labelled`."""
