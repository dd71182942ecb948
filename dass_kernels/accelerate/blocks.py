"""Fuses what belongs to no whole layer, as blocks: post(residual + dropout(act(norm(conv(x))))).

A block starts at a convolution, or else at a norm or dropout. It takes the ops that follow for as
long as they come in that order, and nothing else reads their results.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from dass_kernels.accelerate import graphs, parts, steps
from dass_kernels.accelerate.errors import at
from dass_kernels.accelerate.graphs import kind, shape, value
from dass_kernels.accelerate.layers import MIN_CHANNELS, mask_after
from dass_kernels.accelerate.parts import Convolution
from dass_kernels.guards.refusals import Refusal
from dass_kernels.ops.conv_block import Norm
from dass_kernels.reference.activation import Activation

BLOCK = "conv block"
_TRANSPOSES = ("permute", "transpose", "mT", "movedim", "swapaxes", *graphs.COPIES)
_GATE_OPS = ("chunk", "split", "getitem", "narrow", "tanh", "sigmoid", "mul", *graphs.COPIES)
_CHANNEL_DROPOUTS = (nn.Dropout1d, nn.Dropout2d)
_CHANNEL_NORMS = (nn.BatchNorm1d, nn.InstanceNorm1d)
_MAX_REGION = 8


@dataclass
class _Chain:
    """The ops of a block so far. `end` has its latest value."""

    x: Node
    nodes: list[Node] = field(default_factory=list)
    convolution: Convolution | None = None
    padding: tuple[int, int] = (0, 0)
    padding_mode: str = "zeros"
    norm: Any = None
    activation: Activation | str | None = None
    dropout: Node | None = None
    residual: Node | None = None
    post: Any = None
    mask: Node | None = None
    sum_in_place: bool = False
    # Without a convolution, the op that the block starts with. Other ops may read `x` too.
    first: Node | None = None

    @property
    def end(self) -> Node:
        return self.nodes[-1] if self.nodes else self.x

    def following(self) -> list[Node]:
        """The one op that reads the latest value, after any copies of it, or nothing."""
        if not self.nodes:
            return [self.first] if self.first else []
        return _following(self.end, graphs.COPIES)

    def take(self, nodes: list[Node] | None) -> bool:
        """Adds the nodes, unless another op changes a tensor in place between them and the rest."""
        if not nodes or not graphs.can_merge([*self.nodes, *nodes]):
            return False
        if not self.nodes and any(map(parts.changes_input, nodes)):
            return False
        self.nodes += nodes
        return True


def _following(node: Node, skipped: Collection[str]) -> list[Node]:
    found: list[Node] = []
    while len(node.users) == 1:
        found.append(node := next(iter(node.users)))
        if kind(node) not in skipped:
            return [] if node.op == "output" else found
    return []


@dataclass
class Blocks:
    """What `fuse_blocks` did."""

    # The blocks that have a temporal convolution, and how many have a 1×1 or no convolution.
    temporal: list[Convolution] = field(default_factory=list)
    pointwise: int = 0
    tails: int = 0
    refused: dict[Node, Refusal] = field(default_factory=dict)
    absorbed: list[Node] = field(default_factory=list)
    has_norm: bool = False


def fuse_blocks(graph: Graph) -> Blocks:
    found = Blocks()
    for node in [node for node in graph.nodes if parts.kernel_size(node)]:
        try:
            chain = _start(node)
        except Refusal as refusal:
            found.refused |= {node: at(node, refusal)} if parts.kernel_size(node) > 1 else {}
            continue
        assert chain.convolution is not None
        x, rate = parts.with_dropout(chain.convolution)
        if x is not chain.convolution.input:
            # This op never stores the dropped input, which may be very wide.
            weights = chain.convolution.weight, chain.convolution.bias
            _replace(chain, found, steps.convolution, x, *weights, rate)
            graph.erase_node(chain.convolution.input)
        else:
            _fuse(_extended(chain), found)
    for node in list(graph.nodes):
        source: Any = node.args[0] if node.args else None
        if node.users and len(shape(source)) == 3 and "changes" in node.meta:
            chain = _extended(_Chain(source, first=node))
            if chain.dropout or chain.norm or isinstance(chain.post, Node):
                _fuse(chain, found)
    graphs.prune(graph)
    return found


def _start(node: Node) -> _Chain:
    convolution = Convolution.of(node, any_weights=True)
    if convolution.size > 1 and max(shape(convolution.weight)[:2]) < MIN_CHANNELS:
        raise Refusal(f"with fewer than {MIN_CHANNELS} channels it would get slower")
    own = convolution.padding, convolution.right_padding
    chain = _Chain(convolution.input, [node], convolution, own)
    if (padding := parts.padding_before(convolution)) and graphs.can_merge([chain.x, node]):
        x, left, right, mode = padding
        if mode == "zeros" or (mode == "replicate" and own == (0, 0)):
            chain.x, chain.padding, chain.padding_mode = x, (own[0] + left, own[1] + right), mode
    return chain


def _extended(chain: _Chain) -> _Chain:
    _take_crop(chain)
    chain.norm = _take_norm(chain)
    _take_dropout_before_relu(chain)
    chain.activation = chain.activation or _take_activation(chain) or _take_gate(chain)
    if not (chain.norm or chain.dropout):
        _take_crop(chain)
    if not chain.dropout and _is_dropout(nodes := chain.following()) and chain.take(nodes):
        chain.dropout = nodes[-1]
    if chain.nodes:
        _take_sum(chain)
        chain.post = _take_activation(chain) or _take_norm(chain) or _take_max_norm(chain)
        _take_mask(chain)
    return chain


def _take_crop(chain: _Chain) -> None:
    """A crop back to the input's length. Any other may depend on that length."""
    nodes = chain.following()
    if chain.convolution is None or not nodes or shape(nodes[-1])[2:] != shape(chain.x)[2:]:
        return
    start = parts.crop_of(nodes[-1], [chain.end, *nodes][-2])
    if start is not None and chain.take(nodes):
        left = chain.padding[0] - start
        chain.padding = left, chain.convolution.reach - left


