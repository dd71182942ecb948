"""One optimiser step on some videos: as it comes, or replayed from a CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from dass.models import Segmenter
from dass.training.batches import Batch, Example, empty_batch, fill_batch, make_batch
from dass.training.buckets import bucket_for


class Step:
    def __init__(
        self, model: Segmenter, optimizer: torch.optim.Optimizer, dtype: torch.dtype
    ) -> None:
        self.model, self.optimizer, self.dtype = model, optimizer, dtype
        self.device = next(model.parameters()).device

    def __call__(self, examples: Sequence[Example]) -> Tensor:
        """Returns the loss, without waiting for the device."""
        return self.run(make_batch(examples, self.device))

    def run(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        # A cached cast of a weight would go stale inside a graph.
        with torch.autocast(
            self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False
        ):
            loss = self.model.loss(self.model(batch.features, batch.lengths), batch.labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class Recorder(Protocol):
    def warm_up(self, work: Callable[[], Tensor]) -> None: ...

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a function that does `work` again on the same memory."""


class CudaRecorder:
    """Records graphs on the current device, all in one pool of memory."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], Tensor]) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            work()
        torch.cuda.current_stream().wait_stream(self.stream)

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, self.stream):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            # The graphs share memory, so the next replay may overwrite the result.
            return result.clone()

        return replay


class ReplayedStep:
    """Records `step` once for each bucket. `lengths` keeps the padded results exact."""

    def __init__(
        self, step: Step, videos: int, channels: int, buckets: Sequence[int], recorder: Recorder
    ) -> None:
        self.buckets = buckets
        self.batches = {size: empty_batch(videos, channels, size, step.device) for size in buckets}
        self.replays = {}
        with _undone(step):
            # Longest first, so that the others fit in the memory that it leaves.
            for size in reversed(buckets):

                def work(batch: Batch = self.batches[size]) -> Tensor:
                    return step.run(batch)

                recorder.warm_up(work)
                self.replays[size] = recorder.record(work)

    def __call__(self, examples: Sequence[Example]) -> Tensor:
        size = bucket_for(max(len(example.labels) for example in examples), self.buckets)
        fill_batch(self.batches[size], examples)
        return self.replays[size]()


@contextmanager
def _undone(step: Step) -> Iterator[None]:
    """Puts weights and moments back in place, since a graph holds their addresses."""

    def tensors() -> list[Tensor]:
        moments = [value for state in step.optimizer.state.values() for value in state.values()]
        return [*step.model.parameters(), *moments]

    before = {tensor: tensor.detach().clone() for tensor in tensors()}
    yield
    for tensor in tensors():
        # Adam makes its moments on its first step, and starts them from zero.
        tensor.detach().copy_(before.get(tensor, torch.zeros(())))
