"""The ops around an attention's softmax: finding them, and running them again on other inputs.

A region may only move values and do smooth arithmetic on them, so agreement with the kernel on
random inputs implies agreement on all. Its mask may also be compared with 0 and 1.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from dass_kernels.accelerate import graphs, parts
from dass_kernels.accelerate.errors import at
from dass_kernels.accelerate.graphs import kind, label, shape, value
from dass_kernels.accelerate.twin import OnCpu
from dass_kernels.guards.refusals import Refusal

UNFOLDS = {"unfold", "im2col", "as_strided"}
PRODUCTS = {"bmm", "baddbmm", "matmul", "mm", "einsum", "tensordot", "mul", "multiply"}
# These read no values of their arguments.
_MAKERS = {
    *("size", "device", "zeros_like", "ones_like", "full_like", "empty_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
}
SMOOTH = {
    *graphs.MOVES,
    *UNFOLDS,
    *PRODUCTS,
    *_MAKERS,
    *("cat", "stack", "pad", "repeat", "repeat_interleave", "expand", "expand_as", "setitem"),
    *("zeros", "ones", "full", "mv", "sum", "mean", "softmax", "log", "swapaxes", "moveaxis"),
    *("tile", "broadcast_to", "index_select", "gather", "roll", "flip", "select", "copy"),
    *("addmm", "where", "masked_fill", "divide", "rsub", "add", "sub", "div", "neg"),
    *("chunk", "split", "unbind"),
}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_LOGIC = {
    *("bool", "any", "all", "invert", "and", "or", "iand", "ior", "long", "int", "type", "item"),
    *("logical_not", "logical_and", "logical_or", "bitwise_not", "bitwise_and", "bitwise_or"),
    *_COMPARISONS,
}
# On a softmax's result, these only find or clear the rows that had no key.
NAN_OPS = {"isnan", "nan_to_num"}
_ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus"),
    *("tanh", "sigmoid"),
}
# A rerun's dropout multiplies by this, which shows whether anything undoes or repeats it.
DROPOUT_FACTOR = 1.5


def inputs_of(node: Node) -> list[Node]:
    """The nodes whose values it reads, and not only their shape or dtype."""
    if kind(node) in ("expand_as", "view_as", "reshape_as", "type_as", "to"):
        return node.all_input_nodes[:1]
    return [] if kind(node) in _MAKERS else node.all_input_nodes


def cone(end: Node, stops: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
    """The ops whose values reach `end`, in order, and the nodes at which the search stopped."""
    writers: dict[int, list[Node]] = {}
    for node in (node for node in end.graph.nodes if node.meta.get("changes") and node < end):
        for storage in node.meta["changes"]:
            writers.setdefault(storage, []).append(node)
    inside, seen, frontier = [end], {end}, list[Node]()
    for current in inside:
        for source in (*inputs_of(current), *writers.get(current.meta.get("storage", 0), ())):
            if source not in seen:
                seen.add(source)
                is_leaf = source.op in ("placeholder", "get_attr")
                (frontier if is_leaf or stops(source) else inside).append(source)
    return sorted(inside), sorted(frontier)


def reached(nodes: Iterable[Node], starts: Collection[Node]) -> set[Node]:
    """Those of the ordered `nodes` whose values depend on those of `starts`."""
    found, written = set(starts), set[int]()
    for node in nodes:
        if any(each in found or each.meta.get("storage") in written for each in inputs_of(node)):
            found.add(node)
            written |= node.meta.get("changes", set())
    return found - set(starts)


def is_activation(node: Node) -> bool:
    """Whether it is computed from the features or the weights, unlike a mask or an index."""
    return "tensor" in node.meta and node.op != "get_attr" and graphs.takes_gradient(node)


def projection_of(node: Node) -> tuple[Node, Node, Node | None] | None:
    """The input, weight and bias of a 1×1 convolution or a linear layer."""
    if convolution := parts.pointwise(node):
        return convolution.input, convolution.weight, convolution.bias
    if kind(node) != "linear":
        return None
    given = graphs.arguments(node, input=None, weight=None, bias=None)
    return given["input"], given["weight"], given["bias"]


def is_boundary(node: Node) -> bool:
    return kind(node) in ("conv1d", "linear", "module")


def is_video(node: Node, frames: int) -> bool:
    """Whether it is (1, channels, frames), or the transpose."""
    return len(shape(node)) == 3 and shape(node)[0] == 1 and shape(node)[1:].count(frames) == 1


def as_video(tensor: Tensor, frames: int) -> Tensor:
    return tensor if tensor.shape[2] == frames else tensor.mT


def check_smooth(nodes: Iterable[Node], also: Collection[str] = ()) -> None:
    for node in sorted(nodes):
        if kind(node) not in SMOOTH and kind(node) not in also:
            raise at(node, Refusal(f"its attention has {label(node)}"))


def check_mask_ops(nodes: Collection[Node]) -> None:
    """Probes try masks that are full, empty and between, but not every count of visible frames."""
    check_smooth(nodes, _LOGIC)
    for node in (node for node in nodes if kind(node) in _COMPARISONS):
        if any(not isinstance(arg, Node) and arg not in (0, 1) for arg in node.args):
            raise at(node, Refusal("its attention compares its mask with a threshold"))


def compared_numbers(nodes: Iterable[Node]) -> set[int]:
    args: list[Any] = [arg for node in nodes if kind(node) in _COMPARISONS for arg in node.args]
    return {abs(int(n)) for n in args if type(n) in (int, float) and abs(n) < 2**31}


@dataclass
class Source:
    """The queries, the keys or the values."""

    projection: Node
    # The projection itself or, if that comes after the windows are cut, the video that is cut.
    video: Node

    @staticmethod
    def of(projection: Node, frames: int) -> "Source":
        if (given := projection_of(projection)) is None:
            raise at(projection, Refusal(f"its attention reads {label(projection)}, not a 1×1"))
        if is_video(projection, frames):
            return Source(projection, projection)
        _, frontier = cone(projection, lambda node: is_activation(node) and is_video(node, frames))
        videos = [node for node in frontier if is_activation(node) and node not in given[1:]]
        if len(videos) != 1 or not is_video(video := videos[0], frames):
            raise Refusal("its attention does not start from (videos, channels, frames)")
        # Padding to whole blocks adds nothing at some lengths.
        while kind(video) in (*graphs.MOVES, "pad") and is_video(
            before := video.all_input_nodes[0], frames
        ):
            if sorted(shape(before)) != sorted(shape(video)) or not is_activation(before):
                break
            video = before
        return Source(projection, video)

    @property
    def weight(self) -> Node:
        return projection_of(self.projection)[1]  # type: ignore[index]


@dataclass
class Attending:
    """The ops from three projections to a video."""

    frames: int
    softmax: Node
    end: Node
    nodes: list[Node]
    # The queries and the keys, in either order, and then the values.
    sources: list[Source]
    mask: Node | None
    constants: list[Node]
    dropout: Node | None
    # The activations, 1×1s and dropout that come before the windows are joined into a video.
    tail: list[Node]

    @staticmethod
    def around(softmax: Node, pair: list[Node], frames: int) -> "Attending":
        end, values = _find_end(softmax, pair, frames)
        sources = [Source.of(node, frames) for node in (*pair, values)]
        videos = {source.video for source in sources}
        nodes, frontier = cone(end, videos.__contains__)
        weighted = reached(nodes, [node for node in nodes if kind(node) == "softmax"])
        mixed = weighted & reached(nodes, [values])
        tail = sorted(node for node in mixed if _is_tail(node))
        dropouts = sorted(node for node in weighted - mixed if kind(node) == "dropout")
        projections = [node for node in (*pair, values, *tail) if node in nodes]
        parameters = {p for node in projections for p in (projection_of(node) or ())[1:] if p}
        frontier = cone(end, (videos | parameters).__contains__)[1]
        others = [node for node in frontier if node not in videos | parameters]
        masks = [node for node in others if node.op == "placeholder"]
        if len(masks) > 1 or any(map(graphs.takes_gradient, others)):
            raise Refusal("its attention has inputs other than queries, keys, values and a mask")
        if dropouts and value(dropouts[0]).numel() != value(softmax).numel():
            raise Refusal("its attention's dropout is not on single weights")
        active = reached(nodes, videos)
        finds_nan = {node for node in weighted - mixed if kind(node) in NAN_OPS}
        flags = {node for node in reached(nodes, finds_nan) if kind(node) in _LOGIC}
        check_smooth(active - {*projections, *tail, *dropouts, *finds_nan, *flags})
        check_mask_ops(reached(nodes, masks) - active | flags)
        for node in nodes:
            is_random = kind(node).startswith(("rand", "bernoulli", "dropout"))
            if node not in active and (is_random or kind(node) == "module"):
                raise at(node, Refusal(f"its attention has {label(node)}"))
        constants = [node for node in others if node.op == "get_attr"]
        mask, dropout = next(iter(masks), None), next(iter(dropouts), None)
        return Attending(frames, softmax, end, nodes, sources, mask, constants, dropout, tail)

    def limits(self) -> set[int]:
        """Lengths at which the window might change: compared numbers, and stored masks' sizes."""
        sizes = {size for node in self.constants for size in shape(node)}
        return compared_numbers(self.nodes) | sizes

    def run(
        self, mask: Tensor | None, changes: Mapping[Node, Callable[[Tensor], Tensor]]
    ) -> dict[Node, Any]:
        """Each node's result under another mask. `changes` are applied to some of those results."""
        results: dict[Node, Any] = {} if self.mask is None else {self.mask: mask}
        inside = set(self.nodes)

        def result(node: Node) -> Any:
            if node not in results:
                is_given = "is_foreign" in node.meta or (
                    node not in inside and "value" in node.meta
                )
                found = value(node).clone() if is_given else _call(node, result)
                results[node] = changes[node](found) if node in changes else found
            return results[node]

        try:
            with OnCpu():
                for node in self.nodes:
                    result(node)
        except (RuntimeError, IndexError) as error:
            raise Refusal("its attention depends on the values of its mask") from error
        return results


