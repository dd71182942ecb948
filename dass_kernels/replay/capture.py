"""The one interface to CUDA graphs. `replay`, the trainers and the benchmarks all record by it."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar

import torch

_Result = TypeVar("_Result")
_WAIT = "called a synchronizing"


class Recorder(Protocol):
    """Records graphs that share one pool of memory, so each may overwrite the others' results."""

    def warm_up(self, work: Callable[[], object]) -> None:
        """Runs `work` where it will be recorded."""

    def record(self, work: Callable[[], _Result]) -> Callable[[], _Result]:
        """Runs the Python code of `work`, but none of its kernels.

        The returned function runs the kernels alone, on the same memory, and returns the object
        that `work` did.
        """

    def reporting_waits(self, report: Callable[[], None]) -> AbstractContextManager[None]:
        """Inside this, each wait for the device calls `report`."""


def recorder_for(device: torch.device) -> Recorder | None:
    """None for a device that has no graphs."""
    return CudaRecorder(device) if device.type == "cuda" else None


class CudaRecorder:
    def __init__(self, device: torch.device | None = None) -> None:
        # Libraries keep a workspace for each stream, so runs that share a card stay on their own.
        # The default stream cannot be captured.
        current = torch.cuda.current_stream(device)
        is_default = current == torch.cuda.default_stream(device)
        self.stream = torch.cuda.Stream(device) if is_default else current
        self.pool = torch.cuda.graph_pool_handle()
        # torch closes a pool when its last graph is freed, and cannot capture into it again.
        self._latest: torch.cuda.CUDAGraph | None = None

    def warm_up(self, work: Callable[[], object]) -> None:
        with self._on_own_stream():
            work()
        # The pool cannot use the memory that `work` has left in the allocator's cache.
        torch.cuda.synchronize(self.stream.device)
        torch.cuda.empty_cache()

    def record(self, work: Callable[[], _Result]) -> Callable[[], _Result]:
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also wait for the card and empty the allocator's cache.
        with self._on_own_stream(), _without_collection():
            # The first capture makes tensors for the generator, which later ones write to.
            with torch.inference_mode(False), torch.no_grad():
                # Another thread, such as a DataLoader's, may go on pinning memory.
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                    graph.capture_end()
                self._latest = graph

        def replay() -> _Result:
            graph.replay()
            return result

        return replay

    @contextmanager
    def reporting_waits(self, report: Callable[[], None]) -> Iterator[None]:
        mode, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning
        # The mode is the whole process's. A backward pass warns in the thread that started it.
        thread = threading.get_ident()

        def sort(message: Warning | str, *where: Any, **options: Any) -> None:
            if _WAIT not in str(message):
                show(message, *where, **options)
            elif threading.get_ident() == thread:
                report()

        with warnings.catch_warnings():
            warnings.filterwarnings("always", f".*{_WAIT}")
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            warnings.showwarning = sort
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """A capture begins by writing the generator's offset, which a queued replay still reads."""
        current = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            current.wait_stream(self.stream)


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector might free an old graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
