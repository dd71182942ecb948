"""A site's videos, and the loader that batches them for training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dass.data.dataset import DataSet, Video
from dass.data.features import column_order
from dass.federated.config import Config, Plan
from dass.federated.network import build_segmenter
from dass.federated.site_data import FeatureSchema
from dass.inference.normalization import ChannelStats, Normalization, measure_channels
from dass.models.partial_loss import PartialLoss
from dass.models.segmenter import Output
from dass.training.augmentation import Augmenter
from dass.training.batches import Batch, Example, Examples, group_by_length, make_batch
from dass.training.planning import check_lengths
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL


def schema_of(data: DataSet) -> FeatureSchema:
    return FeatureSchema(False, data.channels, data.columns, data.extraction)


@dataclass(frozen=True)
class Videos:
    data: DataSet
    videos: list[Video]

    @property
    def schema(self) -> FeatureSchema:
        return schema_of(self.data)

    @property
    def names(self) -> list[str]:
        return self.data.classes.names

    def __len__(self) -> int:
        return len(self.videos)

    def occurring(self) -> list[str]:
        return [self.names[i] for i in np.unique(np.concatenate([v.labels for v in self.videos]))]

    def channel_stats(self, config: Config) -> ChannelStats | None:
        if not config.recipe().standardize:
            return None
        return measure_channels([video.every(config.subsample) for video in self.videos])

    def loader(
        self, plan: Plan, table: NDArray[np.int64], labelled: Tensor, normalization: Normalization
    ) -> "VideoLoader":
        check_lengths(build_segmenter(plan), self.videos, plan.config.subsample)
        order = column_order(self.data.columns, plan.columns, str(self.data.root))
        videos = [
            Video(v.name, v.stored.reordered(order), table[v.labels]).every(plan.config.subsample)
            for v in self.videos
        ]
        examples = Examples(videos, plan.channels, normalization, labelled.device)
        return VideoLoader(examples, plan, labelled)


class VideoLoader:
    def __init__(self, examples: Examples, plan: Plan, labelled: Tensor) -> None:
        self.examples, self.device = examples, labelled.device
        self.batch_size = plan.config.batch_size or 1
        self.augmenter = Augmenter(examples, len(plan.classes) + 1, plan.config.recipe())
        self.partial_loss = PartialLoss(labelled)

    def in_order(self) -> Iterator[Batch]:
        return (self._batch([self.examples[n]]) for n in range(len(self.examples.videos)))

    def shuffled(
        self, seed: Sequence[int], pseudo: Sequence[Tensor]
    ) -> Iterator[tuple[Batch, Tensor | None]]:
        versions, count = self.augmenter.epoch(seed), len(self.examples.videos)
        random = np.random.default_rng(seed)
        for group in group_by_length(count, versions.length, self.batch_size, random):
            own = [versions.plan(video) for video in group]
            moved = [
                torch.cat([pseudo[v][start:stop] for v, start, stop in spans])[frames]
                for spans, frames, _ in (own if pseudo else [])
            ]
            batch = self._batch([self.augmenter.make(version) for version in own])
            yield batch, self._padded(moved) if moved else None

    def loss(self, output: Output, labels: Tensor) -> Tensor:
        loss: Tensor = self.partial_loss(output, labels)
        return loss

    def _batch(self, examples: list[Example]) -> Batch:
        labels = self._padded([example.labels for example in examples])
        return make_batch(examples, self.device)._replace(labels=labels)

    def _padded(self, labels: list[Tensor]) -> Tensor:
        return pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL).to(self.device)