def _call(node: Node, result: Callable[[Node], Any]) -> Any:
    args: Any = map_arg(node.args, result)
    kwargs = map_arg(node.kwargs, result)
    if kind(node) == "dropout":
        return args[0] * DROPOUT_FACTOR
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _is_tail(node: Node) -> bool:
    return kind(node) in (*_ACTIVATIONS, "dropout") or projection_of(node) is not None


def _find_end(softmax: Node, pair: list[Node], frames: int) -> tuple[Node, Node]:
    """The last op that puts the weighted values together as a video, and the values' projection."""
    _name_filled_videos(softmax, frames)
    later = reached(softmax.graph.nodes, [softmax])
    found, weighted = None, {softmax}
    for node in sorted(later):
        is_allowed = kind(node) in {*SMOOTH, *NAN_OPS, *_LOGIC} or _is_tail(node)
        if found and (_is_tail(node) or not is_allowed):
            break
        if not is_allowed:
            raise at(node, Refusal(f"its attention has {label(node)}"))
        weighted.add(node)
        if not is_video(node, frames) or (found and kind(node) not in (*graphs.MOVES, "add")):
            continue
        _, frontier = cone(node, lambda n: is_boundary(n) and n not in weighted)
        values = [n for n in frontier if is_activation(n) and n not in pair]
        if len(values) > 1:
            break
        found = (node, values[0]) if values else found
    if found is None:
        raise Refusal("its attention does not end as (videos, channels, frames)")
    return found


def _name_filled_videos(softmax: Node, frames: int) -> None:
    """Gives a node to a video that is filled piece by piece, since assignments have no result."""
    later = reached(softmax.graph.nodes, [softmax])
    fills = {node.args[0]: node for node in sorted(later) if kind(node) == "setitem"}
    for video, last in fills.items():
        if isinstance(video, Node) and is_video(video, frames):
            with last.graph.inserting_after(last):
                whole = last.graph.call_method("clone", (video,))
            whole.meta = last.meta | {"changes": set(), "tensor": video.meta["tensor"].clone()}
            whole.meta |= {"value": whole.meta["tensor"].detach(), "storage": id(whole)}
            video.replace_all_uses_with(whole, lambda user: user > whole)  # noqa: B023


def is_close(actual: Tensor, expected: Tensor) -> bool:
    error = torch.dist(actual, expected, torch.inf)
    return bool(error <= 1e-4 * expected.abs().max())
