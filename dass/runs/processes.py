"""The processes that train one run together: one, or those that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dass.devices import choose_device, usable_gpus

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process touches the run folder, so machines need share no disk."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def summing_gradients(self, module: nn.Module) -> DistributedDataParallel:
        gpus = [self.device] if self.device.type == "cuda" else None
        wrapped = DistributedDataParallel(module, gpus)
        # Buffers never change in training. The constructor's name for this differs between torches.
        wrapped.broadcast_buffers = False
        wrapped.register_comm_hook(self.size, _sum_in_order)
        return wrapped


def _sum_in_order(size: int, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Sums by rank. An all-reduce's order follows the bucket's layout, which a resume changes."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(size)]
    gathered = dist.all_gather(parts, bucket.buffer(), async_op=True).get_future()
    total: torch.futures.Future[Tensor] = gathered.then(lambda done: (done.wait(), sum(parts))[1])
    return total


def launched_together() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def is_main_process() -> bool:
    return not launched_together() or os.environ["RANK"] == "0"


@contextmanager
def process_group(device_name: str | torch.device | None) -> Iterator[ProcessGroup]:
    if not launched_together():
        yield ProcessGroup(choose_device(device_name))
        return
    if str(device_name) in ("None", "cuda") and usable_gpus():
        device_name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    device, is_ours = choose_device(device_name), not dist.is_initialized()
    if is_ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(device, dist.get_rank(), dist.get_world_size())
    finally:
        if is_ours:
            dist.destroy_process_group()
