"""Several runs in one process, each with a CUDA stream and random generators of its own.

Only one thread runs at a time, and it yields after queuing each step, so the GPU works on several
runs' steps at once. Separate processes would get the GPU in turns.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

# torch hands out 32 streams, and then the same ones again.
MAX_LANES = 16


class Turns:
    """A lock that goes to its waiters in the order in which they came."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[object] = deque()

    def wait(self, who: object) -> None:
        with self._changed:
            self._line.append(who)
            self._changed.wait_for(lambda: self._line[0] is who)

    def leave(self) -> None:
        with self._changed:
            self._line.popleft()
            self._changed.notify_all()


class Lane:
    def __init__(self, turns: Turns, device: torch.device) -> None:
        self._turns, self._cpu_state = turns, torch.get_rng_state()
        self._stream = None
        if device.type == "cuda":
            # Another lane may be recording a graph, which no other thread may disturb.
            turns.wait(self)
            try:
                self._stream = torch.cuda.Stream(device)
                self._generator = torch.cuda.default_generators[device.index]
                # A graph keeps the state that it was recorded with, so each lane needs its own.
                self._gpu_state = self._generator.clone_state()
            finally:
                turns.leave()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._take_turn()
        try:
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                yield
        finally:
            self._turns.leave()

    def give_way(self) -> None:
        self._cpu_state = torch.get_rng_state()
        self._turns.leave()
        self._take_turn()

    def _take_turn(self) -> None:
        self._turns.wait(self)
        torch.set_rng_state(self._cpu_state)
        if self._stream:
            self._generator.graphsafe_set_state(self._gpu_state)
