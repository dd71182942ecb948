"""Decides for each call whether it runs as it is, is watched, is recorded or is replayed."""

import functools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import nn

from dass_kernels.gpu.first_use import is_capturing
from dass_kernels.guards.refusals import Refusal, first_line, users_line
from dass_kernels.replay import capture
from dass_kernels.replay.calls import Call, Tree, is_observed, is_ordinary
from dass_kernels.replay.recording import Pool, Recording
from dass_kernels.replay.scope import Scope
from dass_kernels.replay.trial import Trial
from dass_kernels.torch_internals import current_raw_stream

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

MAX_SCOPES = 8
# How many different calls are remembered, besides the recorded ones.
MAX_SEEN = 4096
# Finding a state's guards, and making a recording, each cost about what this many replays save.
_SCOPE_COST, _RECORDING_COST = 16, 4
# After this many new states of which none has paid its cost, each pause is twice the last.
_PATIENCE = 4
# A full store replaces a recording that has gone unused for this many times its size, in calls.
_IDLE = 8


class ReplayWarning(UserWarning):
    """A function under `replay` runs as it is. The message says why."""


@dataclass
class _Entry:
    """A recording, and the call that last replayed it."""

    recording: Recording
    used_at: int


class Replayed(Generic[_Arguments, _Result]):
    """The result of `replay`.

    Attributes:
        refused: Why the latest call could not be replayed, or None.
        replays: How many calls have been replayed.
    """

    def __init__(
        self, function: Callable[_Arguments, _Result], model: nn.Module, max_recordings: int
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._model, self._max_recordings = function, model, max_recordings
        self.refused: str | None = None
        self.replays = 0
        self._lock = threading.Lock()
        self._pools: dict[Hashable, Pool | None] = {}
        # The most recently used comes first.
        self._scopes: list[Scope] = []
        # Both have keys of (scope, pool, kind, sizes). A call has no trial until its second time.
        self._seen: OrderedDict[tuple[Any, ...], Trial | None] = OrderedDict()
        self._entries: dict[tuple[Any, ...], _Entry] = {}
        self._warned: set[str] = set()
        self._calls = self._novelties = self._fruitless = self._paused_until = 0
        self._unguarded: str | None = None

    @property
    def recordings(self) -> int:
        """How many recordings are held."""
        return len(self._entries)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without recordings."""
        return type(self), (self._function, self._model, self._max_recordings)

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if is_observed():
            self.refused = "a tracer, a transform, a global hook or the like is active"
        elif self._lock.acquire(blocking=False):
            try:
                result: _Result = self._run(Call(self._function, args, kwargs))
                return result
            finally:
                self._lock.release()
        return self._function(*args, **kwargs)

    def _run(self, call: Call) -> Any:
        self.refused = None
        self._calls += 1
        pool = self._pool_for(call)
        if pool is None or (scope := self._scope_for(call, pool.device)) is None:
            return call.run()
        if reason := scope.refusals.get(call.kind):
            self._refuse(reason)
            return call.run()
        if pool.is_busy():
            self.refused = "the backward pass of an earlier call is still to come"
            return call.run()
        key = scope, pool, call.kind, call.sizes
        entry = self._entries.get(key)
        if entry is None and self._seen.get(key) is None:
            return self._learn(call, key)
        if entry is None or entry.recording.is_stale:
            entry = self._record(call, key)
            if entry is None:
                return call.run()
        entry.used_at, self._novelties = self._calls, 0
        self.replays += 1
        scope.saved += 1
        if scope.saved == _SCOPE_COST:
            self._fruitless = 0
        return entry.recording.run(call.tensors)

    def _pool_for(self, call: Call) -> Pool | None:
        # Tensors on the host come last, so that one among the arguments is named as the obstacle.
        first = next((x for x in call.tensors if not x.is_cpu), None)
        if first is None:
            first = next(self._model.parameters(), call.tensors[0] if call.tensors else None)
        device = torch.device("cpu") if first is None else first.device
        key = device, current_raw_stream(device.index) if device.type == "cuda" else None
        if key not in self._pools:
            recorder = capture.recorder_for(device)
            self._pools[key] = None if recorder is None else Pool(recorder, device)
        if self._pools[key] is None:
            self.refused = f"it runs on {device}, which has no graphs"
        elif is_capturing(device):
            self.refused = "another graph is being captured"
        elif not all(x.device == device and is_ordinary(x) for x in call.tensors):
            self._refuse(f"an argument is not a dense tensor on {device}")
        else:
            return self._pools[key]
        return None

    def _scope_for(self, call: Call, device: torch.device) -> Scope | None:
        """The state that holds now. It is None while the search for a new one pauses."""
        latest_change = None
        for index, scope in enumerate(self._scopes):
            change = scope.change(call.objects) if scope.device == device else "its GPU has changed"
            if change is None:
                self._scopes.insert(0, self._scopes.pop(index))
                return scope
            latest_change = latest_change or change
        if self._calls >= self._paused_until:
            self._fruitless += 1
            if self._fruitless > _PATIENCE:
                self._paused_until = self._calls + 2 ** (self._fruitless - _PATIENCE)
            try:
                self._scopes.insert(0, Scope(call, self._model, device))
            except Exception as error:
                # The walk reads the user's properties and mappings, which may raise anything.
                is_refusal = isinstance(error, Refusal)
                self._unguarded = (
                    str(error) if is_refusal else f"its guards met {first_line(error)}"
                )
            else:
                self._unguarded = None
                self._forget_old_scopes()
                return self._scopes[0]
        if self._unguarded is not None:
            self._refuse(self._unguarded)
        else:
            reason = f"{latest_change} too often for a recording to pay"
            self._refuse(reason, is_quiet=self._fruitless < 2 * _PATIENCE)
        return None

    def _forget_old_scopes(self) -> None:
        for scope in self._scopes[MAX_SCOPES:]:
            self._scopes.remove(scope)
            for store in (self._seen, self._entries):
                for key in [key for key in store if key[0] is scope]:
                    del store[key]

    def _learn(self, call: Call, key: tuple[Any, ...]) -> Any:
        """A first call may set things up, and may never come again. So only a second is watched."""
        scope, pool = key[:2]
        if key not in self._seen:
            result = call.run()
            self._seen[key] = None
            if len(self._seen) > MAX_SEEN:
                self._seen.popitem(last=False)
            self._novelties += 1
            if self._novelties >= MAX_SEEN:
                self._refuse("its arguments' shapes or plain values are new on every call")
            if Tree((call.args, call.kwargs)).form != call.form:
                self._refuse_kind(call, scope, "it changes a list or dict among its arguments")
            return result
        if not self._has_room():
            return call.run()
        trial = Trial()
        result = trial.run(call, scope, pool.recorder)
        if reason := trial.reason or _side_effect(call, scope):
            self._refuse_kind(call, scope, reason)
        else:
            self._seen[key] = trial
        return result

    def _record(self, call: Call, key: tuple[Any, ...]) -> _Entry | None:
        scope, pool = key[:2]
        if stale := self._entries.pop(key, None):
            trial, uses = stale.recording.trial, stale.recording.uses
        elif self._has_room() and (known := self._seen.pop(key)):
            trial, uses = known, [frozenset(known.used)]
        else:
            return None
        try:
            recording = Recording(call, scope, trial, pool, uses)
        except Refusal as refusal:
            self._refuse_kind(call, scope, str(refusal))
            return None
        except RuntimeError as error:
            self._refuse_kind(call, scope, f"its capture failed ({first_line(error)})")
            return None
        scope.saved -= _RECORDING_COST
        self._entries[key] = _Entry(recording, self._calls)
        return self._entries[key]

    def _has_room(self) -> bool:
        if len(self._entries) >= self._max_recordings:
            key = min(self._entries, key=lambda key: self._entries[key].used_at)
            if self._calls - self._entries[key].used_at <= _IDLE * self._max_recordings:
                self._refuse(f"it already has max_recordings={self._max_recordings} recordings")
                return False
            del self._entries[key]
        return True

    def _refuse_kind(self, call: Call, scope: Scope, reason: str) -> None:
        scope.refusals[call.kind] = reason
        self._refuse(reason)

    def _refuse(self, reason: str, is_quiet: bool = False) -> None:
        self.refused = reason
        if not is_quiet and reason not in self._warned:
            self._warned.add(reason)
            name = getattr(self, "__name__", type(self._function).__name__)
            path, _, line = (users_line() or "?:0").rpartition(":")
            message = f"`{name}` is not replayed: {reason}"
            warnings.warn_explicit(message, ReplayWarning, path, int(line))


def _side_effect(call: Call, scope: Scope) -> str | None:
    change = scope.change(call.objects)
    return change and f"{change} during the call, and a replay would not change it"
