"""When checkpoints are written. An epoch of short videos can be quicker than writing one."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from dass.runs.folder import Checkpoint, RunFiles

INTERVAL_SECONDS = 5.0


class Learner(Protocol):
    """A model and its optimiser, an epoch at a time."""

    losses: list[float]  # one for each finished epoch

    def run_epoch(self, after_step: Callable[[], None]) -> None: ...

    def curves(self, epoch: int) -> dict[str, float]: ...

    def checkpoint(self) -> Checkpoint: ...

    def snapshot(self) -> Callable[[], None]:
        """A function that undoes all training from now on."""


@contextmanager
def checkpointing(
    trainer: Learner, folder: RunFiles, interval: float | None = None
) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each epoch, which writes if the last write was a while ago.

    However the block ends, the last finished epoch is on disk afterwards.
    """
    due, pause = time.monotonic(), INTERVAL_SECONDS if interval is None else interval
    go_back: Callable[[], None] | None = None

    def after_epoch() -> None:
        nonlocal due, go_back
        go_back = trainer.snapshot()
        if time.monotonic() >= due:
            folder.write_checkpoint(trainer.checkpoint())
            due, go_back = time.monotonic() + pause, None

    try:
        yield after_epoch
    finally:
        if go_back:
            go_back()
            folder.write_checkpoint(trainer.checkpoint())
