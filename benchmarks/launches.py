"""Counts a GPU training step's kernel launches and waits, on emulated kernels without a GPU.

python -m benchmarks.launches
"""

from collections import Counter
from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dass.models import build
from dass.training.adam import FlatAdam
from dass.training.batches import Batch
from dass.training.steps import Step
from dass_kernels import cuda
from dass_kernels.ops import checks
from tests.support import emulation
from tests.support.targets import Target, tf32

WAITS = ("_local_scalar_dense", "nonzero")
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "scalar_tensor", "promote_types", "ltam_rows")


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "dass_kernels":
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        if func.namespace == "aten" and not func.is_view:
            self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


def count_step(name: str = "dass") -> Counter[str]:
    """Of one padded video, as a graph replays it. Each of torch's ops counts as one launch."""
    model = build(name, 128, 19, n_stages=4)
    optimizer = FlatAdam([model.parameters()], 5e-4)
    optimizer.join_stacks(model)
    step, counting = Step(model, optimizer, torch.float32), _Counting()
    batch = Batch(torch.rand(1, 128, 8), torch.zeros(1, 8, dtype=torch.long), torch.tensor([5]))
    with (
        mock.patch.object(emulation, "guard_zones", nullcontext),
        Target("cuda", "emulated").active(),
        tf32(True),
        mock.patch.object(checks, "values_at_hand", lambda tensor: False),
    ):
        step.run(batch)
        native = mock.Mock(wraps=cuda.native())
        with mock.patch.object(cuda, "native", lambda: native), counting:
            step.run(batch)
    counts = counting.counts + Counter(f"dass {call[0]}" for call in native.method_calls)
    return Counter(
        {k: n for k, n in counts.items() if not k.removeprefix("dass ").startswith(_NO_KERNEL)}
    )


if __name__ == "__main__":
    launches = count_step()
    for kernel, number in launches.most_common():
        print(f"{number:4} {kernel}")
    print(f"{launches.total():4} in all, and {sum(launches[name] for name in WAITS)} waits")
