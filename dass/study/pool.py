"""Hands runs to worker processes, one at a time for each of their lanes."""

import dataclasses
import itertools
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

from dass.runs.config import TrainConfig


class Job(NamedTuple):
    name: str
    config: TrainConfig
    folder: Path

    @property
    def split(self) -> int:
        return int(self.config.split)

    def __str__(self) -> str:
        return f"{self.name}, split {self.config.split}, seed {self.config.seed}"


class _Worker:
    """A new interpreter, since multiprocessing would run the user's script again."""

    def __init__(self, device: str, options: dict[str, Any], events: queue.Queue[Any]) -> None:
        self.device, self.shared = device, {key: options[key] for key in ("graphs", "additions")}
        self.jobs: dict[int, Job] = {}
        # A failure may leave its GPU context unusable, so it then gets no more jobs.
        self.has_failed = False
        variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "dass.study.worker",
                *filter(None, [device, options["backend"]]),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables | {"OMP_NUM_THREADS": str(options["threads"])},
            text=True,
        )
        threading.Thread(target=self._listen, args=(events,), daemon=True).start()

    def _listen(self, events: queue.Queue[Any]) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                events.put((self, json.loads(line)))
        events.put((self, {"error": f"its process ended with status {self.process.wait()}"}))

    def start(self, lane: int, job: Job) -> None:
        assert self.process.stdin is not None
        self.jobs[lane] = job
        request = {"config": dataclasses.asdict(job.config), "out": str(job.folder)}
        # If it has died, the listener says so.
        with suppress(OSError):
            print(
                json.dumps(request | {"lane": lane} | self.shared),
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
    """Returns the jobs that failed, each with its cause. A failure does not stop the others."""
    waiting, failures = deque(jobs), []
    events: queue.Queue[Any] = queue.Queue()
    workers: list[_Worker] = []

    def launch(devices: Sequence[str]) -> None:
        started = [_Worker(device, options, events) for device in devices]
        workers.extend(started)
        for lane, worker in itertools.product(range(options["streams"]), started):
            if waiting:
                worker.start(lane, waiting.popleft())

    try:
        launch(devices)
        while workers:
            worker, event = events.get()
            if worker not in workers:
                continue
            if "epoch" in event:
                on_epoch(worker.jobs[event["lane"]], event["epoch"])
                continue
            error = event["error"]
            for lane in [event["lane"]] if "lane" in event else list(worker.jobs):
                job = worker.jobs.pop(lane)
                failures += [(job, error)] if error else []
                worker.has_failed |= error is not None
                on_finish(job, error)
                if waiting and not worker.has_failed:
                    worker.start(lane, waiting.popleft())
            if not worker.jobs:
                worker.stop()
                workers.remove(worker)
                launch([worker.device] if waiting else [])
    finally:
        for worker in workers:
            worker.stop()
    return failures
