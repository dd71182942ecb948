"""Hands runs to worker processes, one at a time each."""

import dataclasses
import json
import os
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dass.training.config import TrainConfig


class Job(NamedTuple):
    name: str
    config: TrainConfig
    folder: Path

    def __str__(self) -> str:
        return f"{self.name}, split {self.config.split}, seed {self.config.seed}"


class _Worker:
    """A new interpreter, since multiprocessing would run the user's script again."""

    def __init__(self, device: str, threads: int, events: queue.Queue[Any]) -> None:
        self.device = device
        variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "dass.study.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables | {"OMP_NUM_THREADS": str(threads)},
            text=True,
        )
        threading.Thread(target=self._listen, args=(events,), daemon=True).start()

    def _listen(self, events: queue.Queue[Any]) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                events.put((self, json.loads(line)))
        events.put((self, {"error": f"its process ended with status {self.process.wait()}"}))

    def start(self, job: Job, options: dict[str, Any]) -> None:
        assert self.process.stdin is not None
        request = {"config": dataclasses.asdict(job.config), "out": str(job.folder)}
        # If it has died, the listener says so.
        with suppress(OSError):
            print(
                json.dumps(request | options | {"device": self.device}),
                file=self.process.stdin,
                flush=True,
            )

    def stop(self) -> None:
        assert self.process.stdin is not None
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self.process.stdin.close()


def run_jobs(
    jobs: Sequence[Job],
    devices: Sequence[str],
    options: dict[str, Any],
    on_epoch: Callable[[Job, int], None],
    on_finish: Callable[[Job, str | None], None],
) -> list[tuple[Job, str]]:
    """Returns those that failed, and why. The others go on."""
    waiting, failures = deque(jobs), []
    events: queue.Queue[Any] = queue.Queue()
    busy: dict[_Worker, Job] = {}

    def assign(worker: _Worker) -> None:
        busy[worker] = waiting.popleft()
        worker.start(busy[worker], options)

    try:
        for device in devices:
            assign(_Worker(device, options["threads"], events))
        while busy:
            worker, event = events.get()
            if worker not in busy:
                continue
            if "epoch" in event:
                on_epoch(busy[worker], event["epoch"])
                continue
            job, error = busy[worker], event["error"]
            failures += [(job, error)] if error else []
            on_finish(job, error)
            # After a failure its GPU context may be of no further use.
            if error or not waiting:
                worker.stop()
            del busy[worker]
            if waiting:
                assign(_Worker(worker.device, options["threads"], events) if error else worker)
    finally:
        for worker in busy:
            worker.stop()
    return failures
