"""From a configuration to a finished run folder."""

import dataclasses
import math
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import dass_kernels
from dass.data.dataset import Split, read_split
from dass.errors import DassError
from dass.files import write_json
from dass.models import MultiStageTCN, resolve_options
from dass.report.predictions import write_prediction
from dass.report.timeline import write_timeline
from dass.training.batches import Normalization, label_digest, make_batch, measure_normalization
from dass.training.config import TrainConfig
from dass.training.evaluation import Evaluation, evaluate_split
from dass.training.predictor import Predictor, build_model, restore_weights
from dass.training.run_folder import Checkpoint, RunFolder, RunRecord


class Monitor:
    """Hears how training goes. Override what you need."""

    def checked_file(self, done: int, total: int) -> None:
        pass

    def started(self, videos: Split, backend: str, epochs_done: int, steps_per_epoch: int) -> None:
        pass

    def finished_step(self) -> None:
        pass

    def finished_epoch(self, epoch: int, loss: float) -> None:
        pass


def train(
    config: TrainConfig,
    out: Path | str,
    *,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor | None = None,
) -> Evaluation:
    """Trains, then scores the last epoch on the test videos. Bad input changes nothing on disk."""
    if resume and overwrite:
        raise DassError("pass --resume or --overwrite, not both")
    monitor, folder = monitor or Monitor(), RunFolder(out)
    folder.check_available(reuse=resume or overwrite)
    backend = dass_kernels.explain().backend
    config = dataclasses.replace(
        config,
        data=str(Path(config.data).resolve()),
        options=resolve_options(config.model, config.options),
    )
    videos = read_split(
        config.data, config.split, layout=config.layout, on_progress=monitor.checked_file
    )
    classes = videos.classes.names
    videos.classes.background(config.background)
    digests = {video.name: label_digest(video, classes) for video in videos.train}
    record = RunRecord(config, classes, videos.channels, digests)

    with torch.random.fork_rng(devices=[]):
        trainer = _Trainer(record, videos)
        with folder.locked():
            folder.check_available(reuse=resume or overwrite)
            if resume and folder.checkpoint.exists():
                trainer.restore(folder)
            folder.remove_results()
            if not trainer.losses:
                folder.checkpoint.unlink(missing_ok=True)
            folder.write_record(record)

            steps_per_epoch = math.ceil(len(videos.train) / config.batch_size)
            monitor.started(videos, backend, len(trainer.losses), steps_per_epoch)
            start = time.perf_counter()
            while len(trainer.losses) < config.epochs:
                trainer.run_epoch(monitor)
                folder.write_checkpoint(trainer.checkpoint())
                monitor.finished_epoch(len(trainer.losses), trainer.losses[-1])
            seconds = time.perf_counter() - start

            predictor = Predictor(trainer.model, record, trainer.normalization, config.epochs)
            evaluation = evaluate_split(predictor, videos, config.split)
            details = {"backend": backend, "train_seconds": seconds, "losses": trainer.losses}
            _write_results(folder, evaluation, details)
    return evaluation


def _write_results(folder: RunFolder, evaluation: Evaluation, details: dict[str, object]) -> None:
    write_json(folder.results, evaluation.as_json() | details)
    for video, labels in evaluation.predictions.items():
        write_prediction(folder.predictions / f"{video}.txt", labels)
    write_timeline(folder.timeline, evaluation.predictions, evaluation.truths, evaluation.title)


class _Trainer:
    def __init__(self, record: RunRecord, videos: Split) -> None:
        self.record, self.config, self.videos = record, record.config, videos.train
        self.losses: list[float] = []
        self._seed(epoch=0)
        self.model = _checked_model(record)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), self.config.learning_rate, fused=True
        )
        self.normalization: Normalization = (
            measure_normalization(self.videos) if self.config.standardize else {}
        )

    def _seed(self, epoch: int) -> np.random.Generator:
        """Each epoch's randomness follows from (seed, epoch), so stopping cannot change it."""
        random = np.random.default_rng([self.config.seed, epoch])
        torch.manual_seed(int(random.integers(2**63)))
        return random

    def run_epoch(self, monitor: Monitor) -> None:
        epoch = len(self.losses) + 1
        order = self._seed(epoch).permutation(len(self.videos))
        self.model.train()
        total = 0.0
        for first in range(0, len(order), self.config.batch_size):
            videos = [self.videos[i] for i in order[first : first + self.config.batch_size]]
            batch = make_batch(videos, self.normalization)
            loss = self.model.loss(self.model(batch.features, batch.lengths), batch.labels)
            if not math.isfinite(value := loss.item()):
                raise DassError(
                    f"{', '.join(str(video.path) for video in videos)}: the loss became {value} "
                    f"in epoch {epoch}; try --standardize or a lower --learning-rate"
                )
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            total += value * len(videos)
            monitor.finished_step()
        self.losses.append(total / len(order))

    def checkpoint(self) -> Checkpoint:
        moments = {
            f"{name}/{key}": value
            for name, parameter in self.model.named_parameters()
            for key, value in self.optimizer.state[parameter].items()
        }
        return Checkpoint(self.losses, self.model.state_dict(), moments, self.normalization)

    def restore(self, folder: RunFolder) -> None:
        _check_same_run(folder, self.record)
        checkpoint = folder.read_checkpoint()
        if len(checkpoint.losses) > self.config.epochs:
            raise DassError(
                f"{folder.path}: has {len(checkpoint.losses)} epochs already, more than the "
                f"{self.config.epochs} asked for"
            )
        restore_weights(self.model, checkpoint, folder)
        position = {name: i for i, (name, _) in enumerate(self.model.named_parameters())}
        state: dict[int, dict[str, Tensor]] = {}
        for path, value in checkpoint.optimizer.items():
            name, _, key = path.partition("/")
            state.setdefault(position[name], {})[key] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.losses, self.normalization = checkpoint.losses, checkpoint.normalization


def _checked_model(record: RunRecord) -> MultiStageTCN:
    """Runs one frame, because the ops check their options when they are called."""
    try:
        model = build_model(record)
        with torch.no_grad():
            model(torch.zeros(1, record.channels, 1))
    except (ValueError, TypeError) as error:
        raise DassError(f"bad option for {record.config.model}: {error}") from error
    return model


def _check_same_run(folder: RunFolder, record: RunRecord) -> None:
    stored = folder.read_record()
    for name, before in dataclasses.asdict(stored.config).items():
        now = getattr(record.config, name)
        if before != now and name not in ("data", "epochs"):
            raise DassError(f"{folder.record}: cannot resume with {name} {now}; it was {before}")
    for name in ("classes", "channels"):
        if getattr(stored, name) != getattr(record, name):
            raise DassError(f"{folder.record}: cannot resume; the data set's {name} have changed")
    if list(stored.training_videos.items()) != list(record.training_videos.items()):
        raise DassError(f"{folder.record}: cannot resume; the training videos have changed")
