"""Reads the parts of a layer from a graph's nodes: convolutions, activations and dropout."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dass_kernels.accelerate import graphs
from dass_kernels.accelerate.graphs import kind, shape
from dass_kernels.guards.refusals import Refusal
from dass_kernels.ops import checks
from dass_kernels.reference.activation import Activation

# As one dense convolution, a few narrow groups are still faster than torch's grouped one.
_MAX_GROUPS, _MAX_GROUPED_WIDTH = 4, 128


@dataclass
class Convolution:
    node: Node
    input: Node
    weight: Node
    bias: Node | None
    dilation: int
    padding: int
    right_padding: int

    @staticmethod
    def of(node: Node, any_weights: bool = False) -> "Convolution":
        """Unless `any_weights`, the weight and the bias must be attributes of a module."""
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
        parameters = [p for p in (given["weight"], given["bias"]) if p is not None]
        if not any_weights and any(parameter.op != "get_attr" for parameter in parameters):
            raise Refusal("a convolution's weight is computed at each call")
        if (
            len(shape(given["input"])) != 3
            or isinstance(padding, Node)
            or isinstance(dilation, Node)
        ):
            raise Refusal("a convolution's input is not a plain batch")
        size = shape(given["weight"])[2]
        reach = (size - 1) * dilation
        sides = {"same": (reach // 2, reach - reach // 2), "valid": (0, 0)}.get(padding)
        if size > checks.MAX_KERNEL_SIZE or dilation > checks.MAX_DILATION:
            raise Refusal("a convolution's kernel size or dilation exceeds the limit")
        tensors = given["input"], given["weight"], given["bias"]
        return Convolution(node, *tensors, dilation, *(sides or (padding, padding)))

    @property
    def size(self) -> int:
        return shape(self.weight)[2]

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation

    @property
    def path(self) -> str:
        """Its module's path, by which the report knows a layer that is no module of its own."""
        if self.weight.op == "get_attr":
            return str(self.weight.target).rpartition(".")[0]
        return str(self.node.meta["scope"][-1])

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
        if kernel_size(node) == 1 and (convolution := Convolution.of(node, True)).is_pointwise:
            return convolution
    return None


def with_dropout(convolution: Convolution, others: Sequence[Node] = ()) -> tuple[Any, Node | float]:
    """A 1×1's input from before any dropout that it can apply itself, and that dropout's rate.

    `others` are further nodes that will run in the same op.
    """
    x = convolution.input
    only_reader = is_plain_dropout(x) and len(x.users) == 1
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


def is_plain_dropout(node: Node) -> bool:
    plain = kind(node) == "dropout" and not changes_input(node)
    return plain and len(shape(node)) == 3 and len(node.args) > 0


def changes_input(node: Node) -> bool:
    """A dropout in place changes nothing while it is off."""
    return bool(node.meta["changes"] or node.meta.get("in_place") or node.kwargs.get("inplace"))


def activation_of(node: Node) -> Activation | None:
    name = kind(node)
    if name in ("leaky_relu", "elu"):
        key, default = ("negative_slope", 0.01) if name == "leaky_relu" else ("alpha", 1.0)
        slope = graphs.arguments(node, input=None, **{key: default})[key]
        is_plain = type(slope) in (int, float) and len(node.args) <= 3
        return Activation(name, float(slope)) if is_plain else None
    if name == "gelu":
        return Activation("gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu")
    return Activation(name) if name in ("relu", "silu", "tanh", "sigmoid") else None


def padding_before(convolution: Convolution) -> tuple[Node, int, int, str] | None:
    """The input of a `pad` that feeds the convolution, its frames on each side, and its mode."""
    if kind(pad := convolution.input) != "pad":
        return None
    given = graphs.arguments(pad, input=None, pad=None, mode="constant", value=None)
    left, right, *others = given["pad"]
    if isinstance(left, Node) or isinstance(right, Node) or min(left, right) < 0 or any(others):
        return None
    mode = "zeros" if given["mode"] == "constant" and not given["value"] else given["mode"]
    return given["input"], left, right, mode


def crop_of(node: Node, source: Node) -> int | None:
    """How many frames `node` cuts from the start of `source`, if it only crops that in time."""
    if kind(node) not in ("getitem", "narrow") or shape(node)[:-1] != shape(source)[:-1]:
        return None
    before, after = source.meta["tensor"], node.meta["tensor"]
    if after.stride() != before.stride() or node.meta["storage"] != source.meta["storage"]:
        return None
    return int((after.storage_offset() - before.storage_offset()) // before.stride(2))


def ungroup(graph: Graph) -> None:
    """Rewrites convolutions with a few groups as dense ones, whose weights are zero elsewhere."""
    for node in (node for node in graph.nodes if kernel_size(node) > 1 and len(node.args) == 7):
        x, weight, *rest, groups = node.args
        if (
            groups in range(2, _MAX_GROUPS + 1)
            and max(shape(x)[1], shape(node)[1]) <= _MAX_GROUPED_WIDTH
        ):
            with graph.inserting_before(node):
                dense = graph.call_function(_block_diagonal, (weight, groups))
            dense.meta["value"] = _block_diagonal(graphs.value(weight), groups)
            node.args = (x, dense, *rest, 1)


def _block_diagonal(weight: Tensor, groups: int) -> Tensor:
    blocks = weight.unflatten(0, (groups, -1)).movedim(0, -1)
    return torch.diag_embed(blocks).permute(3, 0, 4, 1, 2).flatten(0, 1).flatten(1, 2)
