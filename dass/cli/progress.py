from collections.abc import Sequence
from pathlib import Path

from rich import progress

from dass.cli.common import messages, say
from dass.data.dataset import Split
from dass.study import StudyMonitor
from dass.study.pool import Job
from dass.training import Monitor


class Bars:
    def __init__(self) -> None:
        self.bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=messages,
            transient=True,
            refresh_per_second=4,
            disable=not messages.is_terminal,
        )
        self.task = self.bars.add_task("checking the data", total=None)

    def checked_file(self, done: int, total: int) -> None:
        self.bars.update(self.task, completed=done, total=total)

    def noted(self, message: str) -> None:
        say(message, "yellow")


class TerminalMonitor(Bars, Monitor):
    """Progress bars on a terminal, and a line per epoch in a log file."""

    def __init__(self, epochs: int) -> None:
        self.epochs = epochs
        super().__init__()

    def started(self, videos: Split, where: str, epochs_done: int, steps_per_epoch: int) -> None:
        for note in videos.notes:
            say(note, "yellow")
        say(
            f"Training with {len(videos.train)} videos ({videos.channels} channels, "
            f"{len(videos.classes.names)} classes) on the {where}"
            + (f", resuming after epoch {epochs_done}." if epochs_done else ".")
        )
        self.bars.reset(
            self.task,
            description="training",
            total=self.epochs * steps_per_epoch,
            completed=epochs_done * steps_per_epoch,
        )

    def finished_pretraining_epoch(self, epoch: int, epochs: int) -> None:
        self._show(f"pretraining the barriers, epoch {epoch}/{epochs}")

    def finished_step(self) -> None:
        self.bars.advance(self.task)

    def finished_epoch(self, epoch: int, loss: float) -> None:
        self._show(f"epoch {epoch}/{self.epochs}  loss {loss:.3f}")

    def _show(self, line: str) -> None:
        self.bars.update(self.task, description=line)
        if not messages.is_terminal:
            say(line)


class TerminalStudyMonitor(Bars, StudyMonitor):
    """One bar over all the epochs, and a line for each run."""

    def started(self, pending: Sequence[Job], finished: int, workers: int) -> None:
        self.finished, self.runs = finished, finished + len(pending)
        self.epochs: dict[Path, int] = {}
        if pending:
            kept = f" {finished} are finished already." if finished else ""
            say(f"Training {len(pending)} runs, {workers} at a time.{kept}")
        total = sum(job.config.epochs or 0 for job in pending)
        self.bars.reset(self.task, description="training", total=total)

    def finished_epoch(self, job: Job, epoch: int) -> None:
        self.epochs[job.folder] = epoch
        self.bars.update(self.task, completed=sum(self.epochs.values()))

    def finished_run(self, job: Job, error: str | None) -> None:
        self.finished += 1
        self.finished_epoch(job, job.config.epochs or 0)
        say(f"[{self.finished}/{self.runs}] {job}: {error or 'done'}", "red" if error else "")
