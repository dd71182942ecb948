"""Which backend runs a call, and why."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from dass_kernels import cpu

# Fastest first. Each has `device_types()`, `why_missing()` and one launcher module per op.
_FUSED = {"cpu": cpu}
BACKENDS = (*_FUSED, "reference")
_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_requested: str | None = None
_warned: set[str] = set()


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot run the call."""


class SlowBackendWarning(UserWarning):
    """A call ran on plain PyTorch because the fused kernels are missing."""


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
    return _choose(torch.device(device).type, dtype)


def select(x: torch.Tensor) -> str:
    choice = _choose(x.device.type, x.dtype)
    if choice.kernels_missing and not torch.compiler.is_compiling():
        _warn_once(choice.reason)
    return choice.backend


def _choose(device_type: str, dtype: torch.dtype) -> Choice:
    if _requested is not None:
        if _requested != "reference":
            obstacle = _unsupported(_requested, device_type, dtype)
            obstacle = obstacle or _FUSED[_requested].why_missing()
            if obstacle:
                raise BackendError(f"the {_requested} backend cannot run: {obstacle}")
        return Choice(_requested, "asked for by name")
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return Choice("reference", "an exported model must run without this package")
    missing = []
    for name, package in _FUSED.items():
        if not _unsupported(name, device_type, dtype):
            reason = package.why_missing()
            if reason is None:
                return Choice(name, f"the fastest backend for {dtype} on {device_type}")
            missing.append(reason)
    if missing:
        return Choice("reference", "; ".join(missing), kernels_missing=True)
    return Choice("reference", f"no fused backend takes {dtype} on {device_type}")


def _unsupported(name: str, device_type: str, dtype: torch.dtype) -> str | None:
    if device_type not in _FUSED[name].device_types():
        return f"it does not take tensors on {device_type}"
    if dtype not in _FUSED_DTYPES:
        return f"it does not take {dtype}"
    return None


def _warn_once(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        message = f"dass_kernels is running on plain PyTorch, several times slower: {reason}"
        warnings.warn(message, SlowBackendWarning, stacklevel=4)
