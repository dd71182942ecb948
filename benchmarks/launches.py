"""A GPU training step's launches, and its host's time with the launches stubbed out.

    python -m benchmarks.launches [NAME ...]

Neither needs a GPU. The CUDA kernels' own host code runs, against the emulator's runtime.
"""

import statistics
import sys
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dass_kernels as dk
from benchmarks import host_work
from dass.models import MultiStageTCN, Segmenter, build
from dass.runs.optimizers import FlatAdam, WeightAverage
from dass.training.batches import Batch
from dass.training.steps import Step
from dass_kernels import cuda
from dass_kernels.guards import checks as guards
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


def _our_step(name: str, width: int, dtype: torch.dtype) -> Callable[[], Any]:
    """One padded video, as a graph replays it."""
    model = _model(name, width)
    optimizer = FlatAdam([model.parameters()], 5e-4)
    optimizer.flatten_stacks(model)
    optimizer.take_over(WeightAverage([optimizer.groups[0].weights]))
    step = Step(model, optimizer, dtype)
    batch = Batch(torch.rand(1, 2048, 8), torch.zeros(1, 8, dtype=torch.long), torch.tensor([5]))
    return lambda: step.run(batch)


def _hosts_passes(name: str, width: int, accelerated: bool = True) -> Callable[[], Any]:
    """Forward and backward of someone else's model, without its loss and optimiser."""
    model = host_work.HOSTS[name](**host_work.SIZES | {"width": width})
    # With fewer frames, a model on the CPU would keep its own code.
    frames = max(8, width * width // 128)
    arguments = host_work.arguments(name, torch.rand(1, 2048, frames))
    parameters = list(model.parameters())
    if accelerated:
        dk.accelerate(model)

    def passes() -> None:
        for parameter in parameters:
            parameter.grad = None
        outputs = tree_leaves(model(*arguments))
        torch.autograd.backward(outputs, [output.detach() for output in outputs])

    return passes


def _step(name: str, width: int, dtype: torch.dtype = torch.float32) -> Callable[[], Any]:
    return (
        _our_step(name, width, dtype)
        if name in (*MODELS, "diffact")
        else _hosts_passes(name, width)
    )


@contextmanager
def _stubbed(step: Callable[[], Any]) -> Iterator[Counter[str]]:
    """Warms `step` up, and gives the count of each Triton kernel."""
    with (
        emulation.stubbed_launches() as triton_launches,
        # On a card, neither `lengths` nor an unchanged window mask is read.
        mock.patch.object(checks, "can_read_values", lambda tensor: False),
        mock.patch.object(guards, "_is_on_the_host", lambda tensor: False),
    ):
        step()
        triton_launches.clear()
        yield triton_launches


class Counts:
    """Of one step of a named model, or of a function. Each of torch's ops counts as one launch."""

    def __init__(self, work: str | Callable[[], Any], dtype: torch.dtype = torch.float32) -> None:
        step = _step(work, 64, dtype) if isinstance(work, str) else work
        with _stubbed(step) as triton_launches:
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


def host_milliseconds(step: Callable[[], Any], rounds: int = 100) -> float:
    with _stubbed(step):
        return 1e3 * statistics.median(timeit.repeat(step, number=1, repeat=rounds))


def host_seconds(name: str) -> float:
    """With eight channels and frames, so that torch's ops on the CPU compute next to nothing."""
    return host_milliseconds(_step(name, 8)) / 1e3


def main() -> None:
    torch.set_num_threads(1)
    for name in sys.argv[1:] or (*MODELS, *host_work.HOSTS):
        counts, time = Counts(name), f"{1e3 * host_seconds(name):.2f} ms on the host"
        if name in host_work.HOSTS:
            time += f" ({host_milliseconds(_hosts_passes(name, 8, False), 20):.2f} as it is)"
        print(
            f"{name}: {time}, {counts.total} launches: {counts.cuda} CUDA in "
            f"{counts.native_calls.total()} native calls, {counts.triton.total()} Triton and "
            f"{counts.torch.total()} torch's"
        )


if __name__ == "__main__":
    main()
