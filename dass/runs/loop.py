"""The course of training that every task follows: check, resume, run the epochs, finish."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import torch

from dass.data.dataset import DataSet
from dass.devices import choose_device, explaining_memory, forked_generators
from dass.files import locked
from dass.progress import BaseMonitor, Monitor
from dass.runs.folder import R, RunFolder
from dass.runs.logs import Logs
from dass.runs.processes import ProcessGroup
from dass.runs.resume import check_resumable
from dass.runs.trainer import BaseTrainer
from dass_kernels.cpu.sharing import sharing_cores

# The least time between checkpoints. An epoch of short videos can be quicker than writing one.
INTERVAL_SECONDS = 5.0

A = TypeVar("A")
B = TypeVar("B")


class TrainingRun(ExitStack, Generic[R]):
    """Takes one run from a request to its results. Use it in a `with` block.

    Nothing on disk changes before `start`, so check the input first. From `start` to the end of
    the block the folder is locked. Of several processes, only the main one touches the folder.
    """

    def __init__(
        self,
        folder: RunFolder[R],
        resume: bool,
        overwrite: bool,
        group: ProcessGroup,
        monitor: BaseMonitor,
        *,
        forks_generators: bool = True,
    ) -> None:
        super().__init__()
        self.folder, self.resume, self.overwrite = folder, resume, overwrite
        self.group, self.device, self.monitor = group, group.device, monitor
        if group.is_main:
            folder.check_request(resume=resume, overwrite=overwrite)
        if forks_generators:
            self.enter_context(forked_generators(self.device))
        if self.device.type == "cuda":
            self.enter_context(torch.cuda.device(self.device))

    @property
    def resumes(self) -> bool:
        return self.resume and self.folder.checkpoint.exists()

    def stored(self) -> R | None:
        """The record of the run that is resumed, if one is."""
        return self.folder.resumable_record() if self.resume else None

    def check(self, record: R) -> None:
        """Refuses to resume a different run. `start` does too, so call this before slow work."""
        if self.resumes:
            check_resumable(self.folder, record)

    def start(self, record: R, trainer: BaseTrainer, data: DataSet | None = None) -> None:
        """Restores any checkpoint, and writes the record and any splits made for `data`."""
        checkpoint = None
        if self.group.is_main:
            self.enter_context(locked(self.folder.path))
            self.folder.check_request(resume=self.resume, overwrite=self.overwrite)
            self.check(record)
            checkpoint = self.folder.read_checkpoint() if self.resumes else None
        if checkpoint := self.group.gather(checkpoint)[0]:
            with self.folder.restoring():
                trainer.restore(checkpoint)
        trainer.prepare()
        if self.group.is_main:
            for message in data.save() if data else ():
                self.monitor.noted(message)
            self.folder.start(record, keep_checkpoint=checkpoint is not None)

    def finish(self, trainer: BaseTrainer, results: dict[str, Any]) -> None:
        self.folder.finish(results | {"losses": trainer.losses})


class TaskRun(TrainingRun[R]):
    """A run in one process, whose monitor counts steps."""

    monitor: Monitor

    def __init__(
        self,
        folder: RunFolder[R],
        resume: bool,
        overwrite: bool,
        device: str | torch.device | None,
        monitor: Monitor | None,
        **options: bool,
    ) -> None:
        group = ProcessGroup(choose_device(device))
        super().__init__(folder, resume, overwrite, group, monitor or Monitor(), **options)

    def map(self, task: str, function: Callable[[A], B], items: Sequence[A]) -> list[B]:
        """Prepares the training data on as many threads as torch uses."""
        self.monitor.started(task, len(items))
        pool, results = ThreadPoolExecutor(torch.get_num_threads()), []
        try:
            for result in pool.map(function, items):
                results.append(result)
                self.monitor.advanced(1)
        finally:
            pool.shutdown(cancel_futures=True)
        return results

    def fit(self, trainer: BaseTrainer, interval: float | None = None) -> None:
        steps = trainer.steps_in(trainer.epochs) - trainer.steps_in(len(trainer.losses))
        self.monitor.started("training", steps)
        with explaining_memory(lambda: f"{self.folder.path}: training", "lower --batch-size"):
            run_epochs(trainer, self.folder, lambda: self.monitor.advanced(1), interval=interval)


@sharing_cores()
def run_epochs(
    trainer: BaseTrainer,
    folder: RunFolder[Any] | None,
    after_step: Callable[[], None] = lambda: None,
    after_epoch: Callable[[int, float], None] = lambda epoch, loss: None,
    interval: float | None = None,
) -> None:
    """Runs the remaining epochs, with logs and checkpoints if there is a `folder`.

    However it ends, the last finished epoch is on disk afterwards.
    """
    done, pause = len(trainer.losses), INTERVAL_SECONDS if interval is None else interval
    logs = folder and Logs(folder.logs, [trainer.curves(n + 1) for n in range(done)])
    due, roll_back = time.monotonic(), None
    try:
        for epoch in range(done + 1, trainer.epochs + 1):
            trainer.run_epoch(after_step)
            if folder and logs:
                roll_back = trainer.snapshot()
                if time.monotonic() >= due:
                    folder.write_checkpoint(trainer.checkpoint())
                    due, roll_back = time.monotonic() + pause, None
                logs.add(epoch, trainer.curves(epoch))
            after_epoch(epoch, trainer.losses[-1])
    finally:
        if folder and roll_back:
            roll_back()
            folder.write_checkpoint(trainer.checkpoint())