def _take_activation(chain: _Chain) -> Activation | None:
    nodes = chain.following()
    activation = parts.activation_of(nodes[-1]) if nodes else None
    return activation if activation and chain.take(nodes) else None


def _is_dropout(nodes: list[Node]) -> bool:
    return bool(nodes and nodes[-1].args) and (
        kind(nodes[-1]) == "dropout" or drops_channels(nodes[-1])
    )


def drops_channels(node: Node) -> bool:
    """On three axes, `Dropout2d` drops whole channels too."""
    return kind(node) in ("dropout1d", "dropout2d") or _is_call_of(node, _CHANNEL_DROPOUTS)


def _is_call_of(node: Node, kinds: Collection[type]) -> bool:
    """A hooked module has another label."""
    own = type(node.meta.get("module"))
    return own in kinds and node.meta["label"] == own.__name__ and len(node.args) == 1


def _take_dropout_before_relu(chain: _Chain) -> None:
    """A ReLU, leaky or not, gives the same before and after a factor that is not negative."""
    nodes = chain.following()
    after = _following(nodes[-1], graphs.COPIES) if _is_dropout(nodes) else []
    activation = parts.activation_of(after[-1]) if after else None
    if activation and activation.name in ("relu", "leaky_relu") and chain.take(nodes + after):
        chain.dropout, chain.activation = nodes[-1], activation


def _take_norm(chain: _Chain) -> Node | None:
    """Returns a node that gives the norm as `conv_block` takes it."""
    if not (nodes := chain.following()):
        return None
    if kind(nodes[-1]) in _TRANSPOSES:
        nodes += _following(nodes[-1], _TRANSPOSES)
        node, wanted = nodes[-1], shape(chain.end)
        is_norm = _is_call_of(node, [nn.LayerNorm]) or kind(node) == "layer_norm"
        if not is_norm or shape(node)[-1:] != wanted[1:2] or wanted[1] in (1, wanted[2]):
            return None
        while shape(nodes[-1]) != wanted and len(nodes[-1].users) == 1:
            nodes.append(next(iter(nodes[-1].users)))
            if kind(nodes[-1]) not in _TRANSPOSES:
                return None
        if shape(nodes[-1]) != wanted:
            return None
    elif not (kind(node := nodes[-1]) == "instance_norm" or _is_call_of(node, _CHANNEL_NORMS)):
        return None
    arguments = _norm_arguments(node)
    if arguments is None or not chain.take(nodes):
        return None
    with node.graph.inserting_before(node):
        if not arguments:
            return node.graph.create_node("get_attr", node.meta["scope"][-1])
        return node.graph.call_function(_norm, arguments)


def _norm_arguments(node: Node) -> tuple[Any, ...] | None:
    """The kind, weight, bias and eps of a functional norm. A module is passed whole instead."""
    if (module := node.meta.get("module")) is not None:
        return () if len(getattr(module, "normalized_shape", [0])) == 1 else None
    if kind(node) == "layer_norm":
        given = graphs.arguments(
            node, input=None, normalized_shape=(), weight=None, bias=None, eps=1e-5
        )
        is_plain = len(given["normalized_shape"]) == 1
    else:
        given = graphs.arguments(
            node, input=None, running_mean=None, running_var=None, weight=None, bias=None,
            use_input_stats=True, momentum=0.1, eps=1e-5,
        )  # fmt: skip
        is_plain = given["use_input_stats"] and not (given["running_mean"] or given["running_var"])
    name = kind(node).removesuffix("_norm")
    return (name, given["weight"], given["bias"], given["eps"]) if is_plain else None


