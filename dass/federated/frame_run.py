"""The server's side of a federation of videos. Its folder is like that of `dass train`."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dass.data.dataset import Split
from dass.federated.config import Config
from dass.federated.frames import schema_of
from dass.federated.site_data import FeatureSchema
from dass.inference.evaluation import Evaluation, evaluate_split, write_predictions
from dass.inference.predictor import load
from dass.runs.record import RunRecord, SegmentationFolder, label_digest

# The settings that a TrainConfig has no field for.
_SETTINGS = ("method", "local_epochs", "sites_per_round", "contrast_weight", "server_momentum")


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
        )
