"""Reading and editing a recorded graph."""

import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from dass_kernels.accelerate.computed import compute
from dass_kernels.accelerate.errors import at
from dass_kernels.guards.refusals import Refusal

COPIES = ("clone", "contiguous")
# These only move or copy values.
MOVES = {
    *("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "T", "mT", "movedim", "getitem", "narrow", "contiguous"),
    *("clone", "to", "cuda", "cpu", "float", "type_as"),
}
_LABELS = {"mul": "a factor", "div": "a factor", "conv1d": "convolution", "add": "a sum"}
_ALIASES = {
    **{"concat": "cat", "concatenate": "cat", "iadd": "add", "radd": "add", "rmul": "mul"},
    **{"imul": "mul", "truediv": "div", "itruediv": "div", "true_divide": "div"},
}


@dataclass(repr=False, eq=False)
class Constant:
    """An argument that the compiled graph takes from its globals, and does not build each time."""

    value: Any

    def __repr__(self) -> str:
        return f"constant_{id(self)}"


def kind(node: Node) -> str:
    """The op's name without underscores, so that `add`, `add_` and `__add__` are one kind."""
    if node.op == "call_module":
        return "module" if node.meta["label"] else "dropout"
    if node.op not in ("call_function", "call_method"):
        return node.op
    name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target)
    return _ALIASES.get(str(name).strip("_"), str(name).strip("_"))


def label(node: Node) -> str:
    """The op's name as the report gives it."""
    return node.meta.get("label") or _LABELS.get(kind(node), kind(node))


def arguments(node: Node, **defaults: Any) -> dict[str, Any]:
    """The node's arguments by name. `defaults` lists the op's parameters in order."""
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def value(node: Any) -> Tensor:
    tensor: Tensor = node.meta["value"]
    return tensor


def shape(node: Any) -> tuple[int, ...]:
    """The shape of the node's recorded value, or () if that is not a tensor."""
    return tuple(value(node).shape) if isinstance(node, Node) and "value" in node.meta else ()


def takes_gradient(node: Node) -> bool:
    return bool(node.meta["tensor"].requires_grad)


def users(node: Node) -> list[Node]:
    """The nodes that read this node's values, rather than only its size or device."""
    return [user for user in node.users if kind(user) not in ("size", "device")]


def sole_user(node: Node) -> Node:
    found = users(node)
    if len(found) != 1:
        raise at(node, Refusal(f"the result of its {label(node)} is also used elsewhere"))
    return found[0]


