"""From folders of clips to a finished Two-Stream run."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from dass.devices import choose_device, forked_generators
from dass.errors import DassError
from dass.files import write_json
from dass.progress import Monitor
from dass.runs.loop import run_epochs
from dass.video.store import Store
from dass.video.two_stream.classifier import Classifier, build_network
from dass.video.two_stream.clips import Clip, find_clips, open_clip
from dass.video.two_stream.config import Config
from dass.video.two_stream.fusion import Scores, fit_svm
from dass.video.two_stream.record import Record, Task, run_folder
from dass.video.two_stream.sampling import Class, held_out
from dass.video.two_stream.trainer import Trainer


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
    config, monitor, folder = config or Config.preset(), monitor or Monitor(), run_folder(out)
    where = choose_device(device)
    folder.check_request(resume=resume, overwrite=overwrite)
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
    if resume:
        folder.check_resumable(record)  # before the slow part
    clips = _read_clips([path for own in paths for path in own], config, monitor)

    def classes_of(for_svm: bool) -> list[Class]:
        return [
            Class(task, label, [clips[path] for path in own if (path in aside) == for_svm])
            for task, classes in enumerate(sets)
            for label, own in enumerate(classes.values())
        ]

    network = build_network(record, where)
    trainer = Trainer(network, classes_of(for_svm=False), config)
    with (
        folder.training(record, resume=resume, overwrite=overwrite) as checkpoint,
        forked_generators(where),
    ):
        if checkpoint:
            trainer.restore(checkpoint)
        monitor.started("training", config.steps - trainer.steps_in(len(trainer.losses)))
        run_epochs(trainer, trainer.epochs, folder, lambda: monitor.advanced(1))
        svm = _fit_svms(Classifier(network, record, []), classes_of(for_svm=True), monitor)
        write_json(folder.results, {"losses": trainer.losses, "svm": [x.tolist() for x in svm]})
    return Classifier(network.eval(), record, svm)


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


def _fit_svms(classifier: Classifier, classes: list[Class], monitor: Monitor) -> list[Scores]:
    monitor.started("fitting the SVM", sum(len(each.clips) for each in classes))
    svms = []
    for task in sorted({each.task for each in classes if each.clips}):
        scores, labels = [], []
        for each in (each for each in classes if each.task == task):
            scores += [classifier.probabilities(clip, task + 1) for clip in each.clips]
            labels += [each.label] * len(each.clips)
            monitor.advanced(len(each.clips))
        svms.append(fit_svm(np.stack(scores), labels))
    return svms
