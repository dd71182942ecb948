"""Convolutions and dropout in a graph, and the fusion of those that belong to no layer."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from dass_kernels.accelerate import graphs, steps
from dass_kernels.accelerate.graphs import kind, shape
from dass_kernels.guards.refusals import Refusal
from dass_kernels.ops import checks


@dataclass
class Convolution:
    node: Node
    input: Node
    weight: Node
    bias: Node | None
    dilation: int
    padding: int

    @staticmethod
    def of(node: Node) -> "Convolution":
        given = graphs.arguments(
            node, input=None, weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1
        )
        stride, padding, dilation = (
            _scalar(given[key]) for key in ("stride", "padding", "dilation")
        )
        if given["groups"] != 1:
            raise Refusal("a convolution has groups")
        if stride != 1:
            raise Refusal("a convolution has a stride")
        if any(p is not None and p.op != "get_attr" for p in (given["weight"], given["bias"])):
            raise Refusal("a convolution's weight is computed at each call")
        if len(shape(given["input"])) != 3 or isinstance(padding, Node):
            raise Refusal("a convolution's input is not a plain batch")
        size = shape(given["weight"])[2]
        padding = {"same": (size - 1) * dilation // 2, "valid": 0}.get(padding, padding)
        if size > checks.MAX_KERNEL_SIZE or dilation > checks.MAX_DILATION:
            raise Refusal("a convolution's kernel size or dilation exceeds the limit")
        return Convolution(node, given["input"], given["weight"], given["bias"], dilation, padding)

    @property
    def size(self) -> int:
        return shape(self.weight)[2]

    @property
    def is_centred(self) -> bool:
        return self.size % 2 == 1 and 2 * self.padding == (self.size - 1) * self.dilation

    @property
    def is_pointwise(self) -> bool:
        return self.size == 1 and self.padding == 0


def _scalar(value: Any) -> Any:
    return value[0] if isinstance(value, tuple | list) else value


def kernel_size(node: Node) -> int:
    """The kernel size of a convolution, or 0 for any other node."""
    if kind(node) != "conv1d":
        return 0
    return shape(graphs.arguments(node, input=None, weight=None)["weight"])[2]


def pointwise(node: Node) -> Convolution | None:
    """The node as a plain 1×1 convolution, or None."""
    with suppress(Refusal):
        if kernel_size(node) == 1 and (convolution := Convolution.of(node)).is_pointwise:
            return convolution
    return None


def with_dropout(convolution: Convolution, others: Sequence[Node] = ()) -> tuple[Any, Node | float]:
    """A 1×1's input from before any dropout that it can apply itself, and that dropout's rate.

    `others` are further nodes that will run in the same op.
    """
    x = convolution.input
    only_reader = _is_plain_dropout(x) and len(x.users) == 1
    if (
        convolution.is_pointwise
        and only_reader
        and graphs.can_merge([x, convolution.node, *others])
    ):
        return x.args[0], rate_of(x)
    return x, 0.0


def rate_of(dropout: Node) -> Node | float:
    """The dropout's rate as `steps` takes it: a number, or a node that fetches the module."""
    if dropout.op == "call_module":
        with dropout.graph.inserting_before(dropout):
            return dropout.graph.create_node("get_attr", dropout.meta["scope"][-1])
    given = graphs.arguments(dropout, input=None, p=0.5, training=True, inplace=False)
    return float(given["p"]) if given.get("train", given["training"]) else 0.0


def fuse_parts(graph: Graph, with_dilated: bool) -> int:
    """Replaces lone convolutions and dropouts with fused ops, and returns how many."""
    count = 0
    for node in list(graph.nodes):
        if kernel_size(node) == 1 or (with_dilated and kernel_size(node)):
            count += _fuse_convolution(node)
    graphs.prune(graph)
    for node in list(graph.nodes):
        if _is_plain_dropout(node):
            _fuse_dropout(node)
            count += 1
    graphs.prune(graph)
    return count


def _is_plain_dropout(node: Node) -> bool:
    plain = kind(node) == "dropout" and not node.meta["changes"] and not node.meta.get("in_place")
    return plain and len(shape(node)) == 3 and len(node.args) > 0


def _fuse_convolution(node: Node) -> bool:
    try:
        convolution = Convolution.of(node)
    except Refusal:
        return False
    if not convolution.is_centred:
        return False
    x, rate = with_dropout(convolution)
    parameters = convolution.weight, convolution.bias
    graphs.replace(node, steps.convolution, x, *parameters, convolution.dilation, rate)
    return True


def _fuse_dropout(node: Node) -> None:
    user = next(iter(node.users))
    others = [arg for arg in user.args if arg is not node]
    if (
        len(node.users) == 1
        and kind(user) == "add"
        and not (user.kwargs or user.meta["changes"])
        and [shape(other) for other in others] == [shape(node)]
        and graphs.can_merge([node, user])
    ):
        other_first = user.args[0] is not node
        graphs.replace(user, steps.dropout_sum, node.args[0], rate_of(node), others[0], other_first)
    else:
        graphs.replace(node, steps.dropout, node.args[0], rate_of(node))
