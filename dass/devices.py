"""Choosing the device, and seeding its random generators."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from dass.errors import DassError
from dass_kernels.gpu.hardware import why_torch_cannot_use

_GENERATORS_IN_USE = threading.RLock()


class UnusableGpuWarning(UserWarning):
    """The machine has a GPU, but torch cannot use it, so the work runs on the CPU."""


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device. By default a usable GPU, preferring the current one, or else the CPU."""
    if name is None:
        if usable := usable_gpus():
            current = torch.device("cuda", torch.cuda.current_device())
            return current if current in usable else usable[0]
        if torch.cuda.device_count():
            obstacle = why_torch_cannot_use(torch.device("cuda", 0))
            warnings.warn(f"running on the CPU: {obstacle}", UnusableGpuWarning, stacklevel=2)
        return torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise DassError(f"unknown device {str(name)!r}; choose cpu, cuda or cuda:N")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.index is None and usable_gpus():
        return choose_device(None)
    if obstacle := why_torch_cannot_use(device):
        raise DassError(f"cannot use {device}: {obstacle}")
    return device


def usable_gpus() -> list[torch.device]:
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return [gpu for gpu in gpus if why_torch_cannot_use(gpu) is None]


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Leaves the caller's random streams as they were, on the CPU and on `device`."""
    forked: AbstractContextManager[None] = torch.random.fork_rng(
        [device.index] if device.type == "cuda" else []
    )
    return forked


@contextmanager
def exclusive_generators(device: torch.device | str = "cpu") -> Iterator[None]:
    """`forked_generators` for one thread at a time, since all threads share the generators."""
    with _GENERATORS_IN_USE, forked_generators(torch.device(device)):
        yield


def seed_torch(seed: int, device: torch.device) -> None:
    """Seeds the CPU and `device`. `torch.manual_seed` would disturb every other GPU too."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def seeded(key: Sequence[int], device: torch.device, offset: int = 0) -> np.random.Generator:
    """Seeds torch and a new NumPy generator from a key such as (seed, epoch).

    An epoch's randomness then does not depend on earlier epochs, so resuming cannot change it.
    """
    random = np.random.default_rng(key)
    seed_torch(int(random.integers(2**63)) + offset, device)
    return random


@contextmanager
def explaining_memory(work: Callable[[], str], remedy: str) -> Iterator[None]:
    """Turns running out of memory into a DassError. `work` names the file and what was done."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        causes = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
        if not isinstance(error, MemoryError) and not any(cause in str(error) for cause in causes):
            raise
        whose = "the GPU's memory" if "CUDA" in str(error) else "memory"
        raise DassError(f"{work()} ran out of {whose}; {remedy}") from error
