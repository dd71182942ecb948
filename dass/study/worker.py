"""Trains the runs that arrive on standard input as lines of JSON, and answers in kind."""

import json
import os
import queue
import signal
import sys
import threading
from contextlib import nullcontext
from typing import Any

import dass_kernels
from dass.errors import DassError
from dass.training import Monitor, TrainConfig, train


class _Reporter(Monitor):
    def __init__(self) -> None:
        self.parent = os.fdopen(os.dup(1), "w")
        # Whatever a library prints must not be taken for an answer.
        os.dup2(2, 1)

    def send(self, **event: Any) -> None:
        print(json.dumps(event), file=self.parent, flush=True)

    def finished_epoch(self, epoch: int, loss: float) -> None:
        self.send(epoch=epoch)


def _listen(requests: queue.Queue[Any]) -> None:
    for line in sys.stdin:
        requests.put(json.loads(line))
    # The study is gone, perhaps killed. The last checkpoint is whole at any moment.
    os._exit(1)


def main() -> None:
    # The study hears Ctrl-C too, and stops its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests: queue.Queue[Any] = queue.Queue()
    reporter = _Reporter()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while request := requests.get():
        options = {name: request[name] for name in ("out", "device", "graphs")}
        try:
            with dass_kernels.backend(request["backend"]) if request["backend"] else nullcontext():
                train(TrainConfig(**request["config"]), resume=True, monitor=reporter, **options)
            reporter.send(error=None)
        except (DassError, OSError, dass_kernels.BackendError) as error:
            reporter.send(error=str(error))


if __name__ == "__main__":
    main()
