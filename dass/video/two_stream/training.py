"""From folders of clips to a finished Two-Stream run."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dass.data.splits import deal, read_groups
from dass.devices import seed_torch
from dass.errors import DassError
from dass.progress import Monitor
from dass.runs.folder import RunFolder
from dass.runs.loop import TaskRun
from dass.runs.trainer import StepTrainer
from dass.video.decoding import open_clip
from dass.video.pipeline import Batch, as_batch, channels_first, prefetch
from dass.video.store import Store
from dass.video.two_stream.classifier import (
    Classifier,
    Record,
    Scores,
    Task,
    build_network,
    fit_svm,
)
from dass.video.two_stream.clips import Clip, Sample, find_clips
from dass.video.two_stream.config import Config
from dass.video.two_stream.network import TwoStream, multi_task_loss

_PARTS = 5
_JITTER_LEVELS = 10


def held_out(root: Path, classes: dict[str, list[Path]], config: Config) -> set[Path]:
    """Picks about a fifth of the clips for the SVM, as scores on training clips are too high."""
    if not config.svm:
        return set()
    if config.group_by is None:
        choices = [{p for paths in classes.values() for p in paths[1::_PARTS]}]
    else:
        paths = [path for own in classes.values() for path in own]
        subjects = read_groups(config.group_by, sorted({path.stem for path in paths}))
        parts = deal({str(path): subjects[path.stem] for path in paths}, _PARTS)
        choices = [set(map(Path, part)) for part in parts]
    for choice in choices:
        if all(0 < len(choice.intersection(own)) < len(own) for own in classes.values()):
            return choice
    raise DassError(
        f"{root}: too few clips or subjects to hold out some of every class for the SVM; add "
        "more, or pass --no-svm"
    )


class ClassClips(NamedTuple):
    task: int  # the index of the data set, from 0
    label: int
    clips: list[Clip]


def draw_batch(
    classes: Sequence[ClassClips],
    config: Config,
    step: int,
    each: Callable[..., Iterable[Any]] = map,
) -> tuple[Batch, list[ClassClips]]:
    """Draws a batch whose class counts differ by at most one. `each` may be a parallel map."""
    random = np.random.default_rng([config.seed, step])
    order = np.resize(random.permutation(len(classes)), config.batch_size)
    chosen = [classes[index] for index in order.tolist()]
    return as_batch(list(each(_draw, chosen, random.spawn(len(chosen))))), chosen


def _draw(chosen: ClassClips, random: np.random.Generator) -> Sample:
    clip = chosen.clips[random.integers(len(chosen.clips))]
    sample, side = clip.sample(clip.starts[random.integers(len(clip.starts))]), clip.config.crop
    top, left = (int(random.integers(size - side + 1)) for size in sample.picture.shape[:2])
    sample = sample.cropped(top, left, side)
    sample = sample.mirrored() if random.random() < 0.5 else sample
    tinted = sample.picture + random.normal(0, _JITTER_LEVELS, 3).astype(np.int16)
    return sample._replace(picture=tinted.clip(0, 255).astype(np.uint8))


class Trainer(StepTrainer):
    def __init__(self, network: TwoStream, classes: list[ClassClips], config: Config) -> None:
        weights = network.parameters()
        optimizer = torch.optim.SGD(weights, momentum=0.9, weight_decay=config.weight_decay)
        super().__init__(network, optimizer, config)
        self.classes, self.config = classes, config

    def losses_of(self, steps: range) -> Generator[Tensor, None, None]:
        config, device = self.config, self.device
        with (
            # On a CPU the networks need the cores, so one thread prepares the batches.
            ThreadPoolExecutor(torch.get_num_threads() if device.type == "cuda" else 1) as pool,
            closing(
                prefetch(draw_batch(self.classes, config, n, pool.map) for n in steps)
            ) as batches,
        ):
            for batch, chosen in batches:
                tasks, labels = torch.tensor([each[:2] for each in chosen], device=device).T
                logits = self.network(*(channels_first(x, device) for x in batch))
                yield multi_task_loss(logits, tasks, labels)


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
    """Trains the spatial and temporal networks, and the SVM that fuses them.

    Args:
        data: A folder with a folder of clips for each class. Several such data sets train
            together, and each gets its own output layers.
        out: The run folder to write. Bad input changes nothing on disk.
        config: The settings. By default `Config.preset()`.
        resume: Whether to continue the run in `out` from its last checkpoint. Settings that
            you leave out keep the run's own values.
        overwrite: Whether to replace the run in `out`.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        monitor: Is told of the progress.

    Returns:
        The trained `Classifier`.
    """
    config, folder = config or Config.preset(), RunFolder(out, Record)
    with TaskRun(folder, resume, overwrite, device, monitor) as run:
        if stored := run.stored():
            config = config.inheriting(stored.config)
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
        run.check(record)
        every, store = [path for own in paths for path in own], Store()
        flows = run.map("finding the flow", lambda path: Clip(path, config, store), every)
        clips = dict(zip(every, flows, strict=True))

        def classes_of(for_svm: bool) -> list[ClassClips]:
            return [
                ClassClips(task, label, [clips[path] for path in own if (path in aside) == for_svm])
                for task, classes in enumerate(sets)
                for label, own in enumerate(classes.values())
            ]

        seed_torch(config.seed, run.device)
        network = build_network(record).to(run.device)
        trainer = Trainer(network, classes_of(for_svm=False), config)
        run.start(record, trainer)
        run.fit(trainer)
        svm = _fit_svms(Classifier(network, record, []), classes_of(for_svm=True), run.monitor)
        run.finish(trainer, {"svm": [weights.tolist() for weights in svm]})
    return Classifier(network.eval(), record, svm)


def _fit_svms(classifier: Classifier, classes: list[ClassClips], monitor: Monitor) -> list[Scores]:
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
