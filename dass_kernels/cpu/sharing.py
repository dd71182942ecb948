"""Stops waiting threads from spinning while other programs want the same cores.

A spinning thread holds a core that the thread it waits for may need, which can make a step twenty
times as slow. On an idle machine, sleeping costs a quarter of the speed. GNU OpenMP reads its
settings only once, but it spins briefly whenever it manages more threads than there are cores. So
a team of idle threads is the switch.
"""

import glob
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from dass_kernels.cpu import native

_SECONDS_A_LOOK, _SECONDS_OF_SHARING = 0.2, 10.0
# The machine is busy if a thread spent this share of its time waiting for a core.
_BUSY_SHARE = 0.25


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Inside the block, torch's threads stop spinning while the machine is busy. Results stay."""
    threads, done = torch.get_num_threads(), threading.Event()
    watcher = threading.Thread(target=_watch, args=(threads, done), daemon=True)
    if native and threads > 1:
        watcher.start()
    try:
        yield
    finally:
        done.set()
        if watcher.is_alive():
            watcher.join()


def _seconds_queued() -> dict[str, float]:
    """How long each of this process's threads has waited for a core so far."""
    seconds = {}
    for task in glob.glob("/proc/self/task/*"):
        with suppress(OSError):  # the thread has just ended
            seconds[task] = int(Path(task, "schedstat").read_bytes().split()[1]) / 1e9
    return seconds


def _watch(threads: int, done: threading.Event) -> None:
    while (before := _seconds_queued()) and not done.wait(_SECONDS_A_LOOK):
        waits = (now - before.get(name, now) for name, now in _seconds_queued().items())
        if max(waits, default=0) > _BUSY_SHARE * _SECONDS_A_LOOK:
            owner = threading.Thread(target=_hold_an_idle_team, args=(threads, done))
            owner.start()
            owner.join()


def _hold_an_idle_team(threads: int, done: threading.Event) -> None:
    """A team lasts as long as the thread that started it."""
    native.fma_loop(0, max(0, len(os.sched_getaffinity(0)) - threads) + 2)
    done.wait(_SECONDS_OF_SHARING)
