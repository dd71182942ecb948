"""The server's side of a federation of videos. Its folder is like that of `dass train`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dass.data.dataset import Split
from dass.errors import DassError
from dass.federated.config import Config
from dass.federated.frames import schema_of
from dass.federated.schema import FeatureSchema
from dass.files import locked
from dass.inference.evaluation import Evaluation, evaluate_split
from dass.inference.predictor import load
from dass.runs.folder import Checkpoint, RunFolder, RunRecord
from dass.training.batches import label_digest
from dass.training.planning import check_same_run, with_absolute_paths
from dass.training.run import write_predictions

# Those that a TrainConfig has no place for.
_SETTINGS = ("method", "local_epochs", "sites_per_round", "contrast_weight", "server_momentum")


@dataclass(frozen=True)
class FrameRun:
    folder: RunFolder
    classes: list[str]
    device: torch.device
    # The test videos and, in a simulation, the training videos.
    videos: Split | None = None
    split: int = 1
    partition: dict[str, Any] = field(default_factory=dict)

    @property
    def schema(self) -> FeatureSchema | None:
        return schema_of(self.videos.data) if self.videos else None

    def resumed_schema(self, config: Config) -> FeatureSchema:
        stored = self.folder.read_record()
        schema = self.schema or FeatureSchema(
            False, stored.channels, stored.columns, stored.extraction
        )
        self._check_resumable(self._record(config, schema), config.rounds)
        return schema

    @contextmanager
    def training(
        self, config: Config, schema: FeatureSchema, *, resume: bool, overwrite: bool
    ) -> Iterator[Checkpoint | None]:
        record, folder, checkpoint = self._record(config, schema), self.folder, None
        with locked(folder.path):
            folder.check_request(resume=resume, overwrite=overwrite)
            if resume and folder.checkpoint.exists():
                self._check_resumable(record, config.rounds)
                checkpoint = folder.read_checkpoint()
            folder.start(record, keep_checkpoint=checkpoint is not None)
            yield checkpoint

    def score(self, notes: list[str]) -> Evaluation | None:
        if self.videos is None:
            return None
        evaluation = evaluate_split(load(self.folder.path, self.device), self.videos, self.split)
        write_predictions(self.folder, evaluation)
        return replace(evaluation, notes=evaluation.notes + notes)

    def _check_resumable(self, record: RunRecord, rounds: int) -> None:
        check_same_run(self.folder, record)
        if (done := self.folder.epochs_trained()) > rounds:
            raise DassError(f"{self.folder.path}: has {done} rounds already, more than asked for")

    def _record(self, settings: Config, schema: FeatureSchema) -> RunRecord:
        config = settings.as_training()
        record = RunRecord(
            config,
            self.classes,
            schema.channels,
            {},
            columns=schema.columns,
            extraction=schema.extraction,
            federation={name: getattr(settings, name) for name in _SETTINGS} | self.partition,
        )
        if self.videos is None:
            return record
        data = self.videos.data
        reading = asdict(replace(data.options, fps=data.fps))
        config = replace(config, data=str(Path(data.root)), split=self.split, **reading)
        return replace(
            record,
            config=with_absolute_paths(config),
            training_videos={v.name: label_digest(v, self.classes) for v in self.videos.train},
        )
