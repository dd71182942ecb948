"""From a configuration to a finished run folder."""

import dataclasses
import math
import time
from contextlib import nullcontext
from pathlib import Path

import torch

import dass_kernels
from dass.data.dataset import Split, read_split
from dass.errors import DassError
from dass.files import write_json
from dass.report.predictions import write_prediction
from dass.report.timeline import write_timeline
from dass.training.batches import label_digest
from dass.training.config import TrainConfig
from dass.training.devices import choose_device
from dass.training.evaluation import Evaluation, evaluate_split
from dass.training.predictor import Predictor
from dass.training.recipes import resolve_config
from dass.training.run_folder import RunFolder, RunRecord
from dass.training.trainer import Trainer


class Monitor:
    """Hears how training goes. Override what you need."""

    def checked_file(self, done: int, total: int) -> None:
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
    """Trains, then scores the last epoch on the test videos. Bad input changes nothing on disk.

    `device` is by default a GPU if there is one. There, `graphs` replays steps as CUDA graphs.
    """
    if resume and overwrite:
        raise DassError("pass --resume or --overwrite, not both")
    monitor, folder = monitor or Monitor(), RunFolder(out)
    folder.check_available(reuse=resume or overwrite)
    device = choose_device(device)
    backend = dass_kernels.explain(device).backend
    if resume and config.pretrain_epochs is None and folder.checkpoint.exists():
        # Its default follows the epochs, which may since have grown.
        stored = folder.read_record().config
        if stored.model == config.model:
            config = dataclasses.replace(config, pretrain_epochs=stored.pretrain_epochs)
    config = resolve_config(dataclasses.replace(config, data=str(Path(config.data).resolve())))
    videos = read_split(
        config.data, config.split, layout=config.layout, on_progress=monitor.checked_file
    )
    classes = videos.classes.names
    background = [classes.index(name) for name in videos.classes.background(config.background)]
    digests = {video.name: label_digest(video, classes) for video in videos.train}
    record = RunRecord(config, classes, videos.channels, digests)

    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.cuda.device(device) if gpus else nullcontext():
        trainer = Trainer(record, videos.train, device)
        with folder.locked():
            folder.check_available(reuse=resume or overwrite)
            if resume and folder.checkpoint.exists():
                trainer.restore(folder)
            trainer.prepare(graphs)
            folder.remove_results()
            if not trainer.losses:
                folder.checkpoint.unlink(missing_ok=True)
            folder.write_record(record)

            steps_per_epoch = math.ceil(len(videos.train) / config.batch_size)
            where = f"{_describe(device)} with the {backend} backend"
            monitor.started(videos, where, len(trainer.losses), steps_per_epoch)
            start = time.perf_counter()
            trainer.pretrain(background, monitor.finished_pretraining_epoch)
            while len(trainer.losses) < trainer.recipe.epochs:
                trainer.run_epoch(monitor.finished_step)
                folder.write_checkpoint(trainer.checkpoint())
                monitor.finished_epoch(len(trainer.losses), trainer.losses[-1])
            seconds = time.perf_counter() - start

            predictor = Predictor(trainer.model, record, trainer.normalization, len(trainer.losses))
            evaluation = evaluate_split(predictor, videos, config.split)
            details = {
                "device": _describe(device),
                "backend": backend,
                "train_seconds": seconds,
                "losses": trainer.losses,
            }
            _write_results(folder, evaluation, details)
    return evaluation


def _describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _write_results(folder: RunFolder, evaluation: Evaluation, details: dict[str, object]) -> None:
    write_json(folder.results, evaluation.as_json() | details)
    for video, labels in evaluation.predictions.items():
        write_prediction(folder.predictions / f"{video}.txt", labels)
    write_timeline(folder.timeline, evaluation.predictions, evaluation.truths, evaluation.title)
