"""Finds whole layers in a graph, by following each convolution to its residual sum."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from dass_kernels.accelerate import graphs, steps
from dass_kernels.accelerate.absorbing import ChildAttention, attention_after
from dass_kernels.accelerate.graphs import kind, label, shape
from dass_kernels.accelerate.parts import (
    Convolution,
    activation_of,
    crop_of,
    kernel_size,
    padding_before,
)
from dass_kernels.guards.refusals import Refusal
from dass_kernels.reference.activation import RELU, Activation

MIN_CHANNELS = 4


@dataclass
class Layer:
    x: Node
    # One or two dilated convolutions, and then the 1×1.
    convolutions: list[Convolution]
    direction: steps.Direction
    activation: Activation
    dropout: Node | None
    sum: Node
    mask: Node | None
    ending: steps.LayerEnding
    nodes: list[Node]
    # In ASFormer's layer, the attention between the ReLU and the 1×1, and its weight.
    attention: ChildAttention | None = None
    alpha: float = 1.0

    @property
    def end(self) -> Node:
        return self.nodes[-1]

    @property
    def is_dual(self) -> bool:
        return len(self.convolutions) == 3

    @property
    def kind(self) -> str:
        if self.attention:
            return "attention layer"
        if self.is_dual:
            return "dual layer"
        return "causal layer" if self.direction == "causal" else "residual layer"

    @property
    def dilations(self) -> list[int]:
        return [convolution.dilation for convolution in self.convolutions[:-1]]

    @property
    def min_frames(self) -> int:
        """On a CPU, with fewer frames, packing or folding the weights costs more than it saves."""
        width = shape(self.x)[1]
        if self.is_dual:
            return min(width**2 // 128, 2 * width)
        return 0 if self.attention else min_frames(width)

    @property
    def owner(self) -> str:
        """The path of the module whose `forward` computes the residual sum."""
        return str(self.sum.meta["scope"][-1])


@dataclass
class _Branch:
    """Follows a value from op to op, through copies and through crops in time."""

    nodes: list[Node]
    # The frame of the layer's input that the first tap reads for the current value's frame 0.
    first_tap: int = 0
    ahead: Node = field(init=False)

    def peek(self) -> str:
        while True:
            self.ahead = graphs.sole_user(self.nodes[-1])
            if kind(self.ahead) not in graphs.COPIES and not self._crops():
                return kind(self.ahead)
            self.nodes.append(self.ahead)

    def take(self, wanted: str, name: str) -> Node:
        if self.peek() != wanted:
            raise Refusal(f"it has {label(self.ahead)} in place of {name}")
        self.nodes.append(self.ahead)
        return self.ahead

    def take_activation(self) -> Activation:
        self.peek()
        if (activation := activation_of(self.ahead)) is None:
            raise Refusal("it has no activation")
        self.nodes.append(self.ahead)
        return activation

    def take_pointwise(self) -> Convolution:
        convolution = Convolution.of(self.take("conv1d", "a 1×1 convolution"), True)
        if not convolution.is_pointwise:
            raise Refusal("its second convolution is not a 1×1")
        return convolution

    def _crops(self) -> bool:
        start = crop_of(self.ahead, self.nodes[-1])
        self.first_tap += start or 0
        return start is not None


def min_frames(width: int) -> int:
    """The fewest frames for which a convolution of this width is worth fusing on a CPU."""
    return min(width**2 // 512, 128)


def find_layers(graph: Graph) -> list[Layer]:
    """A temporal convolution that starts no layer is left to become a block."""
    layers: list[Layer] = []
    taken: set[Node] = set()
    for node in graph.nodes:
        if kernel_size(node) > 1 and node not in taken:
            with suppress(Refusal):
                layers.append(_match(node))
                taken.update(layers[-1].nodes)
    return layers


def _match(node: Node) -> Layer:
    x, first, branch = _start(node)
    convolutions, attention, alpha = [first], None, 1.0
    if branch.peek() == "cat":
        x, convolutions, direction, branch = _join(branch.ahead)
        convolutions.append(branch.take_pointwise())
        activation = branch.take_activation()
    else:
        activation = branch.take_activation()
        if found := attention_after(branch.nodes[-1]):
            attention, alpha, inner = found
            branch.nodes += inner
        convolutions.append(branch.take_pointwise())
    dropout = branch.take("dropout", "dropout") if branch.peek() == "dropout" else None
    total = branch.take("add", "the residual sum")

    operands: Any = total.args
    residual: Any = next((arg for arg in operands if arg is not branch.nodes[-2]), None)
    if total.kwargs or len(total.args) != 2:
        raise Refusal("its branch is scaled")
    if _origin(residual) is not _origin(x) or shape(branch.nodes[-2]) != shape(x):
        raise Refusal("what it adds to the branch is not the branch's input")
    if total.meta["changes"] and total.args[0] is residual:
        raise Refusal("it changes its input in place")
    if any(shape(convolution.weight)[0] != shape(x)[1] for convolution in convolutions):
        raise Refusal("its branch changes the width")
    if shape(x)[1] < MIN_CHANNELS:
        raise Refusal("it is too narrow")
    if len(convolutions) == 2:
        direction = _direction(first, branch.first_tap)
    elif branch.first_tap != 0:
        raise Refusal("its frames are shifted")

    mask = mask_after(total)
    nodes = branch.nodes + (graphs.users(total) if mask else [])
    if not graphs.can_merge(nodes):
        raise Refusal("it changes another tensor in place")
    input_first = operands[0] is residual and kind(residual) != "contiguous"
    in_place = (bool(total.meta["changes"]), bool(mask and nodes[-1].meta["changes"]))
    ending = steps.LayerEnding(input_first, *in_place)
    parts = (convolutions, direction, activation, dropout, total, mask)
    layer = Layer(_origin(x), *parts, ending, nodes, attention, alpha)
    if attention and not _is_asformers(layer, attention):
        raise Refusal("its convolution or mask does not suit its attention")
    return layer


def _is_asformers(layer: Layer, attention: ChildAttention) -> bool:
    first = layer.convolutions[0]
    has_same_mask = layer.mask is attention.mask is None or (
        attention.mask is not None and graphs.first_row_of(layer.mask) is attention.mask
    )
    return (
        has_same_mask
        and (first.size, first.dilation, layer.direction) == (3, attention.whole.block, "centred")
        and layer.activation == RELU
        and all(convolution.bias for convolution in layer.convolutions)
        and attention.memory not in layer.nodes
    )


def _origin(node: Any) -> Any:
    """The node that `node` is a clone of, unless either is later changed in place."""
    while isinstance(node, Node) and kind(node) == "clone":
        source: Any = node.args[0]
        storages = {node.meta["storage"], source.meta["storage"]}
        if any(storages & n.meta.get("changes", set()) for n in node.graph.nodes if n > node):
            break
        node = source
    return node


def _start(node: Node) -> tuple[Node, Convolution, _Branch]:
    convolution = Convolution.of(node, any_weights=True)
    if (padding := padding_before(convolution)) is None:
        return convolution.input, convolution, _Branch([node], -convolution.padding)
    x, left, _, mode = padding
    if mode != "zeros":
        raise Refusal("its padding is not zeros")
    return x, convolution, _Branch([convolution.input, node], -convolution.padding - left)


def _join(cat: Node) -> tuple[Node, list[Convolution], steps.Direction, _Branch]:
    given = graphs.arguments(cat, tensors=None, dim=0)
    starts = []
    for source in given["tensors"]:
        while kind(source) in ("getitem", "narrow", *graphs.COPIES):
            source = source.args[0]
        starts += [_start(source)] if kernel_size(source) > 1 else []
    if len(given["tensors"]) != 2 or len(starts) != 2 or given.get("axis", given["dim"]) % 3 != 1:
        raise Refusal("it joins something other than two dilated convolutions")
    for *_, branch in starts:
        branch.take("cat", "the join")
    (x, direction), other = ((x, _direction(c, branch.first_tap)) for x, c, branch in starts)
    if other != (x, direction):
        raise Refusal("its two convolutions differ in their input or their direction")
    nodes = [node for *_, branch in starts for node in branch.nodes[:-1]]
    return x, [convolution for _, convolution, _ in starts], direction, _Branch([*nodes, cat])


def _direction(convolution: Convolution, first_tap: int) -> steps.Direction:
    if first_tap in (0, -convolution.reach):
        return "ahead" if first_tap == 0 else "causal"
    if convolution.size % 2 == 0 or 2 * first_tap != -convolution.reach:
        raise Refusal("its padding is uneven")
    return "centred"


def mask_after(total: Node) -> Any:
    found = graphs.users(total)
    if len(found) != 1 or kind(found[0]) != "mul":
        return None
    others: list[Any] = [arg for arg in found[0].args if arg is not total]
    changes_mask = found[0].meta["changes"] and found[0].args[0] is not total
    if [len(shape(other)) for other in others] != [3] or changes_mask:
        return None
    return None if graphs.takes_gradient(others[0]) else others[0]
