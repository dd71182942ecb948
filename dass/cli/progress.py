"""Shows progress as a bar on a terminal, and as occasional lines in a log file."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich import progress

from dass.cli.common import computing, messages, say, say_notes
from dass.cli.flags import Flags
from dass.progress import Monitor, TrainingMonitor

if TYPE_CHECKING:
    from dass.data.dataset import Split

_SECONDS_BETWEEN_LINES = 30


class TerminalMonitor(Monitor):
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
        self.task = self.bars.add_task("loading", total=None)
        self.last_line = time.monotonic()

    def checked_file(self, done: int, total: int) -> None:
        self.bars.update(self.task, description="checking the data", completed=done, total=total)

    def started(self, task: str, total: int) -> None:
        self.last_line = time.monotonic()
        self.bars.reset(self.task, description=task, total=total)

    def advanced(self, steps: int) -> None:
        self.bars.advance(self.task, steps)
        if not messages.is_terminal and time.monotonic() > self.last_line + _SECONDS_BETWEEN_LINES:
            self.last_line, task = time.monotonic(), self.bars.tasks[0]
            say(f"{task.description}: {task.percentage:.0f}%")

    def noted(self, message: str) -> None:
        say(message)

    def failed(self, message: str) -> None:
        say(f"error: {message}", "red")


@contextmanager
def working(flags: Flags) -> Iterator[TerminalMonitor]:
    """`computing`, with a progress bar. It also adds the bar's `monitor` to `flags`."""
    flags["monitor"] = monitor = TerminalMonitor()
    with computing(flags), monitor.bars:
        yield monitor


class TerminalTrainingMonitor(TrainingMonitor):
    """A log file gets a line for each epoch."""

    def __init__(self, terminal: TerminalMonitor) -> None:
        self.terminal, self.bars, self.task, self.epochs = terminal, terminal.bars, terminal.task, 0

    def planned(self, epochs: int, chosen: Mapping[str, tuple[Any, str]]) -> None:
        self.epochs, by_reason = epochs, defaultdict(list)
        for name, (value, reason) in chosen.items():
            by_reason[reason].append(f"{name}={value:g}")
        if by_reason:
            say("Chosen for this data (a flag or --option overrides each):")
        for reason, settings in by_reason.items():
            say(f"  {', '.join(settings)}, because {reason}.")

    def checked_file(self, done: int, total: int) -> None:
        self.terminal.checked_file(done, total)

    def noted(self, message: str) -> None:
        say_notes([message])

    def started(self, videos: "Split", where: str, epochs_done: int, steps_per_epoch: int) -> None:
        say_notes(videos.notes)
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
        self._show(f"pretraining, epoch {epoch}/{epochs}")

    def finished_step(self) -> None:
        self.bars.advance(self.task)

    def finished_epoch(self, epoch: int, loss: float) -> None:
        self._show(f"epoch {epoch}/{self.epochs}  loss {loss:.3f}")

    def _show(self, line: str) -> None:
        self.bars.update(self.task, description=line)
        if not messages.is_terminal:
            say(line)
