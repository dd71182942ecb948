"""Which backend runs a call, and why."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from dass_kernels import cpu, cuda, triton
from dass_kernels.gpu import first_use
from dass_kernels.gpu.arguments import TILE, Precision, tf32_switches
from dass_kernels.gpu.variant import Variant
from dass_kernels.torch_internals import constant_under_compile

# Each has `why_missing(device)`, the names of its `OPS`, and a module for each of them. The GPU
# backends also have `why_unsupported(variant, device)`.
_FUSED: dict[str, Any] = {"cpu": cpu, "cuda": cuda, "triton": triton}
BACKENDS = (*_FUSED, "reference")
_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# These ops only merge others. Where no backend takes one, it is COMPOSED of them.
_MERGED_OPS = ("adam", "attention_stack", "stage")
COMPOSED = "composed"
_FALLBACK_NAMES = {
    "reference": "plain PyTorch, several times slower",
    "cuda": "its CUDA kernels",
    "triton": "Triton",
    COMPOSED: "its general kernels",
}

_requested: str | None = None
_warned: set[str] = set()
# By the backend asked for, the device, the variant, and torch's switches for TF32.
_chosen: dict[tuple[str | None, torch.device, Any, tuple[bool, bool]], "Choice"] = {}


class BackendError(RuntimeError):
    """A backend cannot run the call, or failed its check against the reference."""


class SlowBackendWarning(UserWarning):
    """A call did not get its first choice of kernels: they are missing, or failed their check."""


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    kernels_missing: bool = False
    # On a GPU, the latest choice for each kind of call that has been made there.
    ops: Mapping[str, "Choice"] = dataclasses.field(default_factory=dict, hash=False)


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
    """The backend that is preferred for such tensors, and why.

    On a GPU each op and shape has its own choice. `ops` has those of the calls made so far.
    """
    device = torch.device(device)
    ops = {
        str(Variant._make(fields)): choice
        for (_, where, fields, _), choice in list(_chosen.items())
        if where.type == device.type
        and device.index in (None, where.index)
        and choice.backend != COMPOSED
    }
    return dataclasses.replace(_choose(_requested, device, dtype, None, None), ops=ops)


def is_for_gpu(x: torch.Tensor) -> bool:
    """Whether a call on `x` would look for its kernels in a GPU backend."""
    if _requested is not None:
        return _requested in _PREFERRED["cuda"]
    return x.is_cuda or (x.is_cpu and "cuda" in _PREFERRED["cpu"])


def select(
    x: torch.Tensor, op: str | None = None, describe: Callable[[], Variant] | None = None
) -> str:
    """The backend for a call of `op` on `x`. Only the GPU backends need it described."""
    # torch.compile can hand a plain tuple to the function below, but not a named one.
    fields = tuple(describe()) if describe is not None and is_for_gpu(x) else None
    return _choose_and_warn(_requested, x.device, x.dtype, op, fields)


@constant_under_compile
def _choose_and_warn(
    requested: str | None,
    device: torch.device,
    dtype: torch.dtype,
    op: str | None,
    fields: tuple[Any, ...] | None,
) -> str:
    # An exported model must run without this package. This is asked here because in code that
    # torch.compile traces, torch 2.11 always says that it is exporting.
    if requested is None and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
        return COMPOSED if op in _MERGED_OPS else "reference"
    choose = _choose_merged if op in _MERGED_OPS else _choose
    if fields is None:
        choice = choose(requested, device, dtype, op, None)
    else:
        key = requested, device, fields, tf32_switches()
        # An obstacle may pass, as a graph capture does, so only a first choice is kept for good.
        if (known := _chosen.get(key)) is not None and not known.kernels_missing:
            return known.backend
        choice = _chosen[key] = choose(requested, device, dtype, op, Variant._make(fields))
    if choice.kernels_missing and choice.reason not in _warned:
        _warned.add(choice.reason)
        message = f"dass_kernels is running on {_FALLBACK_NAMES[choice.backend]}: {choice.reason}"
        warnings.warn(message, SlowBackendWarning, stacklevel=4)
    return choice.backend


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
    names, reason = _PREFERRED[device.type], f"the first choice for {dtype} on {device.type}"
    if variant is not None:
        names, reason = _fastest_first(variant, device)
    obstacles: list[str] = []
    for name in names:
        if op is not None and op not in _FUSED[name].OPS:
            continue
        obstacle = _FUSED[name].why_missing(device)
        if obstacle is None and variant is not None:
            obstacle = _FUSED[name].why_unsupported(variant, device)
            obstacle = obstacle or first_use.failure(name, variant, device)
        if obstacle is None:
            return Choice(name, obstacles[0] if obstacles else reason, bool(obstacles))
        if obstacle not in obstacles:
            obstacles.append(obstacle)
    return Choice("reference", "; ".join(obstacles) or reason, bool(obstacles))


def _fastest_first(variant: Variant, device: torch.device) -> tuple[tuple[str, ...], str]:
    """The GPU backends that beat plain PyTorch on this call, fastest first, and the reason.

    docs/gpu.md has the H100 figures behind each rule.
    """
    if "whole_video" in variant.has:
        return (), "PyTorch's own fused attention is fastest on a whole video"
    convolves = variant.op in ("dilated_conv1d", "dilated_stack")
    if convolves and not Precision.of(variant.products, device).strict:
        narrowest, widest = min(variant.widths), max(variant.widths)
        reason = "Triton's pipelined products are fastest on wide convolutions"
        if narrowest > 2 * TILE:
            return ("triton",), reason
        if narrowest > TILE or widest > 2 * TILE:
            return ("triton", "cuda"), reason
    return ("cuda", "triton"), "the fastest that has this op"


def _choose_merged(
    requested: str | None,
    device: torch.device,
    dtype: torch.dtype,
    op: str | None,
    variant: Variant | None,
) -> Choice:
    """Only a failed check is reported here. The ops that it is composed of report the rest."""
    if variant is not None and dtype in _FUSED_DTYPES:
        for name in _PREFERRED[device.type] if requested is None else (requested,):
            own = _FUSED[name]
            if op not in own.OPS or own.why_missing(device) or own.why_unsupported(variant, device):
                continue
            if (failure := first_use.failure(name, variant, device)) is None:
                return Choice(name, "it has all of this as one op")
            if requested is not None:
                raise _failed(failure)
            return Choice(COMPOSED, failure, kernels_missing=True)
    return Choice(COMPOSED, "no backend has this as one op")


def _failed(failure: str) -> BackendError:
    return BackendError(f"{failure}. To continue, name no backend")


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
    if obstacle is None and dtype not in _FUSED_DTYPES:
        obstacle = f"it does not take {dtype}"
    if obstacle is None and variant is not None:
        obstacle = _FUSED[name].why_unsupported(variant, device)
    if obstacle is not None:
        raise BackendError(f"the {name} backend cannot run: {obstacle}")
    if variant is not None and (failure := first_use.failure(name, variant, device)):
        raise _failed(failure)
