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
    return _choose(_requested, torch.device(device), dtype, BACKENDS)


def select(x: torch.Tensor, written: tuple[str, ...] = BACKENDS, default: bool = True) -> str:
    """`written` are the backends that have the op. Without `default` they run only by name."""
    if _requested is None and not default:
        return "reference"
    return _choose_and_warn(_requested, x.device, x.dtype, written)


def _choose_and_warn(
    requested: str | None, device: torch.device, dtype: torch.dtype, written: tuple[str, ...]
) -> str:
    # An exported model must run without this package. This is asked here because in code that
    # torch.compile traces, torch 2.11 always says that it is exporting.
    if requested is None and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
        return "reference"
    choice = _choose(requested, device, dtype, written)
    if choice.kernels_missing and choice.reason not in _warned:
        _warned.add(choice.reason)
        where = "plain PyTorch, several times slower" if choice.backend == "reference" else "Triton"
        message = f"dass_kernels is running on {where}: {choice.reason}"
        warnings.warn(message, SlowBackendWarning, stacklevel=4)
    return choice.backend


# What torch.compiler.assume_constant_result does, without its second of imports: torch.compile
# then calls the function instead of tracing it.
_choose_and_warn._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _choose(
    requested: str | None, device: torch.device, dtype: torch.dtype, written: tuple[str, ...]
) -> Choice:
    if requested is not None:
        if requested != "reference":
            if requested not in written:
                raise BackendError(
                    f"the {requested} backend does not have this op, but {' and '.join(written)} "
                    "do; name no backend, and each op gets its best"
                )
            obstacle = _FUSED[requested].why_missing(device)
            if obstacle or dtype not in _FUSED_DTYPES:
                obstacle = obstacle or f"it does not take {dtype}"
                raise BackendError(f"the {requested} backend cannot run: {obstacle}")
        return Choice(requested, "asked for by name")
    if device.type not in _PREFERRED or dtype not in _FUSED_DTYPES:
        return Choice("reference", f"no fused backend takes {dtype} on {device.type}")
    obstacles: list[str] = []
    for name in (name for name in _PREFERRED[device.type] if name in written):
        obstacle = _FUSED[name].why_missing(device)
        if obstacle is None:
            if obstacles:
                return Choice(name, obstacles[0], kernels_missing=True)
            return Choice(name, f"the first choice for {dtype} on {device.type}")
        if obstacle not in obstacles:
            obstacles.append(obstacle)
    return Choice("reference", "; ".join(obstacles), kernels_missing=True)