def _norm(name: Any, weight: Any, bias: Any, eps: float) -> Norm:
    return Norm(name, weight, bias, eps=eps)


def _region(start: Node, kinds: Collection[str]) -> list[Node]:
    """The ops up to the first that has all of `start`'s readers behind it, if they read no more."""
    inside: list[Node] = []
    pending = set(start.users)
    while pending and len(inside) < _MAX_REGION:
        pending.remove(node := min(pending))
        if kind(node) not in kinds or not set(node.all_input_nodes) <= {start, *inside}:
            break
        inside.append(node)
        if not pending and kind(node) in ("mul", "div"):
            return inside
        pending |= set(node.users)
    return []


def _take_gate(chain: _Chain) -> Activation | str | None:
    """A gate, or SiLU written out. These are smooth, so one random input identifies them."""
    if not chain.nodes:
        return None
    nodes, z = chain.following(), value(chain.end)
    if not nodes or kind(nodes[-1]) != "glu":
        nodes = _region(chain.end, _GATE_OPS)
    forms: dict[Activation | str, torch.Tensor] = {Activation("silu"): z * z.sigmoid()}
    if z.shape[1] % 2 == 0:
        a, b = z.chunk(2, 1)
        forms |= {"glu": a * b.sigmoid(), "gated_tanh": a.tanh() * b.sigmoid()}
    for form, expected in forms.items():
        if nodes and _equals(nodes[-1], expected) and chain.take(nodes):
            return form
    return None


def _take_max_norm(chain: _Chain) -> Node | None:
    """ED-TCN's z / (max over channels of z + eps)."""
    z, nodes = chain.end, _region(chain.end, ("max", "getitem", "add", "div"))
    if [kind(node) for node in nodes] != ["max", "getitem", "add", "div"]:
        return None
    peak, total, result = nodes[1:]
    eps: Any = next(arg for arg in (*total.args, None) if arg is not peak)
    if type(eps) is not float or total.kwargs or result.kwargs or result.args != (z, total):
        return None
    if not (_equals(peak, value(z).amax(1, keepdim=True)) and chain.take(nodes)):
        return None
    with result.graph.inserting_before(result):
        return result.graph.call_function(_norm, ("max", None, None, eps))


def _equals(node: Node, expected: torch.Tensor) -> bool:
    return shape(node) == expected.shape and torch.allclose(value(node), expected, 1e-5, 1e-6)


def _take_sum(chain: _Chain) -> None:
    nodes = chain.following()
    if not nodes or kind(total := nodes[-1]) != "add" or total.kwargs or len(total.args) != 2:
        return
    branch = [chain.end, *nodes][-2]
    other: Any = next((arg for arg in total.args if arg is not branch), None)
    changes_other = total.meta["changes"] and total.args[0] is other
    if shape(other) == shape(branch) and not changes_other and chain.take(nodes):
        chain.residual, chain.sum_in_place = other, bool(total.meta["changes"])


def _take_mask(chain: _Chain) -> None:
    """After a bare convolution, torch's own product is as fast."""
    mask, nodes = mask_after(chain.end), list(chain.end.users)
    has_tail = chain.norm or chain.activation or chain.dropout or chain.residual or chain.post
    if mask and has_tail and len(nodes) == 1 and not nodes[0].meta["changes"] and chain.take(nodes):
        chain.mask = mask


def _fuse(chain: _Chain, found: Blocks) -> None:
    convolution, dropout = chain.convolution, chain.dropout
    form = steps.BlockForm(
        1 if convolution is None else convolution.dilation,
        chain.padding,
        chain.padding_mode,
        chain.activation,
        dropout is not None and drops_channels(dropout),
        chain.post if isinstance(chain.post, Activation) else None,
        chain.sum_in_place,
    )
    weights = (None, None) if convolution is None else (convolution.weight, convolution.bias)
    post = chain.post if isinstance(chain.post, Node) else None
    rest = (
        chain.norm,
        parts.rate_of(dropout) if dropout else 0.0,
        chain.residual,
        post,
        chain.mask,
    )
    step = _replace(chain, found, steps.block, chain.x, *weights, *rest, graphs.Constant(form))
    step.meta["keeps_layout"] = convolution is None
    found.has_norm |= bool(chain.norm or post)


def _replace(chain: _Chain, found: Blocks, *call: Any) -> Node:
    step = graphs.replace(chain.end, *call)
    found.absorbed += [node for node in chain.nodes if kind(node) == "module"]
    if chain.convolution is None:
        found.tails += 1
    elif chain.convolution.size == 1:
        found.pointwise += 1
    else:
        found.temporal.append(chain.convolution)
    for node in reversed(chain.nodes):
        node.graph.erase_node(node)
    return step
