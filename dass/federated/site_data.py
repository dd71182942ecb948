"""The interface to a site's videos or images, and the schema that all sites must share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dass.data.features import column_order
from dass.data.origins import Extraction, mismatch
from dass.errors import DassError
from dass.federated.config import Config, Plan
from dass.inference.inputs import ChannelStats, Normalization
from dass.models.segmenter import Output
from dass.training.batches import Batch


class FeatureSchema(NamedTuple):
    """What the data of all sites must have in common. The model later requires it of its input."""

    images: bool
    channels: int
    columns: list[str] | None = None  # set if the features were read from tables
    extraction: Extraction | None = None  # set if `dass extract` made the features

    def without_paths(self) -> "FeatureSchema":
        return self._replace(extraction=self.extraction and self.extraction.without_paths())

    def merged_with(self, site: "FeatureSchema") -> "FeatureSchema":
        """Adds a site's frame rates to this schema. Raises a DassError if its data differs."""
        if site.channels != self.channels:
            raise DassError(f"its data has {site.channels} channels, not {self.channels}")
        if site.columns is not None and len(site.columns) != site.channels:
            raise DassError(f"it names {len(site.columns)} columns for {site.channels} channels")
        if bool(site.columns) != bool(self.columns):
            whose = "its features" if site.columns else "the others' features"
            raise DassError(f"only {whose} have named columns")
        column_order(site.columns, self.columns, "its data")
        if site.extraction is None or self.extraction is None:
            if site.extraction or self.extraction:
                whose = "its features" if site.extraction else "the others' features"
                raise DassError(f"only {whose} have the records of dass extract beside them")
            return self
        # The site sees this error, so omit server paths.
        if cause := mismatch(site.extraction, self.extraction.without_paths()):
            raise DassError(
                f"its features differ from the other sites': they were made with {cause}"
            )
        return self._replace(extraction=self.extraction.merged_with(site.extraction))


class SiteLoader(Protocol):
    """Batches a site's data for one training plan."""

    def in_order(self) -> Iterator[Batch]: ...

    def shuffled(
        self, seed: Sequence[int], pseudo: Sequence[Tensor]
    ) -> Iterator[tuple[Batch, Tensor | None]]:
        """Yields one augmented epoch. Each example's `pseudo` labels are augmented with it."""

    def loss(self, output: Output, labels: Tensor) -> Tensor: ...


class SiteData(Protocol):
    """A site's training data."""

    @property
    def schema(self) -> FeatureSchema: ...

    @property
    def names(self) -> list[str]:
        """The class names, in the site's own spelling and order."""

    def __len__(self) -> int: ...

    def occurring(self) -> list[str]:
        """Returns the names of the classes that occur in the labels."""

    def channel_stats(self, config: Config) -> ChannelStats | None:
        """Returns each channel's mean and variance, if the model's recipe standardises."""

    def loader(
        self, plan: Plan, table: NDArray[np.int64], labelled: Tensor, normalization: Normalization
    ) -> SiteLoader:
        """`table` maps the site's labels to those of `back_cross_entropy` with `labelled`."""
