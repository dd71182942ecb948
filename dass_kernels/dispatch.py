"""Which backend runs a call, and why."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from dass_kernels import cpu, cuda, triton

# Each has `why_missing(device)` and one module per op.
_FUSED = {"cpu": cpu, "cuda": cuda, "triton": triton}
BACKENDS = (*_FUSED, "reference")
# By device type. The two on a GPU are untimed; CUDA is first because it compiles nothing in use.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_requested: str | None = None
_warned: set[str] = set()


class BackendError(RuntimeError):
    """A backend cannot run the call, or failed its check against the reference."""


class SlowBackendWarning(UserWarning):
    """A call did not get its first choice of backend, because those kernels are missing."""


@dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    kernels_missing: bool = False


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Runs every op on the named backend, or raises. It holds for all threads of the process."""
    global _requested
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    previous, _requested = _requested, name
    try:
        yield
    finally:
        _requested = previous


def explain(device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> Choice:
    """The backend that the ops would use for such tensors."""
    return _choose(_requested, torch.device(device), dtype)


def select(x: torch.Tensor) -> str:
    # An exported model must run without this package.
    if _requested is None and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
        return "reference"
    return _choose_and_warn(_requested, x.device, x.dtype)


def _choose_and_warn(requested: str | None, device: torch.device, dtype: torch.dtype) -> str:
    choice = _choose(requested, device, dtype)
    if choice.kernels_missing and choice.reason not in _warned:
        _warned.add(choice.reason)
        where = "plain PyTorch, several times slower" if choice.backend == "reference" else "Triton"
        message = f"dass_kernels is running on {where}: {choice.reason}"
        warnings.warn(message, SlowBackendWarning, stacklevel=4)
    return choice.backend


# What torch.compiler.assume_constant_result does, without its second of imports: torch.compile
# then calls the function instead of tracing it.
_choose_and_warn._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _choose(requested: str | None, device: torch.device, dtype: torch.dtype) -> Choice:
    if requested is not None:
        if requested != "reference":
            obstacle = _FUSED[requested].why_missing(device)
            if obstacle or dtype not in _FUSED_DTYPES:
                obstacle = obstacle or f"it does not take {dtype}"
                raise BackendError(f"the {requested} backend cannot run: {obstacle}")
        return Choice(requested, "asked for by name")
    if device.type not in _PREFERRED or dtype not in _FUSED_DTYPES:
        return Choice("reference", f"no fused backend takes {dtype} on {device.type}")
    obstacles: list[str] = []
    for name in _PREFERRED[device.type]:
        obstacle = _FUSED[name].why_missing(device)
        if obstacle is None:
            if obstacles:
                return Choice(name, obstacles[0], kernels_missing=True)
            return Choice(name, f"the first choice for {dtype} on {device.type}")
        if obstacle not in obstacles:
            obstacles.append(obstacle)
    return Choice("reference", "; ".join(obstacles), kernels_missing=True)
