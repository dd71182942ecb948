"""Lets a layer take over the work of its attention child, so that both run as one op.

Tracing into the child again would take far too long, because the released ASFormer slices out each
block in Python. So the child's own probe leaves a summary, and its parents use that.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from dass_kernels.accelerate import graphs
from dass_kernels.accelerate.attention_step import AttentionForm, attend
from dass_kernels.accelerate.graphs import kind, shape
from dass_kernels.accelerate.parts import Convolution, pointwise
from dass_kernels.guards.modules import join
from dass_kernels.guards.refusals import Refusal
from dass_kernels.ops.window_attention import Blocks
from dass_kernels.reference.instance_norm import EPSILON


@dataclass(frozen=True)
class WholeAttention:
    """A module that computes out(relu(attention(query(x), key(x), value(source)))) · mask."""

    # Indices of the module's arguments.
    x: int
    source: int
    mask: int | None
    # The paths of the four convolutions' weights and biases, and of the window mask.
    parameters: tuple[str, ...]
    constants: tuple[str, ...]
    block: int
    blocks: Blocks


@dataclass
class ChildAttention:
    """A parent's call of such a module."""

    node: Node
    whole: WholeAttention
    arguments: list[Any]
    one_video: bool

    @property
    def mask(self) -> Any:
        return None if self.whole.mask is None else self.arguments[self.whole.mask]

    @property
    def memory(self) -> Any:
        """The source of the values, unless that is the source of the queries."""
        source = self.arguments[self.whole.source]
        return None if source is self.arguments[self.whole.x] else source

    def paths(self, names: tuple[str, ...]) -> list[str]:
        return [join(self.node.meta["scope"][-1], name) for name in names]


def whole_attention(graph: Graph, constants: list[str]) -> WholeAttention | None:
    """The summary of a graph whose attention has been replaced, if it holds nothing else."""
    result: Any = graph.output_node().args[0]
    masks = []
    if isinstance(result, Node) and kind(result) == "mul":
        masks = [mask for arg in result.args if (mask := graphs.first_row_of(arg))]
        result = next(arg for arg in result.args if not graphs.first_row_of(arg))
        if not masks:
            return None
    output = pointwise(result) if isinstance(result, Node) else None
    attention: Any = output and kind(output.input) == "relu" and output.input.args[0]
    if output is None or getattr(attention, "target", None) is not attend:
        return None
    *projections, mask, rate, form = attention.args
    block, blocks = form.value.window, form.value.blocks
    if rate != 0 or form.value != AttentionForm(block, blocks=blocks):
        return None
    ops = [node for node in graph.nodes if node.op.startswith("call")]
    if masks != [mask] * (mask is not None) or len(ops) != 6 + 2 * len(masks):
        return None
    if any(kind(node) != "conv1d" for node in projections):
        return None
    try:
        query, key, value = map(Convolution.of, projections)
    except Refusal:
        return None
    parameters: list[Any] = [p for c in (query, key, value) for p in (c.weight, c.bias)]
    parameters += output.weight, output.bias
    if (
        None in parameters
        or not all(c.is_pointwise and c.input.op == "placeholder" for c in (query, key, value))
        or query.input is not key.input
        or {shape(value.input)[1], shape(result)[1]} != {shape(query.input)[1]}
    ):
        return None
    x, source = query.input.meta["argument"], value.input.meta["argument"]
    index = None if mask is None else mask.meta["argument"]
    paths = tuple(str(parameter.target) for parameter in parameters)
    return WholeAttention(x, source, index, paths, tuple(constants), block, blocks)


def attention_after(gated: Node) -> tuple[ChildAttention, float, list[Node]] | None:
    """Matches gated + alpha · attention(instance_norm(gated)), and returns those ops too."""
    norms = [user for user in graphs.users(gated) if _is_instance_norm(user)]
    if len(norms) != 1 or len(graphs.users(gated)) != 2:
        return None
    nodes = [norms[0], graphs.sole_user(norms[0])]
    child: ChildAttention | None = nodes[1].meta.get("attention")
    if child is None or child.arguments[child.whole.x] is not norms[0]:
        return None
    alpha: Any = 1.0
    if kind(user := graphs.sole_user(nodes[-1])) == "mul":
        alpha = next((arg for arg in user.args if arg is not nodes[-1]), None)
        nodes.append(user)
    total = graphs.sole_user(nodes[-1])
    if kind(total) != "add" or total.kwargs or set(total.args) != {gated, nodes[-1]}:
        return None
    is_argument = child.mask is None or child.mask.op == "placeholder"
    if type(alpha) not in (int, float) or not is_argument:
        return None
    return child, float(alpha), [*nodes, total]


def _is_instance_norm(node: Node) -> bool:
    if kind(node) == "instance_norm":
        given = graphs.arguments(
            node, input=None, running_mean=None, running_var=None, weight=None, bias=None,
            use_input_stats=True, momentum=0.1, eps=EPSILON,
        )  # fmt: skip
        tensors = [given[name] for name in ("running_mean", "running_var", "weight", "bias")]
        return not any(tensors) and given["use_input_stats"] and given["eps"] == EPSILON
    norm = node.meta.get("module")
    return (
        type(norm) is nn.InstanceNorm1d
        and node.meta["label"] == "InstanceNorm1d"
        and not (norm.affine or norm.track_running_stats)
        and norm.eps == EPSILON
    )
