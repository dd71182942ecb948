"""Runs a twin's `forward` on one video, and records its torch calls as an fx graph.

Unlike a symbolic trace, a recording has real shapes and values. It refuses whatever a replay could
not repeat, such as a branch on a tensor's value.
"""

import functools
import inspect
import io
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from dass_kernels.accelerate import calls, graphs, idioms
from dass_kernels.accelerate.errors import NeedsFrames, at
from dass_kernels.accelerate.sizes import Size, SizeComparison, plain
from dass_kernels.accelerate.twin import OnCpu
from dass_kernels.guards.modules import is_library, join
from dass_kernels.guards.refusals import Refusal, python_generators, users_line
from dass_kernels.torch_internals import (
    CALL,
    own_tensors,
    saved_tensors_hooks,
    storage_id,
    version_of,
)

_CONSTANTS = (*calls.PLAIN, type(...), torch.dtype, torch.device, torch.memory_format)
_OPERATORS = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}
_MAX_THRESHOLD = 2048


@dataclass
class Recording:
    frames: int
    graph: fx.Graph = field(default_factory=fx.Graph)
    comparisons: list[SizeComparison] = field(default_factory=list)
    # The path and arguments of each call to a child. The child's own probe may not have guessed
    # them.
    child_calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    # The paths of the children whose code was recorded.
    traced: set[str] = field(default_factory=set)
    reads_dtype: bool = False
    inspects_arguments: bool = False
    reads_sizes: bool = False
    reads_length: bool = False
    # The Python code depends on the length in a way that no SizeComparison can check.
    branches_on_length: bool = False
    # The comparisons that caused that, with their outcomes.
    length_tests: list[tuple[Size, Any, Any, bool]] = field(default_factory=list)
    numbers: set[int] = field(default_factory=set)
    # What is accepted only as a part of attention that gets replaced: its branches,
    # the tensors whose making was not recorded, and the refusal of the kept state.
    branches: set[idioms.Branch] = field(default_factory=set)
    foreign: dict[fx.Node, Refusal] = field(default_factory=dict)
    keeps_state: Refusal | None = None

    @property
    def largest_number(self) -> int:
        return max((n for n in self.numbers if n <= idioms.MAX_NUMBER), default=1)

    def check_replaced(self, attends: bool, why_not: Refusal | None) -> None:
        """Refuses a rewritten graph that still needs any of those."""
        needs = [why for node, why in self.foreign.items() if node in self.graph.nodes]
        if not attends:
            needs += [at(each.line, Refusal(idioms.BRANCHES)) for each in self.branches]
            needs += [*self.foreign.values(), *filter(None, [self.keeps_state])]
        if needs:
            raise why_not or needs[0]


