"""Patches a module by giving it a subclass of its own class, whose `forward` runs the plans.

The object and its attributes stay as they are. Storing a `forward` on the object would not work,
because DataParallel's replicas would all run the original module.
"""

import copy
import functools
import warnings
from typing import Any

import torch
from torch import nn

from dass_kernels import dispatch
from dass_kernels.accelerate.calls import Signature
from dass_kernels.accelerate.errors import AccelerateWarning
from dass_kernels.accelerate.plans import Plan
from dass_kernels.accelerate.survey import Outcome, Survey
from dass_kernels.guards.modules import host_class
from dass_kernels.torch_internals import are_func_transforms_active, has_global_hooks

MIXES_VIDEOS = (
    "its attention mixes the videos of a batch: it orders queries by video and keys by block. "
    "Batches of more than one video still run that faulty code, and are not fused"
)


def patch(model: nn.Module) -> Survey:
    """Patches every module of `model` that can be fused, and returns what was found."""
    return Survey(model, _patched_class)


def _patched_class(module: nn.Module, outcome: Outcome) -> type:
    """The subclass for `module`. Modules of one class can share it if their guards agree.

    It reads `outcome.plans` on each call, since the survey may still add to them.
    """
    host, signature, plans = host_class(module), Signature.of(module), outcome.plans

    @functools.wraps(host.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        values = signature.bind(args, kwargs)
        if values is not None and _has_kernels(values[0]) and not _is_observed():
            for plan in plans:
                if plan.takes(values) and not isinstance(held := plan.checker.fetch(self), str):
                    if _should_fuse(plan, values[0], host.__name__):
                        return plan.program.run(self, held, *values)  # type: ignore[misc]
                    break
        return host.forward(self, *args, **kwargs)

    members = {
        "__module__": host.__module__,
        "__qualname__": host.__qualname__,
        "__doc__": host.__doc__,
        "_dass_host": host,
        "_dass_outcome": outcome,
        "forward": forward,
        "__reduce_ex__": _reduce,
        "__copy__": getattr(host, "__copy__", _copy),
        "__deepcopy__": getattr(host, "__deepcopy__", _copy),
    }
    patched: type = type(host)(host.__name__, (host,), members)
    return patched


def _has_kernels(x: Any) -> bool:
    """Whether a fused backend takes `x`. Ask this first, so that an export sees no size checks."""
    return isinstance(x, torch.Tensor) and dispatch.select(x) != "reference"


def _is_observed() -> bool:
    """Whether a global hook or a torch.func transform is active. Fused ops support neither."""
    return are_func_transforms_active() or has_global_hooks()


def _should_fuse(plan: Plan, x: torch.Tensor, name: str) -> bool:
    videos, frames = plan.sizes(x)
    if plan.one_video and videos != 1:
        if plan.mixes_videos and not torch.compiler.is_compiling():
            warnings.warn(f"{name}: {MIXES_VIDEOS}", AccelerateWarning, stacklevel=2)
        return False
    return frames > 0 and (not x.is_cpu or videos * frames >= plan.program.min_frames)


def _copy(self: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    other, state = object.__new__(type(self)), self.__getstate__()
    if memo is not None:
        memo[id(self)] = other
        state = copy.deepcopy(state, memo)
    other.__setstate__(state)
    return other


def _reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickles no plans, because the host's code may change before the pickle is loaded."""
    return blank, (host_class(self),), self.__getstate__(), None, None, restore


# Users' pickles refer to `blank` and `restore` by this module's path. Do not move or rename them.
def blank(host: type) -> Any:
    """Makes an empty module while unpickling. Users' pickles name this function."""
    return object.__new__(host)


def restore(module: nn.Module, state: Any) -> None:
    """Restores a pickled module and patches it again. Users' pickles name this function."""
    module.__setstate__(state)
    patch(module)
