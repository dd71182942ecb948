"""A federation of videos: a site's data and loader, and the server's run folder."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dass.data.dataset import DataSet, Split, Video
from dass.data.features import column_order
from dass.federated.config import Config, Plan
from dass.federated.network import build_segmenter
from dass.federated.site_data import FeatureSchema
from dass.inference.evaluation import Evaluation, evaluate_split, write_predictions
from dass.inference.inputs import ChannelStats, Normalization, measure_channels
from dass.inference.predictor import load
from dass.models.partial_loss import PartialLoss
from dass.models.segmenter import Output
from dass.runs.record import RunRecord, SegmentationFolder, feature_digests, label_digest
from dass.training.augmentation import Augmenter
from dass.training.batches import Batch, Example, Examples, group_by_length, make_batch
from dass.training.planning import check_lengths
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL

# The settings that a TrainConfig has no field for.
_SETTINGS = ("method", "local_epochs", "sites_per_round", "contrast_weight", "server_momentum")


def stored_settings(record: RunRecord) -> dict[str, Any]:
    """The fields of the `Config` that a stored run began with."""
    names = Config.__dataclass_fields__.keys()
    stored = record.config.as_dict() | {"rounds": record.config.epochs} | (record.federation or {})
    return {name: value for name, value in stored.items() if name in names}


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


@dataclass(frozen=True)
class FrameRun:
    folder: SegmentationFolder
    classes: list[str]
    device: torch.device
    # The test videos and, in a simulation, the training videos.
    videos: Split | None = None
    split: int = 1
    partition: dict[str, Any] = field(default_factory=dict)

    @property
    def schema(self) -> FeatureSchema | None:
        return schema_of(self.videos.data) if self.videos else None

    def stored_schema(self) -> FeatureSchema:
        stored = self.folder.read_record()
        return FeatureSchema(False, stored.channels, stored.columns, stored.extraction)

    def score(self, notes: list[str]) -> Evaluation | None:
        if self.videos is None:
            return None
        evaluation = evaluate_split(load(self.folder.path, self.device), self.videos, self.split)
        write_predictions(self.folder, evaluation)
        return replace(evaluation, notes=evaluation.notes + notes)

    def record(self, config: Config, schema: FeatureSchema) -> RunRecord:
        training = config.as_training()
        record = RunRecord(
            training,
            self.classes,
            schema.channels,
            {},
            columns=schema.columns,
            extraction=schema.extraction,
            federation={name: getattr(config, name) for name in _SETTINGS} | self.partition,
        )
        if self.videos is None:
            return record
        data = self.videos.data
        reading = asdict(replace(data.options, fps=data.fps))
        training = replace(training, data=str(Path(data.root)), split=self.split, **reading)
        return replace(
            record,
            config=training.absolute(),
            training_videos={v.name: label_digest(v, self.classes) for v in self.videos.train},
            features=feature_digests([*self.videos.train, *self.videos.test]),
            additions=data.division.additions,
        )
