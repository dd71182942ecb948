"""Which backend runs a call, and why."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from dass_kernels import cpu, cuda, triton
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant

# Each has `why_missing(device)`, the names of its `OPS`, and a module for each of them.
_FUSED = {"cpu": cpu, "cuda": cuda, "triton": triton}
BACKENDS = (*_FUSED, "reference")
_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SLOWER = {
    "reference": "plain PyTorch, several times slower",
    "cuda": "its CUDA kernels",
    "triton": "Triton",
}

_requested: str | None = None
_warned: set[str] = set()


class BackendError(RuntimeError):
    """A backend cannot run the call, or failed its check against the reference."""


class SlowBackendWarning(UserWarning):
    """A call did not get its first choice of kernels: they are missing, or failed their check."""


@dataclasses.dataclass(frozen=True)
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
    return _choose(_requested, torch.device(device), dtype, None, None)


def select(
    x: torch.Tensor, op: str | None = None, describe: Callable[[], Variant] | None = None
) -> str:
    """The backend for a call of `op` on `x`. Only the GPU backends need it described."""
    names = _PREFERRED.get(x.device.type, ()) if _requested is None else (_requested,)
    on_gpu = "cuda" in names or "triton" in names
    variant = describe() if on_gpu and describe is not None else None
    return _choose_and_warn(_requested, x.device, x.dtype, op, variant)


def _choose_and_warn(
    requested: str | None,
    device: torch.device,
    dtype: torch.dtype,
    op: str | None,
    variant: Variant | None,
) -> str:
    # An exported model must run without this package. This is asked here because in code that
    # torch.compile traces, torch 2.11 always says that it is exporting.
    if requested is None and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
        return "reference"
    choice = _choose(requested, device, dtype, op, variant)
    if choice.kernels_missing and choice.reason not in _warned:
        _warned.add(choice.reason)
        message = f"dass_kernels is running on {_SLOWER[choice.backend]}: {choice.reason}"
        warnings.warn(message, SlowBackendWarning, stacklevel=4)
    return choice.backend


# What torch.compiler.assume_constant_result does, without its second of imports: torch.compile
# then calls the function instead of tracing it.
_choose_and_warn._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _choose(
    requested: str | None,
    device: torch.device,
    dtype: torch.dtype,
    op: str | None,
    variant: Variant | None,
) -> Choice:
    if requested is not None:
        if requested != "reference":
            _require(requested, device, dtype, op, variant)
        return Choice(requested, "asked for by name")
    if device.type not in _PREFERRED or dtype not in _FUSED_DTYPES:
        return Choice("reference", f"no fused backend takes {dtype} on {device.type}")
    if variant is not None and "whole_video" in variant.has:
        return Choice("reference", "PyTorch's own fused attention takes the whole video")
    obstacles: list[str] = []
    for name in _PREFERRED[device.type]:
        if op is not None and op not in _FUSED[name].OPS:
            continue
        obstacle = _FUSED[name].why_missing(device)
        if obstacle is None and variant is not None:
            obstacle = first_use.failure(name, variant, device)
        if obstacle is None:
            if obstacles:
                return Choice(name, obstacles[0], kernels_missing=True)
            return Choice(name, f"the first choice for {dtype} on {device.type}")
        if obstacle not in obstacles:
            obstacles.append(obstacle)
    return Choice("reference", "; ".join(obstacles), kernels_missing=True)


def _require(
    name: str, device: torch.device, dtype: torch.dtype, op: str | None, variant: Variant | None
) -> None:
    if op is not None and op not in _FUSED[name].OPS:
        others = " and ".join(other for other, own in _FUSED.items() if op in own.OPS)
        raise BackendError(
            f"the {name} backend does not have this op, but {others} do; name no backend, and "
            "each op gets its best"
        )
    obstacle = _FUSED[name].why_missing(device)
    if obstacle or dtype not in _FUSED_DTYPES:
        raise BackendError(
            f"the {name} backend cannot run: {obstacle or f'it does not take {dtype}'}"
        )
    if variant is not None and (failure := first_use.failure(name, variant, device)):
        raise BackendError(f"{failure}. To continue, name no backend")
