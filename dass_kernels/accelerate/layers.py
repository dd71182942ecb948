"""Finds whole layers in a graph, by following each convolution to its residual sum."""

from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from dass_kernels.accelerate import graphs, steps
from dass_kernels.accelerate.absorbing import ChildAttention, attention_after
from dass_kernels.accelerate.errors import at
from dass_kernels.accelerate.graphs import kind, label, shape
from dass_kernels.accelerate.parts import Convolution, kernel_size
from dass_kernels.guards.refusals import Refusal
from dass_kernels.torch_internals import storage_id

_COPIES = ("clone", "contiguous")
_MIN_CHANNELS = 4
_ACTIVATIONS = {"relu", "gelu", "leaky_relu", "elu", "silu", "mish", "tanh", "sigmoid"}


class Unfinished(Refusal):
    """The module computes only part of a layer, which its parent may finish."""


@dataclass
class Layer:
    x: Node
    # One or two dilated convolutions, and then the 1×1.
    convolutions: list[Convolution]
    causal: bool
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
        return "dual layer" if self.is_dual else "causal layer" if self.causal else "residual layer"

    @property
    def dilations(self) -> list[int]:
        return [convolution.dilation for convolution in self.convolutions[:-1]]

    @property
    def min_frames(self) -> int:
        """On a CPU, with fewer frames, packing or folding the weights costs more than it saves."""
        return 0 if self.attention else shape(self.x)[1] ** 2 // (128 if self.is_dual else 512)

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
            if kind(self.ahead) not in _COPIES and not self._crops():
                return kind(self.ahead)
            self.nodes.append(self.ahead)

    def take(self, wanted: str, name: str) -> Node:
        if self.peek() == "output":
            raise Unfinished("it has no residual sum")
        if kind(self.ahead) != wanted:
            raise at(self.ahead, Refusal(f"it has {label(self.ahead)} in place of {name}"))
        self.nodes.append(self.ahead)
        return self.ahead

    def take_pointwise(self) -> Convolution:
        convolution = Convolution.of(self.take("conv1d", "a 1×1 convolution"))
        if not convolution.is_pointwise:
            raise Refusal("its second convolution is not a 1×1")
        return convolution

    def _crops(self) -> bool:
        node = self.ahead
        if (
            kind(node) not in ("getitem", "narrow")
            or shape(node)[:-1] != shape(self.nodes[-1])[:-1]
        ):
            return False
        before, after = self.nodes[-1].meta["tensor"], node.meta["tensor"]
        if after.stride() != before.stride() or node.meta["storage"] != storage_id(before):
            return False
        self.first_tap += (after.storage_offset() - before.storage_offset()) // before.stride(2)
        return True


def find_layers(graph: Graph) -> tuple[list[Layer], dict[Node, Refusal]]:
    """Returns the layers, and for each other dilated convolution the reason why it starts none."""
    layers: list[Layer] = []
    refusals: dict[Node, Refusal] = {}
    taken: set[Node] = set()
    for node in graph.nodes:
        if kernel_size(node) > 1 and node not in taken:
            try:
                layers.append(_match(node))
                taken.update(layers[-1].nodes)
            except Refusal as refusal:
                refusals[node] = at(node, refusal)
    own = [layer for layer in layers if layer.owner == ""]
    if len(own) == 1 and not any(kernel_size(n) for n in graph.nodes if n not in taken):
        _refuse_what_follows(own[0].end)
    if any(layer.dropout for layer in own):
        for layer in (layer for layer in own if layer.dropout is None):
            refusals[layer.convolutions[0].node] = Refusal(
                "it has no dropout, unlike the other layers"
            )
            layers.remove(layer)
    return layers, refusals


def _refuse_what_follows(node: Node) -> None:
    for user in graphs.users(node):
        if kind(user) in graphs.MOVES:
            _refuse_what_follows(user)
        elif kind(user) in ("module", *_ACTIVATIONS) or "norm" in kind(user):
            raise at(user, Refusal(f"it has {label(user)} after the residual sum"))