class Recorder(OnCpu):
    def __init__(
        self, twin: nn.Module, called: Mapping[str, str], frames: int, may_attend: bool
    ) -> None:
        """`called` maps each child that stays a call in the graph to its label for the report.

        With `may_attend`, the `idioms` of attention code are recorded and not refused.
        """
        super().__init__()
        self.twin, self.called, self.recording = twin, called, Recording(frames)
        self.graph, self.may_attend = self.recording.graph, may_attend
        # Keyed by `id()`. Holding the object prevents reuse of its id.
        self.nodes: dict[int, tuple[Any, fx.Node]] = {}
        self.stored = {
            id(value): join(path, name)
            for path, module in twin.named_modules()
            for name, value in (vars(module) | own_tensors(module)).items()
            if isinstance(value, Tensor)
        }
        self.widths = {1, *(size for p in twin.parameters() for size in p.shape)}
        # The paths of the modules that are running, from the outermost.
        self.scope: tuple[str, ...] = ("",)
        self.paused, self.contexts = False, _contexts()
        self.frame_axis, self.has_convolved = 0, False
        # The line that called `accelerate`, which is no part of the model's code.
        self.outer_line = users_line()

    def record(
        self, signature: calls.Signature, call: calls.Call, given: list[Any] | None = None
    ) -> Recording:
        values = list(given or calls.make(call, 1, self.recording.frames))
        for index, (value, wanted) in enumerate(zip(values, call.values(), strict=True)):
            node = self.graph.placeholder(f"argument_{index}")
            node.meta["argument"] = index
            if isinstance(wanted, calls.Input):
                # Clone it, because the host could not change a leaf tensor in place.
                values[index] = self._remember(value.clone(), node)
                self.widths.update(axis for axis in wanted.axes if isinstance(axis, int))
        self.frame_axis = next(iter(call.values())).axes.index(calls.FRAMES)
        generators = python_generators()
        try:
            with self._watching_children(), redirect_stdout(io.StringIO()) as printed, self:
                result = signature.call(self.twin.forward, values)
            self.graph.output(self._argument(result))
        finally:
            self.nodes.clear()
            # The host may have kept a Size, and compare it later.
            self.paused = True
        if python_generators() != generators:
            raise Refusal("its Python code draws random numbers")
        if printed.getvalue():
            raise Refusal("its code prints")
        return self.recording

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def run() -> Any:
            return OnCpu.__torch_function__(self, func, types, args, kwargs)

        if self.paused:
            return run()
        name, kwargs = func.__name__, kwargs or {}
        if is_property := name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if (answer := self._metadata(name, args, kwargs, run)) is not None:
            return answer
        if self.may_attend and name in ("tensor", "as_tensor") and _is_array(args):
            return run()
        if name in _OPERATORS:
            self._check_slices(args[0], args[1])
            return self._call("call_function", _OPERATORS[name], args, kwargs, run)
        if is_property:
            return self._call("call_function", getattr, (args[0], name), {}, run)
        if getattr(Tensor, name, None) is func:
            return self._call("call_method", name, args, kwargs, run)
        return self._call("call_function", func, args, kwargs, run)

    def _metadata(self, name: str, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if name not in ("shape", "size", "dim", "ndim", "__len__", "numel", "dtype", "device"):
            return None
        if not isinstance(args[0], Tensor):
            return run()
        node, answer, recording = self._argument(args[0]), run(), self.recording
        recording.inspects_arguments |= name != "device" and node.meta.get("argument", 0) > 0
        recording.reads_sizes |= name in ("shape", "size", "__len__", "numel")
        recording.reads_dtype |= name == "dtype"
        recording.branches_on_length |= name in ("__len__", "numel") and answer not in self.widths
        if name == "device":
            self.nodes[id(answer)] = answer, self.graph.call_function(getattr, (node, name))
        if name not in ("shape", "size"):
            return answer
        recording.reads_length |= recording.frames in args[0].shape
        sizes = [Size(size, None, (node, axis), self) for axis, size in enumerate(args[0].shape)]
        return (
            sizes[[*args[1:], *kwargs.values()][0]]
            if isinstance(answer, int)
            else torch.Size(sizes)
        )

    def compared(self, size: Size, comparison: Any, other: Any, outcome: bool) -> None:
        if self.paused or (isinstance(other, Size) and plain(size) == plain(other)):
            return
        node, axis = size.operands if size.function is None else (None, None)
        is_length = node is not None and plain(size) == self.recording.frames
        if isinstance(other, Size) or not (is_length or (node and "argument" in node.meta)):
            self.escaped(size)
            if comparison not in (operator.eq, operator.ne) or not isinstance(other, Size):
                self.recording.length_tests.append((size, comparison, other, outcome))
            return
        if is_length and plain(size) <= other <= _MAX_THRESHOLD:
            raise NeedsFrames(int(other) + 1)
        argument, axis = (0, self.frame_axis) if is_length else (node.meta["argument"], axis)
        self.recording.comparisons.append(
            SizeComparison(argument, axis, comparison, other, outcome)
        )

    def escaped(self, size: Size) -> None:
        if size.function is not None:
            for operand in size.operands:
                if isinstance(operand, Size):
                    self.escaped(operand)
        elif not self.paused and plain(size) not in self.widths:
            self.recording.branches_on_length = True

    def _check_slices(self, tensor: Tensor, index: Any) -> None:
        for axis, part in graphs.slices(index, tensor.dim()).items():
            ends = [end for end in (part.start, part.stop) if type(end) is int]
            if tensor.shape[axis] >= self.recording.frames and ends:
                beyond = max(map(abs, ends)) > tensor.shape[axis]
                if beyond and tensor.shape[axis] not in self.widths:
                    raise Refusal("it cuts its input at a fixed length")

    def _call(self, op: str, target: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        tensors = _tensors_in((*args, *kwargs.values()))
        # Convert the arguments first, so that a tensor from outside the twin is refused untouched.
        node_args, node_kwargs = self._argument(tuple(args)), self._argument(kwargs)
        versions = [version_of(tensor) for tensor in tensors]
        result = run()
        results = _tensors_in((result,))
        if result is NotImplemented or not (tensors or results):
            return result
        node = self.graph.create_node(op, target, node_args, node_kwargs)
        node.meta["scope"], node.meta["label"] = self.scope, self.called.get(self.scope[-1])
        node.meta["line"] = line if (line := users_line()) != self.outer_line else None
        if op == "call_module":
            node.meta["module"] = self.twin.get_submodule(self.scope[-1])
        changed = [
            t for t, version in zip(tensors, versions, strict=True) if version_of(t) != version
        ]
        node.meta["in_place"] = getattr(node.meta.get("module"), "inplace", False)
        node.meta["changes"] = {storage_id(tensor) for tensor in changed}
        is_flag = any("argument" in source.meta for source in node.all_input_nodes)
        is_branch = type(result) is bool and graphs.kind(node) in ("bool", "item") and not is_flag
        if is_branch and self.may_attend:
            self.recording.branches.add(idioms.branch_of(node, result))
            return result
        self._check(node, tensors, results)
        return self._results(result, node, [t for t in tensors if not any(t is c for c in changed)])

    def _check(self, node: fx.Node, tensors: list[Tensor], results: list[Tensor]) -> None:
        """Refuses a call that cannot be replayed. A TypeError means wrongly guessed arguments."""
        name, frames = graphs.kind(node), self.recording.frames
        if _contexts() != self.contexts:
            raise Refusal("it switches gradients, autocast or checkpointing")
        is_unpacked = name == "unbind" or (name == "bool" and not results)
        if is_unpacked and "argument" in node.all_input_nodes[0].meta:
            raise TypeError("a flag or a tuple was given a tensor")
        if not results and not node.meta["changes"]:
            action = "branches on a tensor's value" if name == "bool" else f"calls .{name}()"
            raise Refusal(f"its Python code {action}, which a fused form cannot repeat")
        if name in ("split", "unbind", "chunk", "tensor_split") and (
            len(results) == 1 or any(frames not in piece.shape for piece in results)
        ):
            raise Refusal("it splits its input in time")
        if name == "conv1d" and not self.has_convolved and tensors[0].shape[::2] == (frames, 1):
            raise TypeError("frames were taken for videos")
        self.has_convolved |= name == "conv1d"

    def _results(self, result: Any, node: fx.Node, unchanged: list[Tensor]) -> Any:
        if isinstance(result, Tensor):
            # An op that returned its input unchanged may not do so next time, so use a new view.
            same = any(result is tensor for tensor in unchanged)
            return self._remember(result.view(result.shape) if same else result, node)
        if isinstance(result, tuple | list | dict):
            for key in result if isinstance(result, dict) else range(len(result)):
                item = self.graph.call_function(operator.getitem, (node, key))
                if self._results(result[key], item, unchanged) is not result[key]:
                    raise Refusal("a child returns its own input along with its result")
        elif result is not None:
            raise Refusal(f"a child returns {type(result).__name__}")
        return result

    def _remember(self, tensor: Tensor, node: fx.Node) -> Tensor:
        self.nodes[id(tensor)] = tensor, node
        # The matchers read only videos and small tensors. Copy those before any in-place change.
        is_read = tensor.shape[-1:] == (self.recording.frames,) or tensor.numel() <= 2**16
        node.meta["value"] = tensor.detach().clone() if is_read else tensor.detach()
        node.meta["tensor"], node.meta["storage"] = tensor, storage_id(tensor)
        return tensor

    def _argument(self, value: Any) -> Any:
        """Converts a value to the form in which the graph holds it: a node or a constant."""
        if id(value) in self.nodes:
            return self.nodes[id(value)][1]
        if isinstance(value, Tensor):
            if id(value) not in self.stored:
                return self._foreign(value)
            self._remember(value, self.graph.create_node("get_attr", self.stored[id(value)]))
            return self._argument(value)
        if isinstance(value, Size) and value.listener is self:
            if value.function is None:
                return self.graph.call_method("size", value.operands)
            return self.graph.call_function(value.function, self._argument(value.operands))
        if type(value) in _CONSTANTS:
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if type(value) is slice:
            return slice(*self._argument((value.start, value.stop, value.step)))
        if type(value) in (tuple, torch.Size, list):
            return (list if type(value) is list else tuple)(map(self._argument, value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(self._argument, value))
        if type(value) is dict:
            return {key: self._argument(item) for key, item in value.items()}
        raise Refusal(f"it passes on or returns {type(value).__name__}")

    def _foreign(self, tensor: Tensor) -> fx.Node:
        refusal = at(users_line(), Refusal(_foreign(tensor)))
        if not self.may_attend or tensor.requires_grad:
            raise refusal
        node = self.graph.call_function(torch.empty)
        self.recording.foreign[node] = refusal
        self._remember(tensor, node)
        node.meta["is_foreign"] = True
        return node

    @contextmanager
    def _watching_children(self) -> Iterator[None]:
        watched = []
        for path, module in self.twin.named_modules():
            if path and not any(path.startswith(f"{outer}.") for outer in self.called):
                # MuCon calls `forward` itself, which runs no hooks.
                watched += [(module, "forward", self._watcher(path, module, "forward"))]
                if path in self.called or type(module) is nn.Dropout:
                    watched += [(module, CALL, self._watcher(path, module, CALL))]
        for module, name, watcher in watched:
            vars(module)[name] = watcher
        try:
            yield
        finally:
            for module, name, _ in watched:
                del vars(module)[name]

    def _watcher(self, path: str, module: nn.Module, method: str) -> Callable[..., Any]:
        original = getattr(module, method)

        def watcher(*args: Any, **kwargs: Any) -> Any:
            if self.paused:
                return original(*args, **kwargs)
            self.recording.child_calls.append((path, args, kwargs))
            outer, self.scope = self.scope, (*self.scope, path)
            self.paused = path in self.called or type(module) is nn.Dropout
            try:
                if not self.paused:
                    self.recording.traced.add(path)
                    return original(*args, **kwargs)
                if any(isinstance(arg, list | dict) and not arg for arg in args):
                    raise Refusal("it passes a child an empty list or dict to fill")
                target = path if method == CALL else f"{path}.forward"
                run = functools.partial(original, *args, **kwargs)
                return self._call("call_module", target, args, kwargs, run)
            finally:
                self.scope, self.paused = outer, False

        return watcher


def _foreign(tensor: Tensor) -> str:
    """The reason for refusing a tensor whose making was not recorded."""
    frame = inspect.currentframe()
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    variables = {} if frame is None else frame.f_globals | dict(frame.f_locals)
    names = [f"`{name}`" for name, value in variables.items() if value is tensor]
    return (
        f"it uses {names[0] if names else 'a tensor'}, which comes from a global, a list, a dict, "
        "NumPy or torch.Tensor(); make that a buffer of the module"
    )


def _is_array(args: Any) -> bool:
    return bool(args) and type(args[0]).__module__ == "numpy"


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list | dict):
            found += _tensors_in(value.values() if isinstance(value, dict) else value)
    return found


def _contexts() -> tuple[Any, ...]:
    """The state that a `with` block in the host's code could change, and a replay would miss."""
    torch.autocast_increment_nesting()
    return (
        torch.is_grad_enabled(),
        torch.autocast_decrement_nesting(),
        saved_tensors_hooks(),
    )
