"""From a configuration to a finished run folder."""

import dataclasses
import math
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dass_kernels
from dass.data.dataset import DataSet, Split
from dass.data.options import ReadOptions
from dass.devices import forked_generators
from dass.errors import DassError
from dass.files import locked, write_json
from dass.inference.evaluation import Evaluation, background_of, evaluate_split
from dass.report.figures import import_in_background
from dass.report.predictions import write_labels
from dass.report.timeline import write_timeline
from dass.runs.config import TrainConfig
from dass.runs.folder import RunFolder
from dass.runs.loop import run_epochs
from dass.runs.processes import ProcessGroup, joined
from dass.training.planning import check_same_run, plan_run, with_absolute_paths
from dass.training.recipes import CONFIGURABLE, resolve_config
from dass.training.trainer import Trainer

_INHERITED = ("options", *(name for name in CONFIGURABLE if name != "epochs"))


class Monitor:
    """Hears how training goes. Override what you need."""

    def checked_file(self, done: int, total: int) -> None:
        pass

    def noted(self, message: str) -> None:
        pass

    def started(self, videos: Split, where: str, epochs_done: int, steps_per_epoch: int) -> None:
        pass

    def finished_pretraining_epoch(self, epoch: int, epochs: int) -> None:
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
    device: str | torch.device | None = None,
    graphs: bool = True,
    monitor: Monitor | None = None,
) -> Evaluation:
    """Trains, then scores the chosen epoch on the test videos. Bad input changes nothing on disk.

    `device` is by default a GPU if there is one. There, `graphs` replays steps as CUDA graphs.
    Under torchrun every process calls this, and only the first one's `monitor` hears.
    """
    if resume and overwrite:
        raise DassError("pass --resume or --overwrite, not both")
    folder, reuse = RunFolder(out), resume or overwrite
    with ExitStack() as stack:
        team = stack.enter_context(joined(device))
        monitor = monitor if monitor and team.is_main else Monitor()
        stack.enter_context(forked_generators(team.device))
        if team.device.type == "cuda":
            stack.enter_context(torch.cuda.device(team.device))
        if team.is_main:
            folder.check_available(reuse=reuse)
            config = as_resumed(config, folder) if resume else config
        inherited = team.gather({name: getattr(config, name) for name in _INHERITED})[0]
        config = with_absolute_paths(resolve_config(dataclasses.replace(config, **inherited)))
        options, on_progress = ReadOptions.among(config), monitor.checked_file
        data = DataSet(config.data, options, [config.split], on_progress=on_progress)
        record, videos = plan_run(config, data, team.size)
        trainer, checkpoint = Trainer(record, videos, team), None
        _check_same_data(trainer)

        if team.is_main:
            stack.enter_context(locked(folder.path))
            folder.check_available(reuse=reuse)
            if resume and folder.checkpoint.exists():
                check_same_run(folder, record)
                checkpoint = folder.read_checkpoint()
        if checkpoint := team.gather(checkpoint)[0]:
            trainer.restore(checkpoint, folder)
        if team.is_main:
            import_in_background()
        trainer.prepare(graphs)
        if team.is_main:
            for message in data.save():
                monitor.noted(message)
            folder.start(record, keep_checkpoint=checkpoint is not None)

        steps_per_epoch = math.ceil(len(videos.train) / record.videos_per_step)
        backends = _backends(team.device)
        where = f"{_describe(team)} with the {backends} backend{'s' * (' and ' in backends)}"
        monitor.started(
            Split(data, videos.train, videos.test), where, len(trainer.losses), steps_per_epoch
        )
        seconds = _run_epochs(trainer, folder, monitor)
        predictor = trainer.finished()
        evaluation = evaluate_split(predictor, data.split(config.split), config.split)
        if team.is_main:
            lags = [predictor.ltam_weights(video.stored) for video in videos.test]
            weights = None if lags[0] is None else np.mean(np.array(lags), 0).tolist()
            _write_results(folder, evaluation, trainer, seconds, weights)
    return evaluation


def as_resumed(config: TrainConfig, folder: RunFolder) -> TrainConfig:
    """What `config` leaves to the model's defaults stays as the run began with it."""
    if not folder.checkpoint.exists():
        return config
    stored = folder.read_record().config
    if stored.model != config.model:
        return config
    left = {name: getattr(stored, name) for name in _INHERITED if getattr(config, name) is None}
    options = dict(stored.options)
    if "sparse" in config.options:
        options.pop("first_dilation", None)
    return dataclasses.replace(config, **left, options=options | config.options)


def _check_same_data(trainer: Trainer) -> None:
    record = trainer.record
    first, *others = trainer.team.gather((record.classes, list(record.training_videos.items())))
    if any(other != first for other in others):
        raise DassError(f"{record.config.data}: the machines' copies of it differ")


def _run_epochs(trainer: Trainer, folder: RunFolder, monitor: Monitor) -> float:
    """Returns the seconds that they took."""
    record, start = trainer.record, time.perf_counter()
    background = [record.classes.index(name) for name in background_of(record)]
    trainer.pretrain(background, monitor.finished_pretraining_epoch)
    hooks = monitor.finished_step, monitor.finished_epoch
    run_epochs(trainer, trainer.recipe.epochs, folder, *hooks, writes=trainer.team.is_main)
    return time.perf_counter() - start


def _describe(team: ProcessGroup) -> str:
    name = torch.cuda.get_device_name(team.device) if team.device.type == "cuda" else "CPU"
    return name if team.size == 1 else f"{name}, in {team.size} processes,"


def _backends(device: torch.device) -> str:
    """On a GPU, each op chooses its own."""
    choice = dass_kernels.explain(device)
    return " and ".join(sorted({own.backend for own in choice.ops.values()})) or choice.backend


def write_predictions(folder: RunFolder, evaluation: Evaluation) -> None:
    for video, labels in evaluation.predictions.items():
        write_labels(folder.prediction(video), labels)
    write_timeline(folder.timeline, evaluation.predictions, evaluation.truths, evaluation.title)


def _write_results(
    folder: RunFolder, evaluation: Evaluation, trainer: Trainer, seconds: float, weights: Any
) -> None:
    write_predictions(folder, evaluation)
    details = {
        "device": _describe(ProcessGroup(trainer.device)),
        "backend": _backends(trainer.device),
        "train_seconds": seconds,
        "losses": trainer.losses,
        "epoch_scores": trainer.scores,
        "ltam_weights": weights,
    }
    # Last, since it says that the run is finished.
    write_json(folder.results, evaluation.as_json() | details)
