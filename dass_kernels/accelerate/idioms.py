"""What attention code may do although a recording cannot repeat it, since the kernel replaces it.

It may keep index tables and window masks between calls, make them in NumPy, and branch on whether
a row of its mask is empty. Each is accepted only if probes show that it changes no result.
"""

import dis
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from dass_kernels.accelerate import calls, graphs, regions
from dass_kernels.accelerate.errors import NeedsFrames, at
from dass_kernels.accelerate.graphs import kind
from dass_kernels.accelerate.sizes import at_length
from dass_kernels.guards.reads import Reads
from dass_kernels.guards.refusals import Refusal
from dass_kernels.torch_internals import BUFFERS

BRANCHES = "its Python code branches on a tensor's value, which a fused form cannot repeat"
# Probes go past each number in the code up to the first. The second bounds other retries.
MAX_NUMBER, _MAX_TESTED = 4096, 1024
_MISSING = object()
_FALLING = {"invert", "logical_not", "bitwise_not"}
_RISING = {
    *graphs.MOVES,
    *regions.UNFOLDS,
    *("pad", "cat", "stack", "repeat", "repeat_interleave", "expand", "expand_as", "sum", "any"),
    *("all", "and", "or", "logical_and", "logical_or", "bool", "long", "int", "item"),
}


class Attributes:
    """The plain attributes and buffers that a twin started with."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = [
            (holder, {name: _copied(item) for name, item in _own(holder)})
            for module in modules
            for holder in (vars(module), getattr(module, BUFFERS))
        ]

    def changes(self) -> list[tuple[str, Any]]:
        return [
            (name, _copied(item))
            for holder, saved in self._saved
            for name, item in _own(holder)
            if not _same(item, saved.get(name, _MISSING), operator.is_)
        ]

    def restore(self) -> None:
        for holder, saved in self._saved:
            for name, _ in list(_own(holder)):
                del holder[name]
            holder.update({name: _copied(item) for name, item in saved.items()})

    def caches(self, run: Callable[[], Any], reads: Iterable[Reads]) -> set[str]:
        """The attributes that the last call changed, if they hold only what its length decides.

        `run` makes a call of that length on new random inputs.
        """
        first = self.changes()
        run()
        again = self.changes()
        self.restore()
        run()
        names = {name for name, _ in first}
        is_cache = _same(first, again, _equal) and _same(first, self.changes(), _equal)
        return names if is_cache and names <= named(reads, "LOAD_ATTR") else set()


def named(reads: Iterable[Reads], operation: str) -> set[str]:
    """The names on which the code does a bytecode operation."""
    functions = {function for each in reads for function in each.functions}
    return {
        op.argval for f in functions for op in dis.get_instructions(f) if op.opname == operation
    }


def _own(holder: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Leaves out torch's own attributes, and the mode, which the prober sets."""
    return ((name, item) for name, item in holder.items() if name not in _TORCHS)


_TORCHS = set(vars(nn.Module()))


def _copied(item: Any) -> Any:
    return item.copy() if type(item) in (dict, list) else item


def _equal(a: Tensor, b: Tensor) -> bool:
    return not (a.requires_grad or b.requires_grad) and torch.equal(a, b)


def _same(a: Any, b: Any, tensors: Callable[[Tensor, Tensor], bool]) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return tensors(a, b)
    if type(a) is type(b) is dict:
        return _same(list(a.items()), list(b.items()), tensors)
    if isinstance(a, list | tuple) and type(a) is type(b):
        return len(a) == len(b) and all(_same(x, y, tensors) for x, y in zip(a, b, strict=True))
    is_plain = isinstance(a, (*calls.PLAIN, torch.device, torch.dtype))
    return a is b or (is_plain and not isinstance(b, Tensor) and bool(a == b))


def numbers_of(modules: Iterable[nn.Module], reads: Callable[[nn.Module], Reads]) -> set[int]:
    """The positive integers that the code names, and so could use as a window's size."""
    numbers: list[Any] = [1]
    for module in modules:
        own = reads(module)
        given = [getattr(module, name, None) for name in own.names & {*vars(module)}]
        given += [c for function in own.functions for c in function.__code__.co_consts]
        given += [holder[name] for holder, name in own.outside() if isinstance(holder, dict)]
        for item in given if not isinstance(module, nn.Conv1d) else ():
            fields: Any = vars(item) if hasattr(item, "__dict__") else item
            is_settings = isinstance(fields, dict) and not callable(item)
            numbers += [fields[n] for n in own.names & {*fields}] if is_settings else [item]
    return {n for n in numbers if type(n) is int and n > 0}


def check_lengths(tests: Iterable[tuple[Any, ...]], frames: int, widths: Collection[int]) -> None:
    """Refuses code that would take another branch on a longer video than the probes have."""
    for size, comparison, other, outcome in tests:
        for length in (2 * _MAX_TESTED, 2**40):
            sides = [at_length(side, frames, length, widths) for side in (size, other)]
            if None not in sides and comparison(*sides) != outcome:
                if length == 2**40 or frames > _MAX_TESTED:
                    raise Refusal("its Python code depends on the number of frames")
                raise NeedsFrames(2 * frames)


class Branch(NamedTuple):
    scope: tuple[str, ...]
    line: str | None
    outcome: bool
    # Whether hiding more frames can change the outcome in only one direction. If a full and an
    # empty mask then take the same side, so does every mask.
    is_monotone: bool
    # The numbers that it compares indices with.
    limits: frozenset[int]


def branch_of(node: Node, outcome: bool) -> Branch:
    """A condition may read only masks, and whether a softmax gave NaN."""

    def finds_nan(other: Node) -> bool:
        source = other.all_input_nodes[0] if kind(other) == "isnan" else other
        while source is not other and kind(source) in graphs.MOVES:
            source = source.all_input_nodes[0]
        return source is not other and kind(source) == "softmax"

    inside, frontier = regions.cone(node, finds_nan)
    inputs = [other for other in frontier if not finds_nan(other)]
    if any(other.op == "get_attr" or graphs.takes_gradient(other) for other in inputs):
        raise at(node, Refusal(BRANCHES))
    varying = regions.reached(inside, frontier)
    regions.check_mask_ops(varying)
    rises: dict[Node, bool] = dict.fromkeys(inputs, True)
    for each in sorted(varying):
        ways = {
            rises.get(source)
            for source in regions.inputs_of(each)
            if source in varying or source in frontier
        }
        if len(ways) == 1 and None not in ways and (keeps := _keeps_order(each)) is not None:
            rises[each] = ways.pop() == keeps
    is_monotone = node in rises and not any(each.meta.get("changes") for each in varying)
    limits = frozenset(regions.compared_numbers(inside))
    return Branch(node.meta["scope"], node.meta["line"], outcome, is_monotone, limits)


def _keeps_order(node: Node) -> bool | None:
    """True if the op's result rises with its inputs, False if it falls, and None if unknown."""
    name = kind(node)
    if name in ("eq", "ne"):
        return name == "ne" if node.args[1] == 0 else None
    if name in ("gt", "ge", "lt", "le"):
        return None if isinstance(node.args[1], Node) else name in ("gt", "ge")
    return True if name in _RISING else False if name in _FALLING else None


def rough_ops(graph: Graph) -> set[tuple[str, Any]]:
    """The ops on features that are not smooth, each with its line."""
    arguments = [n for n in graph.find_nodes(op="placeholder") if regions.is_activation(n)]
    return {
        (kind(node), node.meta.get("line"))
        for node in regions.reached(graph.nodes, arguments)
        if kind(node) not in regions.SMOOTH | regions.NAN_OPS and regions.is_activation(node)
    }
