"""Watches a real call for what a graph cannot hold.

A capture that fails leaves the card's random generator unusable, so refusals are found here first.
"""

import pickle
import random
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from dass_kernels.guards.refusals import python_generators, users_line
from dass_kernels.replay.calls import is_ordinary
from dass_kernels.torch_internals import (
    DispatchMode,
    composite_of,
    is_in_backward,
    saved_tensors_hooks,
    storage_id,
    tree_flatten,
)

WAITS = "it waits for the card"
_DRAWS = "it draws random numbers on the host"
# These functions of torch run no op, and its sync debug mode does not report them all.
_UNSEEN_CALLS = {
    **dict.fromkeys(("synchronize", "empty_cache"), WAITS),
    **dict.fromkeys(("manual_seed", "manual_seed_all", "set_rng_state"), "it sets a generator"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Watch(DispatchMode):
    """`reason` is the first obstacle that was seen, with the user's line.

    `storages` are those that the call may read without having made them.
    """

    def __init__(self, device: torch.device, storages: Collection[int]) -> None:
        super().__init__()
        self.device, self.storages = device, set(storages)
        self.reason: str | None = None
        self.is_forward = True

    def refuse(self, reason: str, line: str | None = None) -> None:
        if self.reason is None:
            line = line or users_line()
            where = f" at {line}" if self.is_forward else " in its backward pass"
            self.reason = reason + where

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.reason is not None:
            return op(*args, **kwargs)
        if composite := composite_of(op):
            with self:
                return composite(*args, **kwargs)
        result = op(*args, **kwargs)
        inputs, outputs = _tensors_in((args, kwargs)), _tensors_in(result)
        if reason := self._obstacle(op, args, kwargs, inputs, outputs):
            self.refuse(reason)
        else:
            self.storages.update(map(storage_id, outputs))
        return result

    def _obstacle(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> str | None:
        name = op.overloadpacket.__name__
        if self.is_forward and is_in_backward():
            return "it runs a backward pass of its own"
        if self.is_forward and saved_tensors_hooks() is not None:
            return "it uses checkpointing or other hooks on saved tensors"
        if op.namespace.lstrip("_").startswith("c10d"):
            return "it communicates with other processes"
        if not all(map(is_ordinary, inputs + outputs)):
            return "it uses a tensor that is not an ordinary dense one"
        if torch.Tag.nondeterministic_seeded in op.tags:
            # Attention on a card also returns its seed, on the host.
            if outputs and outputs[0].device != self.device:
                return _DRAWS
            if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
                return "it draws from a generator of its own"
        if reason := self._crossing(name, inputs, outputs):
            return reason
        if _waits(op, name, args, kwargs) and inputs[0].device == self.device:
            return WAITS
        if name != "lift_fresh" and any(storage_id(x) not in self.storages for x in inputs):
            return "it reads a tensor that the guards cannot reach"
        return None

    def _crossing(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> str | None:
        """Only a single number may be on the host, since a kernel takes that by value."""
        elsewhere = [x for x in inputs + outputs if x.device != self.device]
        if name == "lift_fresh" and not elsewhere:
            return "it makes a tensor on the host"
        if not elsewhere:
            return None
        is_copy = name in ("_to_copy", "copy_")
        if is_copy and any(x.device == self.device for x in inputs + outputs):
            return "it copies a tensor from the host" if outputs[0].device == self.device else WAITS
        if other := [x.device for x in elsewhere if not x.is_cpu or (x.dim() and x.numel())]:
            return f"it uses a tensor on {other[0]}"
        return None

    @contextmanager
    def tracing(self, generators: Sequence[Any], files: Collection[str] = ()) -> Iterator[None]:
        """Watches the Python code, for obstacles that are no ops.

        Python's and NumPy's global generators and `generators` are compared after each line of
        `files`. That would be too slow for all code.
        """
        if any(isinstance(generator, random.SystemRandom) for generator in generators):
            self.refuse(_DRAWS)
            generators = ()

        def states() -> Any:
            return python_generators(), pickle.dumps(generators)

        before, line = states(), None

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal line
            reason = _UNSEEN_CALLS.get(frame.f_code.co_name)
            if reason and frame.f_globals.get("__name__", "").startswith("torch."):
                self.refuse(reason)
            if self.reason is not None or frame.f_code.co_filename not in files:
                return None
            if states() != before:
                self.refuse(_DRAWS, line)
            running = frame.f_back if event == "return" else frame
            if running is not None and running.f_code.co_filename in files:
                line = f"{running.f_code.co_filename}:{running.f_lineno}"
            return trace

        # A debugger misses this one call.
        other = sys.gettrace()
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(other)
        if states() != before:
            self.refuse(_DRAWS)


def _waits(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the host needs a tensor's values, for a number or for the result's shape."""
    if name in _INDEXING:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]
