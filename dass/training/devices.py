import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from dass.errors import DassError

_GENERATORS_IN_USE = threading.RLock()


def choose_device(name: str | torch.device | None) -> torch.device:
    """Without a name: the current GPU if there is one, or else the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise DassError(f"unknown device {str(name)!r}; choose cpu, cuda or cuda:N")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise DassError(
            f"cannot use {device}: torch {torch.__version__} finds "
            f"{torch.cuda.device_count()} CUDA devices"
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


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
