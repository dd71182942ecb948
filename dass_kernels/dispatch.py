"""Chooses the backend for each call of an op, and explains the choice."""

import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from dass_kernels import cpu, cuda, triton
from dass_kernels.gpu import first_use
from dass_kernels.gpu.arguments import TILE, Precision, tf32_switches
from dass_kernels.gpu.variant import Variant
from dass_kernels.torch_internals import constant_under_compile, is_transformed

# Each backend has `OPS` (the names of its ops), a module for each op, and `why_missing(device)`.
# The GPU backends also have `why_unsupported(variant, device)`.
_FUSED: dict[str, Any] = {"cpu": cpu, "cuda": cuda, "triton": triton}
BACKENDS = (*_FUSED, "reference")
_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# These ops only merge several simpler ones. If no backend has the merged op, `select` returns
# COMPOSED and the caller runs the simpler ops in turn.
_MERGED_OPS = ("adam", "attention_stack", "stage")
COMPOSED = "composed"
_FALLBACK_NAMES = {
    "reference": "plain PyTorch, several times slower",
    "cuda": "its CUDA kernels",
    "triton": "Triton",
    COMPOSED: "its general kernels",
}

# The open `backend` blocks of all threads, oldest first, and the backend of the newest.
_blocks: dict[object, str] = {}
_blocks_lock = threading.Lock()
_requested: str | None = None
_warned: set[str] = set()
# The GPU choices so far, keyed by the requested backend, device, variant and TF32 switches.
_chosen: dict[tuple[str | None, torch.device, Any, tuple[bool, bool]], "Choice"] = {}


class BackendError(RuntimeError):
    """A backend cannot run the call, or failed its check against the reference."""


class SlowBackendWarning(UserWarning):
    """A call fell back to a slower backend, because kernels are missing or failed their check."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """The result of `explain`.

    Attributes:
        backend: "cpu", "cuda", "triton" or "reference".
        reason: Why that backend was chosen.
        kernels_missing: Whether a preferred backend could not run.
        ops: On a GPU, the latest choice for each kind of call made so far.
    """

    backend: str
    reason: str
    kernels_missing: bool = False
    ops: Mapping[str, "Choice"] = dataclasses.field(default_factory=dict, hash=False)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """A context manager that runs every op on one backend, in all threads of the process.

    Inside it, an op that cannot run on that backend raises `BackendError` and does not fall back.
    While several blocks are open, in any threads, the one that was entered last decides.

    Args:
        name: "cpu", "cuda", "triton" or "reference".
    """
    global _requested
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    if torch.compiler.is_dynamo_compiling():
        # torch.compile cannot trace a lock, and the blocks that it traces nest.
        previous, _requested = _requested, name
        try:
            yield
        finally:
            _requested = previous
        return
    block = object()
    try:
        with _blocks_lock:
            _blocks[block] = _requested = name
        yield
    finally:
        with _blocks_lock:
            _blocks.pop(block, None)
            _requested = next(reversed(_blocks.values()), None)


def requested() -> str | None:
    """The backend that a `backend` block forces, or None."""
    return _requested


def explain(device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> Choice:
    """Says which backend is preferred for tensors of this device and dtype, and why.

    Args:
        device: The tensors' device.
        dtype: The tensors' dtype.

    Returns:
        A `Choice`, with the `backend` and the `reason`. On a GPU, each op and shape gets its own
        choice, and `ops` lists those of the calls made so far.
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
    """The name of the backend for a call of `op` on `x`, or COMPOSED.

    `describe` builds the call's `Variant`. It is called only for the GPU backends.
    """
    # torch.compile can pass a plain tuple to `_choose_and_warn`, but not a named tuple.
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
    # An exported model must run without this package. The test belongs in this untraced function,
    # because in traced code torch 2.11 always reports that it is exporting.
    if requested is None and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
        return COMPOSED if op in _MERGED_OPS else "reference"
    # A transform needs a rule for each op, and only torch's own ops have them.
    if is_transformed():
        if requested not in (None, "reference") and op is not None:
            raise BackendError(
                f"the {requested} backend cannot run under torch.func or forward-mode AD. If you "
                "do not force a backend, the reference runs there"
            )
        return COMPOSED if op in _MERGED_OPS else "reference"
    choose = _choose_merged if op in _MERGED_OPS else _choose
    if fields is None:
        choice = choose(requested, device, dtype, op, None)
    else:
        key = requested, device, fields, tf32_switches()
        # Only a first choice is cached for good, since an obstacle such as a graph capture can end.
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
        names, reason = fastest_first(variant, device)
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


def fastest_first(variant: Variant, device: torch.device) -> tuple[tuple[str, ...], str]:
    """The GPU backends that beat plain PyTorch on this call, fastest first, and the reason.

    docs/gpu.md has the H100 figures behind each rule.
    """
    if "whole_video" in variant.has:
        return (), "PyTorch's own fused attention is fastest on a whole video"
    if cuda.lacks_activation(variant):
        return ("triton",), "only Triton's kernels have this activation"
    convolves = variant.op in ("dilated_conv1d", "dilated_stack")
    if convolves and not Precision.of(variant.products, device).strict:
        narrowest, widest = min(variant.widths), max(variant.widths)
        reason = "Triton's pipelined products are fastest on wide convolutions"
        if narrowest > 2 * TILE:
            return ("triton",), reason
        if narrowest > TILE or widest > 2 * TILE:
            return ("triton", "cuda"), reason
    return ("cuda", "triton"), "the fastest backend that has this op"


def _choose_merged(
    requested: str | None,
    device: torch.device,
    dtype: torch.dtype,
    op: str | None,
    variant: Variant | None,
) -> Choice:
    """Chooses for one of `_MERGED_OPS`.

    Only a failed first-use check is reported here. The simpler ops report any other obstacle.
    """
    if variant is not None and dtype in _FUSED_DTYPES:
        for name in _PREFERRED[device.type] if requested is None else (requested,):
            own = _FUSED[name]
            if op not in own.OPS or own.why_missing(device) or own.why_unsupported(variant, device):
                continue
            if (failure := first_use.failure(name, variant, device)) is None:
                return Choice(name, "this backend runs the whole call as one op")
            if requested is not None:
                raise _failed(failure)
            return Choice(COMPOSED, failure, kernels_missing=True)
    return Choice(COMPOSED, "no backend runs this call as one op")


def _failed(failure: str) -> BackendError:
    return BackendError(f"{failure}. To continue, do not force a backend")


def _require(
    name: str, device: torch.device, dtype: torch.dtype, op: str | None, variant: Variant | None
) -> None:
    if op is not None and op not in _FUSED[name].OPS:
        others = " and ".join(other for other, own in _FUSED.items() if op in own.OPS)
        raise BackendError(
            f"the {name} backend does not have this op, but {others} do. If you do not force a "
            "backend, each op runs on the fastest one that has it"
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
