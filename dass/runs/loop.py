"""The loop over epochs, for any kind of model."""

from collections.abc import Callable

from dass.runs.folder import RunFiles
from dass.runs.logs import Logs
from dass.training.checkpoints import Learner, checkpointing


def run_epochs(
    learner: Learner,
    epochs: int,
    folder: RunFiles,
    after_step: Callable[[], None],
    after_epoch: Callable[[int, float], None] = lambda epoch, loss: None,
    *,
    writes: bool = True,
    interval: float | None = None,
) -> None:
    """From the learner's next epoch on. Of several processes, only one `writes`.

    `interval` is the least seconds between checkpoints.
    """
    done = len(learner.losses)
    logs = Logs(folder.logs, [learner.curves(n + 1) for n in range(done)]) if writes else None
    with checkpointing(learner, folder, interval) as keep:
        for epoch in range(done + 1, epochs + 1):
            learner.run_epoch(after_step)
            if logs:
                keep()
                logs.add(epoch, learner.curves(epoch))
            after_epoch(epoch, learner.losses[-1])
