"""Finds ASFormer's attention and LTAM in a graph.

Hosts cut their windows in too many ways to match op by op. So the ops around a softmax are treated
as one region, and the region's recorded result is compared with the kernel's. The region may only
move values and do smooth arithmetic on them, so agreement on random inputs implies agreement on
all.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from dass_kernels.accelerate import graphs, steps
from dass_kernels.accelerate.errors import NeedsFrames, at
from dass_kernels.accelerate.graphs import kind, label, shape, value
from dass_kernels.accelerate.parts import Convolution, kernel_size
from dass_kernels.guards.refusals import Refusal
from dass_kernels.ops.ltam import Scale, ltam

ATTENTION, LTAM = "block attention", "LTAM"
_UNFOLDS = {"unfold", "im2col", "as_strided"}
_SMOOTH = {
    *graphs.MOVES,
    *_UNFOLDS,
    *("cat", "stack", "pad", "repeat", "repeat_interleave", "expand", "expand_as", "setitem"),
    *("zeros", "ones", "zeros_like", "ones_like", "new_zeros", "new_ones", "full", "new_full"),
    *("bmm", "baddbmm", "matmul", "mm", "mv", "einsum", "sum", "mean", "softmax", "log"),
    *("tile", "broadcast_to", "index_select", "gather", "roll", "flip", "select", "copy"),
    *("tensordot", "addmm", "where", "masked_fill", "multiply", "divide", "rsub"),
    *("add", "sub", "mul", "div", "truediv", "true_divide"),
}
_TOLERANCE = 1e-4


@dataclass
class Region:
    kind: str
    softmax: Node
    # The size of the block or window, in frames.
    size: int
    # The names of tensors whose values the kernel assumes, and the indices of mask arguments, which
    # get no gradient from the kernel.
    constants: list[str] = field(default_factory=list)
    masks: list[int] = field(default_factory=list)
    # The names of the query and key weights.
    score_weights: list[str] = field(default_factory=list)


def fuse_regions(graph: Graph, frames: int) -> tuple[list[Region], dict[Node, Refusal]]:
    """Replaces each attention region. Returns those, and the reason for each one left unfused."""
    regions, refusals = [], {}
    for node in [node for node in graph.nodes if kind(node) == "softmax"]:
        inside, frontier = graphs.ancestors(node, lambda n: kind(n) in ("conv1d", "module"))
        try:
            if sum(kernel_size(source) == 1 for source in frontier) == 2 and _is_over_keys(
                node, frames
            ):
                regions.append(_fuse_attention(node, frontier, frames))
            elif any(kind(n) in _UNFOLDS for n in inside):
                regions.append(_fuse_ltam(node, frames))
        except Refusal as refusal:
            refusals[node] = at(node, refusal)
    return regions, refusals


def _count_keys(softmax: Node) -> int:
    dim = graphs.arguments(softmax, input=None, dim=None)["dim"]
    # Without a `dim`, use torch's implicit choice.
    return shape(softmax)[int(len(shape(softmax)) not in (1, 3)) if dim is None else dim]


def _is_over_keys(softmax: Node, frames: int) -> bool:
    """False for a softmax over classes, whose result has the shape of a video."""
    return shape(softmax)[::2] != (1, frames) or _count_keys(softmax) == frames


def _fuse_attention(softmax: Node, sources: list[Node], frames: int) -> Region:
    block = max(1, _count_keys(softmax) // 2)
    if _count_keys(softmax) != 1 and _count_keys(softmax) % 4:
        raise Refusal("its attention is not over ASFormer's blocks")
    if frames < 3 * block // 2 + 2:
        raise NeedsFrames(3 * block // 2 + 2)
    relu, output, end = _tail(softmax, frames)
    inside, frontier = graphs.ancestors(end, lambda n: kind(n) == "conv1d" and n is not output.node)
    inputs = [node for node in frontier if node.op != "get_attr"]
    _check_smooth([n for n in graphs.dependents(inside, inputs) if n not in (relu, output.node)])
    pair = [node for node in sources if kind(node) == "conv1d"]
    values = [node for node in frontier if kind(node) == "conv1d" and node not in pair]
    masks = [node for node in frontier if node.op == "placeholder"]
    constants = [
        n for n in frontier if n.op == "get_attr" and n not in (output.weight, output.bias)
    ]
    if len(values) != 1 or len(masks) > 1 or any(map(graphs.takes_gradient, masks + constants)):
        raise Refusal("its attention has inputs other than queries, keys, values and a mask")

    mask = masks[0] if masks else None
    for (q, k), blocks in itertools.product((pair, pair[::-1]), ("released", "corrected")):
        args: list[Any] = [q, k, values[0], mask, block, blocks]
        try:
            attended = steps.block_attention(*map(_concrete, args))
        except ValueError:
            continue
        if _close(F.conv1d(attended, value(output.weight), _concrete(output.bias)), value(end)):
            with end.graph.inserting_before(end):
                fused = end.graph.call_function(steps.block_attention, tuple(args))
            graphs.replace(end, steps.convolution, fused, output.weight, output.bias, 0.0)
            return Region(
                ATTENTION,
                softmax,
                block,
                [str(node.target) for node in constants],
                [node.meta["argument"] for node in masks],
                [str(Convolution.of(node).weight.target) for node in pair],
            )
    raise Refusal("its attention has neither of ASFormer's two window masks")


def _tail(softmax: Node, frames: int) -> tuple[Node, Convolution, Node]:
    """The ReLU after the attention, the output 1×1, and the last reshape into a video."""
    node = graphs.sole_user(softmax)
    while kind(node) in _SMOOTH:
        node = graphs.sole_user(node)
    if kind(node) != "relu":
        raise at(node, Refusal(f"its attention has {label(node)} in place of ReLU"))
    relu, node = node, graphs.sole_user(node)
    while kind(node) in graphs.MOVES:
        node = graphs.sole_user(node)
    if kernel_size(node) != 1:
        raise Refusal(f"its attention has {label(node)} in place of a 1×1 convolution")
    output, chain = Convolution.of(node), [node]
    while [kind(user) in graphs.MOVES for user in graphs.users(chain[-1])] == [True]:
        chain.append(graphs.sole_user(chain[-1]))
    ends = [node for node in chain if shape(node) == (1, shape(output.weight)[0], frames)]
    if not ends:
        raise Refusal("its attention does not end as (videos, channels, frames)")
    return relu, output, ends[-1]


def _fuse_ltam(softmax: Node, frames: int) -> Region:
    window = value(softmax).numel()
    if window % 2 == 0 or _count_keys(softmax) != window:
        raise Refusal("its local attention does not have one weight for each lag")
    if frames <= window:
        raise NeedsFrames(window + 1)
    if value(softmax).max() > 0.99:
        raise Refusal("its softmax saturates on the test input, so it cannot be verified")
    inside, frontier = graphs.ancestors(softmax, lambda node: kind(node) in ("conv1d", "module"))
    videos = [node for node in inside + frontier if shape(node)[::2] == (1, frames)]
    for x in sorted((node for node in videos if len(shape(node)) == 3), key=shape):
        scale = _scale(value(x), value(softmax.all_input_nodes[0]).flatten())
        if scale is None:
            continue
        expected = ltam(value(x), window, scale=scale)
        for end in (node for node in softmax.graph.nodes if node > softmax):
            if shape(end) == shape(x) and _close(expected, value(end)):
                inside, frontier = graphs.ancestors(end, {x}.__contains__)
                if frontier == [x]:
                    _check_smooth(graphs.dependents(inside, [x]))
                    graphs.replace(end, ltam, x, window).kwargs = {"scale": scale}
                    return Region(LTAM, softmax, window)
    raise Refusal("its local attention is not LTAM")


def _scale(x: Tensor, scores: Tensor) -> Scale:
    """The factor that turns the autocorrelation of `x` into `scores`, or None if there is none."""
    radius, x, scores = len(scores) // 2, x.double(), scores.double()
    padded = F.pad(x, (radius, radius))
    sums = torch.stack(
        [(x * shifted).sum() for shifted in padded.unfold(2, x.shape[2], 1).unbind(2)]
    )
    scale = float(scores @ sums / (sums @ sums))
    if not _close(scale * sums, scores):
        return None
    return "mean" if abs(scale * x.numel() - 1) < 1e-5 else scale


def _check_smooth(nodes: list[Node]) -> None:
    for node in nodes:
        if kind(node) not in _SMOOTH:
            raise at(node, Refusal(f"its attention has {label(node)}"))


def _concrete(argument: Any) -> Any:
    return value(argument) if isinstance(argument, Node) else argument


def _close(actual: Tensor, expected: Tensor) -> bool:
    error = torch.dist(actual, expected, torch.inf)
    return bool(error <= _TOLERANCE * expected.abs().max())
