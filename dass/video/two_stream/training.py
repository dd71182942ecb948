"""From folders of clips to a finished Two-Stream run."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dass.errors import DassError
from dass.files import locked
from dass.training.devices import choose_device
from dass.video.backbone import channels_first
from dass.video.monitor import Monitor
from dass.video.pipeline import ahead
from dass.video.two_stream.classifier import Classifier, build_network
from dass.video.two_stream.clips import Clip, Store, find_clips, open_clip
from dass.video.two_stream.config import Config
from dass.video.two_stream.fusion import fit_svm
from dass.video.two_stream.network import TwoStream, multi_task_loss
from dass.video.two_stream.run_folder import Checkpoint, Record, RunFolder, Task
from dass.video.two_stream.sampling import Class, draw_batch, held_out

INTERVAL_SECONDS = 60.0


def train(
    data: Path | str | Sequence[Path | str],
    out: Path | str,
    config: Config | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    monitor: Monitor | None = None,
) -> Classifier:
    """Each data set is a folder with a folder of clips for each class, and gets its own heads."""
    if resume and overwrite:
        raise DassError("pass --resume or --overwrite, not both")
    config, monitor, folder = config or Config.preset(), monitor or Monitor(), RunFolder(out)
    where, reuse = choose_device(device), resume or overwrite
    folder.check_available(reuse=reuse)
    roots = [Path(root) for root in ([data] if isinstance(data, Path | str) else data)]
    sets = [find_clips(root) for root in roots]
    aside: set[Path] = set()
    for root, classes in zip(roots, sets, strict=True):
        if len(classes) < 2:
            raise DassError(f"{root}: needs folders for two or more classes")
        aside |= held_out(root, classes, config)
    paths = [[path for own in classes.values() for path in own] for classes in sets]
    digests = [[open_clip(path).digest() for path in own] for own in paths]
    record = Record(config, [Task(list(c), d) for c, d in zip(sets, digests, strict=True)])
    resume = resume and folder.checkpoint.exists()
    if resume:
        _check_same_run(folder, record)
    clips = _read_clips([path for own in paths for path in own], config, monitor)

    def classes_of(for_svm: bool) -> list[Class]:
        return [
            Class(task, label, [clips[path] for path in own if (path in aside) == for_svm])
            for task, classes in enumerate(sets)
            for label, own in enumerate(classes.values())
        ]

    with locked(folder.path):
        folder.check_available(reuse=reuse)
        stored = folder.read_checkpoint() if resume else None
        network = build_network(record, stored.model if stored else None, folder).to(where)
        if not stored:
            folder.start(record)
        with torch.random.fork_rng([where.index] if where.type == "cuda" else []):
            _run_steps(network, classes_of(False), config, stored, folder, monitor)
        svm = _fit_svms(Classifier(network, record, {}), classes_of(True), monitor)
        folder.write_checkpoint(Checkpoint(config.steps, network.state_dict(), {}, svm))
    return Classifier(network.eval(), record, svm)


def _check_same_run(folder: RunFolder, record: Record) -> None:
    stored = folder.read_record()
    for name, before in asdict(stored.config).items():
        if (now := getattr(record.config, name)) != before:
            raise DassError(f"{folder.record}: cannot resume with {name} {now}; it was {before}")
    if stored.tasks != record.tasks:
        raise DassError(f"{folder.record}: cannot resume; the clips have changed")


def _read_clips(paths: list[Path], config: Config, monitor: Monitor) -> dict[Path, Clip]:
    store, clips = Store(), {}
    monitor.started("finding the flow", len(paths))
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        for path, clip in zip(
            paths, pool.map(lambda p: Clip(p, config, store), paths), strict=True
        ):
            clips[path] = clip
            monitor.advanced(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return clips


def _run_steps(
    network: TwoStream,
    classes: list[Class],
    config: Config,
    stored: Checkpoint | None,
    folder: RunFolder,
    monitor: Monitor,
) -> None:
    parameters, device = dict(network.train().named_parameters()), next(network.parameters()).device
    optimizer = torch.optim.SGD(parameters.values(), momentum=0.9, weight_decay=config.weight_decay)
    for name, buffer in (stored.momentum if stored else {}).items():
        own = torch.empty_like(parameters[name]).copy_(buffer)
        optimizer.state[parameters[name]]["momentum_buffer"] = own
    steps = range(stored.step if stored else 0, config.steps)
    due = time.monotonic() + INTERVAL_SECONDS
    monitor.started("training", len(steps))
    with (
        # On a CPU the cores are the networks'.
        ThreadPoolExecutor(torch.get_num_threads() if device.type == "cuda" else 1) as pool,
        closing(ahead(draw_batch(classes, config, n, pool.map) for n in steps)) as batches,
    ):
        for step, (batch, chosen) in zip(steps, batches, strict=True):
            torch.manual_seed(config.seed * config.steps + step)
            optimizer.param_groups[0]["lr"] = config.rate_at(step)
            tasks, labels = torch.tensor([each[:2] for each in chosen], device=device).T
            loss = multi_task_loss(
                network(*(channels_first(x, device) for x in batch)), tasks, labels
            )
            if not loss.isfinite():
                raise DassError(f"the loss is not finite at step {step}; lower --learning-rate")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if time.monotonic() >= due and step + 1 < config.steps:
                momentum = {
                    name: optimizer.state[parameter]["momentum_buffer"]
                    for name, parameter in parameters.items()
                    if optimizer.state.get(parameter)
                }
                folder.write_checkpoint(Checkpoint(step + 1, network.state_dict(), momentum, {}))
                due = time.monotonic() + INTERVAL_SECONDS
            monitor.advanced(1)


def _fit_svms(classifier: Classifier, classes: list[Class], monitor: Monitor) -> dict[str, Tensor]:
    monitor.started("fitting the SVM", sum(len(each.clips) for each in classes))
    svms = {}
    for task in sorted({each.task for each in classes if each.clips}):
        scores, labels = [], []
        for each in (each for each in classes if each.task == task):
            scores += [classifier.probabilities(clip, task + 1) for clip in each.clips]
            labels += [each.label] * len(each.clips)
            monitor.advanced(len(each.clips))
        svms[str(task + 1)] = torch.from_numpy(fit_svm(np.stack(scores), labels))
    return svms
