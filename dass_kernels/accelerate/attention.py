"""Finds attention over a window, and LTAM, in a graph.

Hosts cut their windows in too many ways to match op by op. So the ops around a softmax are treated
as one region (`regions`), whose result is compared with the kernel's (`windows`).
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from dass_kernels import layout
from dass_kernels.accelerate import graphs, parts, regions
from dass_kernels.accelerate.attention_step import AttentionForm, attend
from dass_kernels.accelerate.errors import NeedsFrames, at
from dass_kernels.accelerate.graphs import kind, shape, value
from dass_kernels.accelerate.regions import Attending, Source, is_close, projection_of
from dass_kernels.accelerate.windows import activation_call, count_keys, find_form
from dass_kernels.guards.refusals import Refusal
from dass_kernels.ops.ltam import Scale, ltam
from dass_kernels.torch_internals import storage_id

BLOCK_ATTENTION, WINDOW_ATTENTION, LTAM = "block attention", "window attention", "LTAM"


@dataclass
class Region:
    kind: str
    softmax: Node
    # The number of frames after which the blocks or classes repeat, or LTAM's window.
    size: int
    form: AttentionForm | None = None
    # The names of tensors whose values the kernel assumes, and the indices of mask arguments, which
    # get no gradient from the kernel.
    constants: list[str] = field(default_factory=list)
    masks: list[int] = field(default_factory=list)
    # The names of the query and key weights.
    score_weights: list[str] = field(default_factory=list)
    # Whether the step drops other elements than the host's ops would from the same random numbers.
    moves_dropout: bool = False
    limits: set[int] = field(default_factory=set)
    # The path of the module that computes the scores.
    scope: str = ""


def fuse_regions(
    graph: Graph, frames: int, largest: int
) -> tuple[list[Region], dict[Node, Refusal]]:
    """Replaces each attention region. Returns those, and the reason for each one left unfused.

    `largest` is the largest number in the host's code.
    """
    found, refusals, done = [], {}, set[Node]()
    for node in [node for node in graph.nodes if kind(node) == "softmax"]:
        if node in done:
            continue
        for source in regions.cone(node, regions.is_boundary)[1]:
            _part(source)
        inside, frontier = regions.cone(node, regions.is_boundary)
        pair = [source for source in frontier if projection_of(source)]
        try:
            if len(pair) == 2 and _multiplies(inside, pair):
                region = Attending.around(node, pair, frames)
                done.update(region.nodes)
                found.append(_fuse_attention(region, *find_form(region, largest)))
            elif any(kind(n) in regions.UNFOLDS for n in inside):
                found.append(_fuse_ltam(node, frames))
        except Refusal as refusal:
            refusals[node] = at(node, refusal)
    return found, refusals


def _part(joint: Node) -> None:
    """Rewrites one projection that is cut into queries, keys and values as one for each."""
    users, given = graphs.users(joint), projection_of(joint)
    if given is None or [kind(user) in ("chunk", "split") for user in users] != [True]:
        return
    axis, pieces = 1 if kind(joint) == "conv1d" else -1, list(users[0].users)
    widths = [shape(piece)[axis] for piece in pieces]
    if (
        sum(widths) != shape(joint)[axis]
        or len(pieces) < 2
        or not graphs.can_merge([joint, *pieces])
    ):
        return
    for index, piece in enumerate(pieces):
        start, rows = sum(widths[:index]), []
        with joint.graph.inserting_before(piece):
            for whole in filter(None, given[1:]):
                rows.append(
                    joint.graph.call_function(torch.narrow, (whole, 0, start, widths[index]))
                )
                own = value(whole).narrow(0, start, widths[index])
                rows[-1].meta = whole.meta | {"value": own}
        piece.target, piece.args = F.conv1d if axis == 1 else F.linear, (given[0], *rows)
        piece.meta = joint.meta | piece.meta | {"storage": id(piece)}


def _multiplies(nodes: list[Node], pair: list[Node]) -> bool:
    """Whether the two meet in a product, as queries and keys do, and not in a sum."""
    first, second = (regions.reached(nodes, [source]) for source in pair)
    return bool(first & second) and kind(min(first & second)) in regions.PRODUCTS


def _fuse_attention(region: Attending, form: AttentionForm, sources: list[Source]) -> Region:
    """Leaves the 1×1s, activations and dropout around the attention as plain ops on videos."""
    end, frames = region.end, region.frames
    is_last = layout.is_channels_last(regions.as_video(end.meta["tensor"], frames))

    def add(like: Node, function: Any, *args: Any, result: Any = None, **kwargs: Any) -> Node:
        with end.graph.inserting_before(end):
            node = end.graph.call_function(function, args, kwargs)
        result = function(*map_arg(args, value), **kwargs) if result is None else result
        if regions.is_video(like, frames) or like in region.tail or function is attend:
            result = layout.arrange(result, is_last) if result.shape[2] == frames else result
        node.meta = {"scope": like.meta["scope"], "line": like.meta["line"], "changes": set()}
        node.meta |= {"value": result, "tensor": result.detach().requires_grad_()}
        node.meta["storage"] = storage_id(result)
        return node

    def apply(node: Node, video: Node) -> Node:
        if (given := projection_of(node)) is not None:
            _, weight, bias = given
            weight = weight if len(shape(weight)) == 3 else add(node, torch.unsqueeze, weight, 2)
            return add(node, F.conv1d, video, weight, bias)
        if kind(node) != "dropout":
            function, args, kwargs = activation_call(node)
            return add(node, function, video, *args, **kwargs)
        dropout = add(node, torch.clone, video)
        dropout.op, dropout.target, dropout.kwargs = node.op, node.target, node.kwargs
        dropout.args = (video, *node.args[1:])
        dropout.meta |= {key: node.meta[key] for key in ("label", "module") if key in node.meta}
        return dropout

    def projected(source: Source) -> Node:
        video = source.video
        video = video if shape(video)[2] == frames else add(end, torch.transpose, video, 1, 2)
        return video if source.video is source.projection else apply(source.projection, video)

    q, k, v = map(projected, sources)
    rate = parts.rate_of(region.dropout) if region.dropout else 0.0
    mask = None if region.mask is None else value(region.mask)
    result = attend(value(q), value(k), value(v), mask, 0.0, form)
    y = add(end, attend, q, k, v, region.mask, rate, graphs.Constant(form), result=result)
    for node in region.tail:
        y = apply(node, y)
    if kind(y) != "conv1d" and _may_change(end):
        # Backward needs the result of attention or of an activation as it is.
        y = add(end, torch.clone, y)
    y.meta["storage"] = end.meta["storage"]
    if shape(end)[2] != frames:
        y = add(end, torch.transpose, y, 1, 2)
        y.meta["storage"] = end.meta["storage"]
    end.replace_all_uses_with(y)
    return Region(
        BLOCK_ATTENTION if form.blocks else WINDOW_ATTENTION,
        region.softmax,
        (form.window or 1) * (1 if form.window == 1 else form.dilation),
        form,
        [str(node.target) for node in region.constants],
        [region.mask.meta["argument"]] if region.mask else [],
        [str(source.weight.target) for source in sources[:2] if source.weight.op == "get_attr"],
        bool(region.dropout) or any(kind(node) == "dropout" for node in region.tail),
        region.limits(),
        region.softmax.all_input_nodes[0].meta["scope"][-1],
    )


def _may_change(end: Node) -> bool:
    """Whether later code changes the result in place, or code that was not recorded gets it."""
    storage = end.meta["storage"]
    return any(
        node.meta.get("in_place")
        or storage in node.meta.get("changes", ())
        or kind(node) in ("output", "module")
        for node in end.graph.nodes
        if node > end and any(each.meta.get("storage") == storage for each in node.all_input_nodes)
    )


def _fuse_ltam(softmax: Node, frames: int) -> Region:
    window = value(softmax).numel()
    if window % 2 == 0 or count_keys(softmax) != window:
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
            if shape(end) == shape(x) and is_close(expected, value(end)):
                inside, frontier = graphs.ancestors(end, {x}.__contains__)
                if frontier == [x]:
                    regions.check_smooth(graphs.dependents(inside, [x]))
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
    if not is_close(scale * sums, scores):
        return None
    return "mean" if abs(scale * x.numel() - 1) < 1e-5 else scale
