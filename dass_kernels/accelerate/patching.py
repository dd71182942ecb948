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
from dass_kernels.accelerate.tallies import TALLIES, Tally, Watch, why_not_taken
from dass_kernels.guards.modules import host_class
from dass_kernels.torch_internals import REPLICATE, has_global_hooks, is_transformed

MIXES_VIDEOS = (
    "its attention mixes the videos of a batch: it orders queries by video and keys by block. "
    "Batches of more than one video still run that faulty code, and are not fused"
)


def patch(model: nn.Module) -> Survey:
    """Patches every module of `model` that can be fused, and returns what was found."""
    survey, watch = Survey(model, _patched_class), Watch()
    TALLIES.update({module: Tally(watch) for module, o in survey.outcomes.items() if o.patched})
    return survey


def _patched_class(module: nn.Module, outcome: Outcome) -> type:
    """The subclass for `module`. Modules of one class can share it if their guards agree.

    It reads `outcome.plans` on each call, since the survey may still add to them.
    """
    host, signature, plans = host_class(module), Signature.of(module), outcome.plans

    @functools.wraps(host.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        values = signature.bind(args, kwargs)
        choice = _choose(self, outcome, values)
        # Counting would make torch.compile compile again for each call.
        tally = None if torch.compiler.is_compiling() else TALLIES.get(self)
        if isinstance(choice, tuple):
            index, attributes = choice
            if tally is not None:
                tally.count_fused(index)
            return plans[index].program.run(self, attributes, *values)  # type: ignore[misc]
        if tally is not None:
            tally.count_unfused(self, choice or why_not_taken(outcome, values or []))
        return host.forward(self, *args, **kwargs)

    def replicate(self: nn.Module) -> nn.Module:
        replica: nn.Module = getattr(host, REPLICATE)(self)
        if self in TALLIES:
            TALLIES[replica] = TALLIES[self]
        return replica

    members = {
        "__module__": host.__module__,
        "__qualname__": host.__qualname__,
        "__doc__": host.__doc__,
        "_dass_host": host,
        "_dass_outcome": outcome,
        "forward": forward,
        "__prepare_scriptable__": _refuse_script,
        REPLICATE: replicate,
        "__reduce_ex__": _reduce,
        "__copy__": getattr(host, "__copy__", _copy),
        "__deepcopy__": getattr(host, "__deepcopy__", _copy),
    }
    patched: type = type(host)(host.__name__, (host,), members)
    return patched


def _choose(module: nn.Module, outcome: Outcome, values: list[Any] | None) -> Any:
    """The index of the plan for a call and the attributes that it needs, or the reason for none.

    The reason is None if no plan takes these arguments.
    """
    if values is None or not isinstance(values[0], torch.Tensor):
        return "its arguments do not fit its signature"
    # Ask this first, so that an export sees no size checks.
    if dispatch.select(values[0]) == "reference" or is_transformed():
        return _why_no_kernels(values[0])
    if has_global_hooks():
        return "a global module hook is registered"
    reasons = []
    for index, plan in enumerate(outcome.plans):
        if plan.takes(values):
            attributes = plan.checker.fetch(module)
            if not isinstance(attributes, str):
                return _why_not_these_sizes(plan, values[0], module) or (index, attributes)
            reasons.append(attributes)
    # One of these plans is usually for the other mode, which is not the cause.
    for reason in reasons:
        if "training`" not in reason:
            return reason
    return reasons[0] if reasons else None


def _why_no_kernels(x: torch.Tensor) -> str:
    if is_transformed():
        return "it ran under a torch.func transform"
    if torch.compiler.is_compiling() or dispatch.requested():
        return 'it ran under dk.backend("reference")'
    choice = dispatch.explain(x.device, x.dtype)
    return choice.reason if choice.backend == "reference" else "it was being traced"


def _why_not_these_sizes(plan: Plan, x: torch.Tensor, module: nn.Module) -> str | None:
    videos, frames = plan.sizes(x)
    if plan.one_video and videos != 1:
        if plan.mixes_videos and not torch.compiler.is_compiling():
            message = f"{type(module).__name__}: {MIXES_VIDEOS}"
            warnings.warn(message, AccelerateWarning, stacklevel=3)
        return "its own code is right only for one video, and the batch had several"
    fewest = plan.program.min_frames if x.is_cpu else 0
    if frames == 0 or videos * frames < fewest:
        return f"the batch had fewer than {max(fewest, 1)} frames, where its own code is faster"
    return None


def _refuse_script(self: nn.Module) -> None:
    raise RuntimeError(
        f"torch.jit.script cannot compile {type(self).__name__}, because accelerate has replaced "
        "its forward. Call undo() on the report of accelerate first, or use torch.export, which "
        "needs no change"
    )


def _copy(self: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    other, state = object.__new__(type(self)), self.__getstate__()
    if (tally := TALLIES.get(self)) is not None:
        TALLIES[other] = Tally(copy.deepcopy(tally.watch, memo))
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