def _match(node: Node) -> Layer:
    x, first, branch = _start(node)
    convolutions, attention, alpha = [first], None, 1.0
    if branch.peek() == "cat":
        x, convolutions, causal, branch = _join(branch.ahead)
        convolutions.append(branch.take_pointwise())
        branch.take("relu", "ReLU")
    else:
        if found := attention_after(branch.take("relu", "ReLU")):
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
    if shape(x)[1] < _MIN_CHANNELS:
        raise Refusal(f"with fewer than {_MIN_CHANNELS} channels it would get slower")
    if len(convolutions) == 2:
        causal = _is_causal(first, branch.first_tap)
    elif branch.first_tap != 0:
        raise Refusal("its frames are shifted")

    mask = _mask(total)
    nodes = branch.nodes + (graphs.users(total) if mask else [])
    if not graphs.can_merge(nodes):
        raise Refusal("it changes another tensor in place")
    input_first = operands[0] is residual and kind(residual) != "contiguous"
    in_place = (bool(total.meta["changes"]), bool(mask and nodes[-1].meta["changes"]))
    ending = steps.LayerEnding(input_first, *in_place)
    layer = Layer(
        _origin(x), convolutions, causal, dropout, total, mask, ending, nodes, attention, alpha
    )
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
        and (first.size, first.dilation, layer.causal) == (3, attention.whole.block, False)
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
    convolution = Convolution.of(node)
    x, branch = convolution.input, _Branch([node], -convolution.padding)
    if kind(x) == "pad":
        given = graphs.arguments(x, input=None, pad=None, mode="constant", value=None)
        if given["mode"] != "constant" or given["value"]:
            raise Refusal(f"it has {given['mode']} padding, and not zeros")
        left, right, *others = given["pad"]
        if isinstance(left, Node) or isinstance(right, Node) or min(left, right) < 0 or any(others):
            raise Refusal("its padding is not a fixed number of frames")
        x, branch = given["input"], _Branch([x, node], branch.first_tap - left)
    return x, convolution, branch


def _join(cat: Node) -> tuple[Node, list[Convolution], bool, _Branch]:
    given = graphs.arguments(cat, tensors=None, dim=0)
    starts = []
    for source in given["tensors"]:
        while kind(source) in ("getitem", "narrow", *_COPIES):
            source = source.args[0]
        starts += [_start(source)] if kernel_size(source) > 1 else []
    if len(given["tensors"]) != 2 or len(starts) != 2 or given.get("axis", given["dim"]) % 3 != 1:
        raise Refusal("it joins something other than two dilated convolutions")
    for *_, branch in starts:
        branch.take("cat", "the join")
    (x, causal), other = ((x, _is_causal(c, branch.first_tap)) for x, c, branch in starts)
    if other != (x, causal):
        raise Refusal("its two convolutions differ in their input or their direction")
    nodes = [node for *_, branch in starts for node in branch.nodes[:-1]]
    return x, [convolution for _, convolution, _ in starts], causal, _Branch([*nodes, cat])


def _is_causal(convolution: Convolution, first_tap: int) -> bool:
    reach = (convolution.size - 1) * convolution.dilation
    if first_tap != -reach and (convolution.size % 2 == 0 or 2 * first_tap != -reach):
        raise Refusal("its padding is neither centred nor causal")
    return first_tap == -reach


def _mask(total: Node) -> Any:
    found = graphs.users(total)
    if len(found) != 1 or kind(found[0]) != "mul":
        return None
    others: list[Any] = [arg for arg in found[0].args if arg is not total]
    changes_mask = found[0].meta["changes"] and found[0].args[0] is not total
    if [len(shape(other)) for other in others] != [3] or changes_mask:
        return None
    return None if graphs.takes_gradient(others[0]) else others[0]
