import time
from typing import Self

from dass.cli.common import messages, say
from dass.cli.progress import Bars
from dass.progress import Monitor

_SECONDS_BETWEEN_LINES = 30


class TerminalTaskMonitor(Bars, Monitor):
    """A bar on a terminal, and a line now and then in a log file."""

    def __enter__(self) -> Self:
        self.bars.update(self.task, description="loading")
        self.bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.bars.stop()

    def started(self, task: str, total: int) -> None:
        self.said = time.monotonic()
        self.bars.reset(self.task, description=task, total=total)

    def advanced(self, steps: int) -> None:
        self.bars.advance(self.task, steps)
        if not messages.is_terminal and time.monotonic() > self.said + _SECONDS_BETWEEN_LINES:
            self.said, task = time.monotonic(), self.bars.tasks[0]
            say(f"{task.description}: {task.percentage:.0f}%")

    def noted(self, message: str) -> None:
        say(message)

    def failed(self, message: str) -> None:
        say(f"error: {message}", "red")
