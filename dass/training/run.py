"""Trains a segmentation model, from its settings to a finished run folder."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dass_kernels
from dass.data.dataset import DataSet, Split, Video
from dass.data.features import Features
from dass.data.options import ALL
from dass.errors import DassError
from dass.inference.evaluation import (
    Evaluation,
    check_features,
    evaluate_split,
    refuse_seen,
    write_predictions,
)
from dass.inference.predictor import Predictor
from dass.progress import TrainingMonitor
from dass.report.figures import import_in_background
from dass.runs.config import TrainConfig
from dass.runs.loop import TrainingRun, run_epochs
from dass.runs.processes import ProcessGroup, process_group
from dass.runs.record import RECIPE_SETTINGS, RunRecord, SegmentationFolder, resolve_config
from dass.runs.resume import as_resumed, stored_inputs
from dass.training.fine_tuning import INPUT_SETTINGS, Start, as_fine_tuned
from dass.training.planning import plan_run
from dass.training.trainer import Trainer

# LTAM's weights cost as much as a prediction, and hardly differ between videos.
_VIDEOS_FOR_LTAM, _FRAMES_FOR_LTAM = 32, 2**15


def train(
    config: TrainConfig,
    out: Path | str,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    graphs: bool = True,
    monitor: TrainingMonitor | None = None,
    additions: list[str] | None = None,
) -> Evaluation | None:
    """Trains a model on one split, and scores it on the test videos.

    Under torchrun every process calls this. Bad input changes nothing on disk.

    Args:
        config: The data set, the model and the settings.
        out: The run folder to write.
        resume: Whether to continue the run in `out` from its last finished epoch.
        overwrite: Whether to replace the run in `out`.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        graphs: Whether a GPU replays each step as a CUDA graph.
        monitor: Is told of the progress, in the main process only.
        additions: Which of the videos that were added to generated splits to use. By default all,
            or those that a resumed run began with.

    Returns:
        The `scores`, and each video's `truths` and `predictions` as a class name for each frame.
        With `split="all"` no video is left to test on, and the result is None.
    """
    folder = SegmentationFolder(out)
    with process_group(device) as group:
        monitor = monitor if monitor and group.is_main else TrainingMonitor()
        with TrainingRun(folder, resume, overwrite, group, monitor) as run:
            stored = run.stored() if group.is_main else None
            is_new = config.init and group.is_main and not stored
            start = group.gather(Start.of(str(config.init), folder.path) if is_new else None)[0]
            if earlier := start.record if start else config.init and stored:
                config = as_fine_tuned(config, earlier)
            config = _agreed(as_resumed(config, stored), group)
            inputs = group.gather(stored_inputs(stored))[0]
            if start:
                inputs = stored_inputs(start.record) | {"additions": None}
            inputs |= {} if additions is None else {"additions": additions}
            data = DataSet(
                config.data,
                config.reading(),
                [config.split],
                on_progress=monitor.checked_file,
                **inputs,
            )
            validated = group.gather(stored.validation_videos if stored else {})[0]
            record, videos = plan_run(config, data, group.size, validated)
            # Another machine may round a measure of the data differently.
            record = replace(record, **group.gather(_decided(record))[0])
            inherited = start.seen() if start else stored.inherited if stored else []
            record = replace(record, inherited=group.gather(inherited)[0])
            if start:
                check_features(start.record, data.split(config.split))
            data.notes += data.coverage + refuse_seen(
                record.inherited, data.split(config.split), False
            )
            trainer = Trainer(record, videos, group, graphs, start)
            _check_same_data(record, group)
            if group.is_main:
                import_in_background()
            run.start(record, trainer, data)

            split = Split(data, videos.train, videos.test)
            monitor.planned(trainer.epochs, record.chosen())
            monitor.started(split, _describe(group), len(trainer.losses), trainer.steps_in(1))
            began = time.perf_counter()
            written = folder if group.is_main else None
            with trainer.explaining_memory():
                trainer.pretrain(monitor.finished_pretraining_epoch)
                run_epochs(trainer, written, monitor.finished_step, monitor.finished_epoch)
            seconds = time.perf_counter() - began

            predictor, evaluation = trainer.finished(), None
            if videos.test:
                evaluation = evaluate_split(predictor, data.split(config.split), config.split)
            if group.is_main:
                if evaluation:
                    write_predictions(folder, evaluation)
                some = videos.test[:: -(-len(videos.test) // _VIDEOS_FOR_LTAM) or 1]
                lags = [predictor.ltam_weights(_start_of(video, record)) for video in some]
                has_lags = lags and lags[0] is not None
                results = evaluation.as_json() if evaluation else untested_results(predictor)
                details = {
                    "device": _device_name(group.device),
                    "backend": _backends(group.device),
                    "train_seconds": seconds,
                    "epoch_scores": trainer.scores,
                    "ltam_weights": np.mean(np.array(lags), 0).tolist() if has_lags else None,
                }
                run.finish(trainer, results | details)
    return evaluation


def _start_of(video: Video, record: RunRecord) -> Features:
    return video.stored.between(0, min(video.stored.frames, _FRAMES_FOR_LTAM * record.subsample))


def untested_results(predictor: Predictor) -> dict[str, Any]:
    """What results.json holds for a run that trained on every video."""
    config = predictor.record.config
    names = {"model": config.model, "split": ALL, "seed": config.seed, "epoch": predictor.epoch}
    return names | {"epoch_choice": config.choose_epoch, "test_videos": []}


def _agreed(config: TrainConfig, group: ProcessGroup) -> TrainConfig:
    """Gives every process the recipe and options of the main one, which may have resumed them."""
    inherited = {
        name: getattr(config, name) for name in ("options", *INPUT_SETTINGS, *RECIPE_SETTINGS)
    }
    config = replace(config, **group.gather(inherited)[0]).absolute()
    resolve_config(config)  # so that a wrong option is refused before the data is read
    return config


def _decided(record: RunRecord) -> dict[str, Any]:
    return {"config": record.config, "choices": record.choices}


def _check_same_data(record: RunRecord, group: ProcessGroup) -> None:
    first, *others = group.gather(
        (record.classes, list(record.training_videos.items()), record.features)
    )
    if any(other != first for other in others):
        raise DassError(f"{record.config.data}: this data set differs between the machines")


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _backends(device: torch.device) -> str:
    """On a GPU, each op chooses its own backend."""
    choice = dass_kernels.explain(device)
    return " and ".join(sorted({own.backend for own in choice.ops.values()})) or choice.backend


def _describe(group: ProcessGroup) -> str:
    processes = f", in {group.size} processes," if group.size > 1 else ""
    backends = _backends(group.device)
    plural = "s" if " and " in backends else ""
    return f"{_device_name(group.device)}{processes} with the {backends} backend{plural}"
