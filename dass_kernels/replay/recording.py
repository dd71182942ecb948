"""The graphs of one call's forward and backward pass, and the autograd node that replays them."""

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from dass_kernels.guards.refusals import Refusal
from dass_kernels.replay.calls import Call, Tree, build
from dass_kernels.replay.capture import Recorder
from dass_kernels.replay.scope import Scope
from dass_kernels.replay.trial import Layout, Trial
from dass_kernels.torch_internals import copy_each, keeps_graph, version_of

# torch's allocator aligns tensors to this many bytes, and its sums depend on their alignment.
_ALIGNMENT = 512
# How many sets of several results get a backward graph of their own.
_MAX_JOINT_USES = 4


class Pool:
    """The memory that all recordings on one stream share."""

    def __init__(self, recorder: Recorder, device: torch.device) -> None:
        self.recorder, self.device = recorder, device
        self.buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        # Grows with each call, since a call overwrites what the one before saved for backward.
        self.turn = 0
        self.waiting: Callable[[], object] = lambda: None

    def is_busy(self) -> bool:
        """Whether the latest replay's backward pass is still to come."""
        return self.waiting() is not None

    def buffer(self, role: str, dtype: torch.dtype, size: int) -> Tensor:
        held = self.buffers.get((role, dtype))
        if held is None or len(held) < size:
            # Older recordings keep the older buffer. Doubling bounds the sum of them all.
            room = size if held is None else max(size, 2 * len(held))
            held = self.buffers[role, dtype] = torch.empty(room, dtype=dtype, device=self.device)
        return held[:size]