def ancestors(node: Node, stops: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
    """The ops that lead to `node`, itself included, and the nodes at which the search stopped."""
    writers = [other for other in node.graph.nodes if other.meta.get("changes") and other < node]
    inside, seen = [node], {node}
    frontier: list[Node] = []
    for current in inside:
        sources = [source for source in current.all_input_nodes if "value" in source.meta]
        sources += [
            other for other in writers if current.meta.get("storage") in other.meta["changes"]
        ]
        for source in (source for source in sources if source not in seen):
            seen.add(source)
            is_leaf = source.op in ("placeholder", "get_attr")
            (frontier if is_leaf or stops(source) else inside).append(source)
    return inside, frontier


def dependents(nodes: Iterable[Node], starts: Iterable[Node]) -> list[Node]:
    """Those of `nodes` whose values depend on those of `starts`."""
    storages, found = {start.meta["storage"] for start in starts}, []
    for node in sorted(nodes):
        if any(source.meta.get("storage") in storages for source in node.all_input_nodes):
            found.append(node)
            storages |= {node.meta.get("storage"), *node.meta.get("changes", ())} - {None}
    return found


def slices(index: Any, dimensions: int) -> dict[int, slice]:
    """The slices of a subscript by axis, without those that take everything."""
    parts = [p for p in (index if isinstance(index, tuple) else (index,)) if p is not None]
    found, axis = {}, 0
    for part in parts:
        if isinstance(part, slice) and part != slice(None):
            found[axis] = part
        axis += dimensions - len(parts) + 1 if part is ... else 1
    return found


def first_row_of(node: Any) -> Any:
    """`mask`, if the node is `mask[:, 0:1]` of a 3-D tensor. Otherwise None."""
    if not isinstance(node, Node) or kind(node) != "getitem" or len(shape(node)) != 3:
        return None
    mask, index = node.args
    if not isinstance(index, tuple) or not all(isinstance(part, slice) for part in index):
        return None
    return mask if slices(index, 3) in ({1: slice(0, 1)}, {1: slice(1)}) else None


def same_value(a: Any, b: Any) -> bool:
    """Whether two nodes give equal values, as two separate `mask[:, 0:1]` expressions do."""
    if not isinstance(a, Node) or not isinstance(b, Node) or a is b:
        return bool(a == b)
    return (
        kind(a) in MOVES | {"device", "size"}
        and (a.target, len(a.args), a.kwargs) == (b.target, len(b.args), b.kwargs)
        and all(map(same_value, a.args, b.args))
    )


def can_merge(nodes: Iterable[Node]) -> bool:
    """Whether `nodes` can run as one op at the position of the last.

    They can if no other node between the first and the last changes a tensor in place.
    """
    own = set(nodes)
    node, last = min(own), max(own)
    while node is not last:
        node = node.next
        if node.meta.get("changes") and node not in own:
            return False
    return True


def replace(end: Node, function: Callable[..., Any], *args: Any) -> Node:
    with end.graph.inserting_after(end):
        node = end.graph.call_function(function, args)
    node.meta = {key: item for key, item in end.meta.items() if key != "changes"}
    node.meta["label"] = None
    end.replace_all_uses_with(node)
    return node


def prune(graph: Graph) -> None:
    """Erases the nodes that affect the result neither directly nor through an in-place change."""
    nodes = list(graph.nodes)
    live = {n for n in nodes if n.op in ("output", "placeholder")}
    # A child may have effects of its own, unless a step has taken over its work.
    live |= {n for n in nodes if kind(n) == "module" and "absorbed" not in n.meta}
    count = 0
    while count != len(live):
        count = len(live)
        for node in reversed(nodes):
            if node in live:
                live.update(node.all_input_nodes)
        held: set[int | None] = set()
        for node in nodes:
            if held & node.meta.get("changes", set()):
                live.add(node)
            if node in live or node.op == "get_attr":
                held.add(node.meta.get("storage"))
    for node in reversed(nodes):
        if node not in live:
            graph.erase_node(node)


def compiled(graph: Graph, computed: Collection[str]) -> tuple[Callable[..., Any], list[str]]:
    """The graph as a function of (module, attributes, *arguments), and the attributes' paths.

    The guards fetch the attributes, since they have to walk to each of them anyway. For a tensor
    whose path is in `computed`, they fetch its convolution.
    """
    paths: dict[str, Node] = {}
    copy, copies = Graph(), dict[Node, Node]()
    attributes = copy.placeholder("attributes")

    def fetched(path: str) -> Node:
        if path not in paths:
            paths[path] = copy.call_function(operator.getitem, (attributes, len(paths)))
        return paths[path]

    def copy_of(node: Node) -> Node:
        if node.op != "get_attr":
            return copies[node]
        owner, _, name = (path := str(node.target)).rpartition(".")
        if path in computed:
            return copy.call_function(compute, (fetched(owner), name))
        return fetched(path)

    for node in graph.nodes:
        if node.op != "get_attr":
            copies[node] = copy.node_copy(node, copy_of)
    code = copy.python_code("self")
    space = dict(code.globals)
    space |= {repr(a): a.value for n in graph.nodes for a in n.args if isinstance(a, Constant)}
    exec(compile(code.src, "<recorded by dass_kernels.accelerate>", "exec"), space)
    return space["forward"], list(paths)
