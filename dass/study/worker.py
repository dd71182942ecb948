"""Trains the runs that arrive on standard input as lines of JSON, and reports in JSON.

Its arguments are the device and any backend. Each request names a lane, and lanes run together.
"""

import json
import os
import queue
import signal
import sys
import threading
import traceback
from contextlib import nullcontext
from typing import Any, TextIO

import torch

import dass_kernels
from dass.errors import DassError
from dass.study.lanes import Lane, Turns
from dass.training import Monitor, TrainConfig, train


class _Runner(Monitor):
    def __init__(self, number: int, device: str, turns: Turns, parent: TextIO) -> None:
        self.number, self.device, self.parent = number, device, parent
        self.lane = Lane(turns, torch.device(device))
        self.requests: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while request := self.requests.get():
            with self.lane.running():
                self._send(error=self._train(request))

    def _train(self, request: dict[str, Any]) -> str | None:
        options = {"device": self.device, "graphs": request["graphs"], "monitor": self}
        options["additions"] = request["additions"]
        try:
            train(TrainConfig(**request["config"]), request["out"], resume=True, **options)
        except (DassError, OSError, dass_kernels.BackendError) as error:
            return str(error)
        except Exception as error:
            traceback.print_exc()
            return repr(error)
        return None

    def _send(self, **event: Any) -> None:
        print(json.dumps({"lane": self.number, **event}), file=self.parent, flush=True)

    def finished_step(self) -> None:
        self.lane.give_way()

    def finished_epoch(self, epoch: int, loss: float) -> None:
        self._send(epoch=epoch)


def main(device: str, backend: str | None = None) -> None:
    # The parent process gets Ctrl-C too, and stops its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = os.fdopen(os.dup(1), "w")
    # Whatever a library prints must not be taken for an answer.
    os.dup2(2, 1)
    turns, runners = Turns(), {}
    with dass_kernels.backend(backend) if backend else nullcontext():
        for line in sys.stdin:
            request = json.loads(line)
            if (number := request["lane"]) not in runners:
                runners[number] = _Runner(number, device, turns, parent)
            runners[number].requests.put(request)
        # The parent has ended. Exiting at once is safe, since checkpoints are written atomically.
        os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