class _Slots:
    """Tensors at fixed addresses. Those of all recordings overlap, in one buffer for each role."""

    def __init__(self, pool: Pool, role: str, layouts: Sequence[Layout]) -> None:
        self.places: list[tuple[Layout, int]] = []
        sizes: dict[torch.dtype, int] = {}
        for layout in layouts:
            start, step = sizes.get(layout.dtype, 0), _ALIGNMENT // layout.dtype.itemsize
            self.places.append((layout, start))
            sizes[layout.dtype] = start + -(-math.prod(layout.shape) // step) * step
        with torch.inference_mode(False):
            self.flats = {dtype: pool.buffer(role, dtype, size) for dtype, size in sizes.items()}
            self.tensors = self._views(self.flats)

    def copies(self) -> list[Tensor]:
        """One launch copies all the tensors of a dtype."""
        return self._views({dtype: flat.clone() for dtype, flat in self.flats.items()})

    def _views(self, flats: dict[torch.dtype, Tensor]) -> list[Tensor]:
        return [
            flats[dtype].as_strided(shape, strides, start)
            for (shape, strides, dtype), start in self.places
        ]


class _Backward:
    """The backward pass for gradients of the results in `used`."""

    def __init__(
        self,
        recording: "Recording",
        used: Collection[int],
        outputs: Sequence[Tensor],
        leaves: Sequence[Tensor],
    ) -> None:
        self.used, slots = sorted(used), recording.gradients.tensors
        self.reached: set[int] = set()

        def work() -> None:
            # Retained, the saved tensors are not overwritten, so the pass can be replayed twice.
            grads = torch.autograd.grad(
                [outputs[index] for index in self.used],
                leaves,
                [recording.outputs.tensors[index] for index in self.used],
                retain_graph=True,
                allow_unused=True,
            )
            numbers = [number for number, grad in enumerate(grads) if grad is not None]
            self.reached.update(numbers)
            if numbers:
                copy_each([slots[n] for n in numbers], [grads[n] for n in numbers])

        # The user's own backward pass runs outside autocast.
        with torch.autocast(recording.pool.device.type, enabled=False):
            self.replay = recording.pool.recorder.record(work)


class Recording:
    """Raises `Refusal` if the call does not do what its trial did.

    `uses` are the sets of results that backward passes have started from.
    """

    def __init__(
        self, call: Call, scope: Scope, trial: Trial, pool: Pool, uses: Sequence[frozenset[int]]
    ) -> None:
        self.scope, self.trial, self.pool = scope, trial, pool
        self.parameters = scope.parameters if trial.trained else []
        self.inputs = _Slots(pool, "inputs", [Layout.of(x) for x in call.tensors])
        # These hold the results, and later their gradients.
        self.outputs = _Slots(pool, "outputs", trial.layouts)
        self.needs_grad = [x.requires_grad and bool(trial.trained) for x in call.tensors]
        trained = [*(x for x in call.tensors if x.requires_grad), *self.parameters]
        layouts = [Layout.of(x) for x in trained] if trial.trained else []
        self.gradients = _Slots(pool, "gradients", layouts)
        # The graphs of single results add up to any other use. Zeros in place of the missing
        # gradients would not do: 0 × ∞ is NaN, and an optimiser treats zeros and None differently.
        singles = [frozenset([index]) for index in sorted(trial.trained)]
        self.uses = [use for use in dict.fromkeys([*singles, *uses]) if use]
        # Set when a backward pass has needed a graph that is missing.
        self.is_stale = False
        # A cast of a weight that autocast has cached must neither enter the graph nor leave it.
        torch.clear_autocast_cache()
        try:
            self._record(call)
        finally:
            torch.clear_autocast_cache()

    def _record(self, call: Call) -> None:
        self._load(call.tensors)
        pairs = zip(self.inputs.tensors, call.tensors, strict=True)
        inputs = [slot.detach().requires_grad_(x.requires_grad) for slot, x in pairs]
        versions = [version_of(slot) for slot in self.inputs.tensors]
        results: list[Tree] = []

        def work() -> None:
            results.append(result := Tree(call.run_on(inputs)))
            if self._is_like_trial(result):
                for slot, y in zip(self.outputs.tensors, result.tensors, strict=True):
                    slot.copy_(y.detach())

        # A parameter's own gradient node, which the user's last loss keeps alive, belongs to the
        # user's stream. Reaching it would break the capture, so fresh leaves stand in.
        with self.scope.swapped(_leaf) as parameters:
            self.replay = self.pool.recorder.record(work)
        if not self._is_like_trial(result := results.pop()):
            raise Refusal("it returns different things from one call to the next")
        if versions != [version_of(slot) for slot in self.inputs.tensors]:
            raise Refusal("it changes an argument in place")
        leaves = [x for x in (*inputs, *parameters) if x.requires_grad]
        self.backwards = {use: _Backward(self, use, result.tensors, leaves) for use in self.uses}

    def _is_like_trial(self, result: Tree) -> bool:
        return (
            result.form == self.trial.form
            and [(y.shape, y.dtype) for y in result.tensors]
            == [(layout.shape, layout.dtype) for layout in self.trial.layouts]
            and {n for n, y in enumerate(result.tensors) if y.requires_grad} == self.trial.trained
        )

    def run(self, tensors: Sequence[Tensor]) -> Any:
        if self.trial.trained:
            return build(self.trial.form, _Node.apply(self, *tensors, *self.parameters))
        with torch.no_grad():
            return build(self.trial.form, self.forward(tensors))

    def _load(self, tensors: Sequence[Tensor]) -> None:
        self.pool.turn += 1
        for slot, x in zip(self.inputs.tensors, tensors, strict=False):
            slot.copy_(x.detach() if x.requires_grad else x)

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self._load(tensors)
        self.replay()
        return [slot.clone() for slot in self.outputs.tensors]

    def backward(self, grads: Sequence[Any]) -> list[Tensor | None]:
        """The gradient of each argument and parameter."""
        used = frozenset(index for index in self.trial.trained if grads[index] is not None)
        parts = [used] if used in self.backwards else [frozenset([index]) for index in used]
        if len(parts) > 1 and len(self.uses) < len(self.trial.trained) + _MAX_JOINT_USES:
            self.uses.append(used)
            self.is_stale = True
        totals: list[Tensor | None] = [None] * len(self.gradients.tensors)
        for part in parts:
            for index in part:
                self.outputs.tensors[index].copy_(grads[index])
            self.backwards[part].replay()
            copies = self.gradients.copies()
            for number in self.backwards[part].reached:
                total = totals[number]
                totals[number] = copies[number] if total is None else total + copies[number]
        found = iter(totals)
        return [*(next(found) if needs else None for needs in self.needs_grad), *found]


def _leaf(parameter: Tensor) -> Tensor:
    return parameter.detach().requires_grad_() if torch.is_grad_enabled() else parameter


class _Ticket:
    """Lives until the backward pass has run, or can no longer run."""


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = recording.forward(tensors)
        ctx.recording, ctx.turn, ctx.ticket = recording, recording.pool.turn, _Ticket()
        ctx.versions = sum(map(version_of, recording.parameters))
        recording.pool.waiting = weakref.ref(ctx.ticket)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for n, y in enumerate(outputs) if n not in recording.trial.trained)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        recording: Recording = ctx.recording
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a replayed function has no second derivative, so it refuses create_graph=True; "
                "call the function itself, which is its `__wrapped__`"
            )
        if ctx.turn != recording.pool.turn:
            raise RuntimeError(
                "a later call has overwritten what this replayed call saved. To run its backward "
                "pass a second time, pass retain_graph=True the first time"
            )
        if ctx.versions != sum(map(version_of, recording.parameters)):
            raise RuntimeError(
                "a parameter was modified by an inplace operation between a replayed call and its "
                "backward pass"
            )
        if not keeps_graph():
            ctx.ticket = None
        return None, *recording.backward(grads)
