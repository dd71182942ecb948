"""A GPU training step's launches, and its host's time with the launches stubbed out.

    python -m benchmarks.launches

Neither needs a GPU. The CUDA kernels' own host code runs, against the emulator's runtime.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dass.models import MultiStageTCN, Segmenter, build
from dass.runs.optimizers import FlatAdam, WeightAverage
from dass.training.batches import Batch
from dass.training.steps import Step
from dass_kernels import cuda
from dass_kernels.ops import checks
from testing import emulation

MODELS = ("dass", "mstcn", "mstcn2", "asformer")
WAITS = ("_local_scalar_dense", "nonzero")
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "scalar_tensor", "promote_types")


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace == "dass_kernels":
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        # Inside another op, such as `to` or `contiguous`, only the parts show what is launched.
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if not func.is_view and not name.startswith(_NO_KERNEL):
            self.counts[name] += 1
        return func(*args, **kwargs)


def _model(name: str, width: int) -> Segmenter:
    """Four stages of ten layers, from 2048 channels."""
    if name == "dass":
        return MultiStageTCN(2048, 19, ["local", "dilated", "dilated", "dilated"], width)
    return build(name, 2048, 19, n_features=width)


@contextmanager
def _stubbed_step(
    name: str, width: int, dtype: torch.dtype
) -> Iterator[tuple[Callable[[], Any], Counter[str]]]:
    """One padded video, as a graph replays it. Also gives the count of each Triton kernel."""
    model = _model(name, width)
    optimizer = FlatAdam([model.parameters()], 5e-4)
    optimizer.flatten_stacks(model)
    optimizer.take_over(WeightAverage([optimizer.groups[0].weights]))
    step = Step(model, optimizer, dtype)
    batch = Batch(torch.rand(1, 2048, 8), torch.zeros(1, 8, dtype=torch.long), torch.tensor([5]))
    with (
        emulation.stubbed_launches() as triton_launches,
        mock.patch.object(checks, "can_read_values", lambda tensor: False),
    ):
        step.run(batch)
        triton_launches.clear()
        yield lambda: step.run(batch), triton_launches


class Counts:
    """Of one step. Each of torch's ops counts as one launch."""

    def __init__(self, name: str, dtype: torch.dtype = torch.float32) -> None:
        with _stubbed_step(name, 64, dtype) as (step, triton_launches):
            state, native = emulation.cuda_state(), mock.Mock(wraps=cuda.native())
            native.MAX_SLOTS, before = cuda.native().MAX_SLOTS, state.launches
            with mock.patch.object(cuda, "native", lambda: native), _Counting() as counting:
                step()
        self.torch, self.triton = counting.counts, triton_launches
        self.cuda = state.launches - before
        self.native_calls = Counter(call[0] for call in native.method_calls)

    @property
    def total(self) -> int:
        return self.torch.total() + self.triton.total() + self.cuda


def host_seconds(name: str, rounds: int = 200) -> float:
    """With eight channels and frames, so that torch's ops on the CPU compute next to nothing."""
    with _stubbed_step(name, 8, torch.float32) as (step, _):
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for model_name in MODELS:
        counts = Counts(model_name)
        print(
            f"{model_name}: {1e3 * host_seconds(model_name):.2f} ms on the host, {counts.total} "
            f"launches: {counts.cuda} CUDA in {counts.native_calls.total()} native calls, "
            f"{counts.triton.total()} Triton and {counts.torch.total()} torch's"
        )
