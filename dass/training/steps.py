"""One optimiser step: run directly, accumulated over batches, or replayed from a CUDA graph."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

import dass_kernels as dk
from dass.models import Segmenter
from dass.models.segmenter import Output
from dass.runs.optimizers import FlatAdam
from dass.runs.processes import ProcessGroup
from dass.training.augmentation import AugmentedEpoch
from dass.training.batches import Batch, Example, Examples, empty_batch, fill_batch, make_batch
from dass_kernels import cpu
from dass_kernels.replay.capture import Recorder

Loss = Callable[[Output, Tensor], Tensor]

MAX_BUCKETS = 6
# The kernels work in tiles of this many frames, so padding up to a multiple is free.
GRANULE = 64


class _Objective(nn.Module):
    """DDP must wrap the loss too, since BCN's runs a stage of the model."""

    def __init__(self, model: Segmenter, dtype: torch.dtype, loss: Loss | None) -> None:
        super().__init__()
        self.model, self.dtype, self.loss = model, dtype, loss

    def forward(self, features: Tensor, labels: Tensor, lengths: Tensor | None) -> Tensor:
        # A cached cast of a weight would go stale inside a graph.
        with torch.autocast(
            features.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False
        ):
            if self.loss:
                return self.loss(self.model(features, lengths), labels)
            return self.model.training_loss(features, labels, lengths)


class Step:
    def __init__(
        self, model: Segmenter, optimizer: FlatAdam, dtype: torch.dtype, loss: Loss | None = None
    ) -> None:
        """`loss` is by default the model's own."""
        self.model, self.optimizer = model, optimizer
        self.device = next(model.parameters()).device
        # The CPU kernels round inside their products, so autocast's casts would only cost time.
        on_cpu = self.device.type == "cpu" and dk.explain().backend == "cpu"
        rounds = dtype == torch.bfloat16 and on_cpu and cpu.has_bfloat16()
        self.precision = cpu.bfloat16_products if rounds else nullcontext
        self.objective = _Objective(model, torch.float32 if rounds else dtype, loss)
        # Without it, each backward pass would launch a kernel to make its own. A CPU does without,
        # because torch imports SymPy to check a given gradient.
        self.one = None if self.device.type == "cpu" else torch.ones((), device=self.device)

    def __call__(self, examples: Sequence[Example]) -> Tensor:
        """Returns the loss, without waiting for the device."""
        return self.run(make_batch(examples, self.device))

    def run(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        with self.precision():
            loss: Tensor = self.objective(*batch)
            loss.backward(self.one)
        self.optimizer.step()
        return loss.detach()


class AccumulatedStep:
    """One step on the mean loss of videos that are spread over batches or processes."""

    def __init__(self, step: Step, channels: int, group: ProcessGroup) -> None:
        self.step, self.idle = step, empty_batch(1, channels, GRANULE, step.device)
        self.wrapped = group.summing_gradients(step.objective) if group.size > 1 else None

    def __call__(
        self, examples: Examples | AugmentedEpoch, batches: list[list[int]], videos: int
    ) -> list[Tensor]:
        """`batches` are this process's part of the step's `videos`. Returns their losses."""
        self.step.optimizer.zero_grad()
        losses = []
        # A process without a video must still join the sum, and gives it zeros.
        for number, indices in enumerate(batches or [[]], start=1):
            own = [examples[index] for index in indices]
            batch = make_batch(own, self.step.device) if own else self.idle
            with (
                self.wrapped.no_sync() if self.wrapped and number < len(batches) else nullcontext(),
                self.step.precision(),
            ):
                loss = (self.wrapped or self.step.objective)(*batch)
                (loss * (len(own) / videos)).backward()
            losses.append(loss.detach())
        self.step.optimizer.step()
        return losses[: len(batches)]


def choose_buckets(lengths: Iterable[int], most: int = MAX_BUCKETS) -> list[int]:
    """A CUDA graph has fixed shapes, so videos are padded to one of a few lengths.

    Returns at most `most` lengths, ascending, that hold the videos with the least padding.
    """
    counts = Counter(-(-length // GRANULE) * GRANULE for length in lengths)
    sizes = sorted(counts)
    videos_below = np.cumsum([0, *(counts[size] for size in sizes)])
    # For the videos of the first n sizes: the fewest frames so far, and the buckets that give it.
    frames = np.array([0, *[np.inf] * len(sizes)])
    buckets: list[list[int]] = [[] for _ in frames]
    for _ in range(most):
        # Downwards, so that each n builds on the previous round's results.
        for n in range(len(sizes), 0, -1):
            totals = frames[:n] + (videos_below[n] - videos_below[:n]) * sizes[n - 1]
            best = int(totals.argmin())
            frames[n], buckets[n] = totals[best], [*buckets[best], sizes[n - 1]]
    return buckets[-1]


def bucket_for(length: int, buckets: Sequence[int]) -> int:
    return buckets[bisect.bisect_left(buckets, length)]


class ReplayedStep:
    """Records `step` once for each bucket. `lengths` keeps the padded results exact."""

    def __init__(
        self, step: Step, videos: int, channels: int, buckets: Sequence[int], recorder: Recorder
    ) -> None:
        self.buckets = buckets
        self.batches = {size: empty_batch(videos, channels, size, step.device) for size in buckets}
        self.replays = {}
        roll_back = step.optimizer.snapshot()
        # Longest first, so that the others fit in the memory that it leaves.
        for size in reversed(buckets):

            def work(batch: Batch = self.batches[size]) -> Tensor:
                return step.run(batch)

            recorder.warm_up(work)
            self.replays[size] = recorder.record(work)
        roll_back()

    def __call__(self, examples: Sequence[Example]) -> Tensor:
        size = bucket_for(max(len(example.labels) for example in examples), self.buckets)
        fill_batch(self.batches[size], examples)
        # The graphs share memory, so the next replay may overwrite the loss.
        return self.replays[size]().clone()
