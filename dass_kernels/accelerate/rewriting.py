"""Turns a recording into a program: the same function, on the fused ops."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from dass_kernels.accelerate import graphs
from dass_kernels.accelerate.absorbing import WholeAttention, whole_attention
from dass_kernels.accelerate.attention import BLOCK_ATTENTION, Region, fuse_regions
from dass_kernels.accelerate.blocks import BLOCK, fuse_blocks
from dass_kernels.accelerate.layers import Layer, find_layers, min_frames
from dass_kernels.accelerate.layouts import choose_layouts
from dass_kernels.accelerate.parts import Convolution, ungroup
from dass_kernels.accelerate.recording import Recording
from dass_kernels.accelerate.stacking import fuse_layers
from dass_kernels.guards.refusals import Refusal


@dataclass
class Program:
    """A rewritten `forward`. Paths are relative to its module, whose own path is ""."""

    # A function of (module, its attributes at `paths`, *arguments), or None if nothing is gained.
    run: Callable[..., Any] | None = None
    paths: list[str] = field(default_factory=list)
    # The kind of each layer, and the layers that share one op with others.
    fused: dict[str, str] = field(default_factory=dict)
    stacked: set[str] = field(default_factory=set)
    refused: dict[str, Refusal] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    # Set if the module is ASFormer's attention and nothing else.
    attention: WholeAttention | None = None
    # The children whose work the steps have taken over, the tensors whose values the kernels
    # assume, and the indices of the mask arguments, which get no gradient.
    absorbed: set[str] = field(default_factory=set)
    constants: list[str] = field(default_factory=list)
    masks: set[int] = field(default_factory=set)
    one_video: bool = False
    # Each layer's number of channels, and the temporal convolutions that are fused.
    widths: dict[str, int] = field(default_factory=dict)
    convolutions: set[str] = field(default_factory=set)
    # The children whose code the program has taken in.
    inlined: set[str] = field(default_factory=set)
    # The largest dilation that no child's probe has covered.
    reach: int = 0
    min_frames: int = 0
    has_dropout: bool = False
    has_norm: bool = False
    is_only_layers: bool = False


def rewrite(
    recording: Recording, fused_children: Collection[str], computed: Collection[str]
) -> Program:
    """`computed` has the paths of the weights that the host computes on each call."""
    graph, program = recording.graph, Program()
    graphs.prune(graph)
    program.has_dropout = any("dropout" in graphs.label(node).lower() for node in graph.nodes)
    program.regions, refusals = fuse_regions(graph, recording.frames, recording.largest_number)
    graphs.prune(graph)
    recording.check_replaced(bool(program.regions), next(iter(refusals.values()), None))
    for region in program.regions:
        program.constants += region.constants
        program.masks.update(region.masks)
    if [region.kind for region in program.regions] == [BLOCK_ATTENTION] and not computed:
        program.attention = whole_attention(graph, program.constants)
    called = {_scope(node) for node in graph.nodes if graphs.kind(node) == "module"}

    ungroup(graph)
    layers = find_layers(graph)
    runs, ends = fuse_layers(layers)
    graphs.prune(graph)
    replaced = {region.softmax for region in program.regions}
    replaced |= {convolution.node for layer in layers for convolution in layer.convolutions}
    if replaced & set(graph.nodes):
        raise Refusal("a value from inside a layer is also used outside it")
    blocks = fuse_blocks(graph)
    program.refused = {_scope(node): why for node, why in (refusals | blocks.refused).items()}
    program.has_norm = blocks.has_norm
    program.absorbed |= set(map(_scope, blocks.absorbed))

    alone = len(layers) + len(blocks.temporal) + len(program.refused) + len(program.regions) == 1
    for region in program.regions:
        name = region.scope if region.form else region.softmax.name
        program.fused["" if alone else name] = region.kind
    for run in runs:
        for layer in run:
            name = _name(layer, layers, alone)
            _add(program, name, layer.kind, layer.convolutions[:-1], fused_children)
            program.min_frames = max(program.min_frames, layer.min_frames)
            program.stacked.update([name] * (len(run) > 1))
            _absorb(program, layer)
    for convolution in blocks.temporal:
        _add(program, convolution.path, BLOCK, [convolution], fused_children)
        program.min_frames = max(program.min_frames, min_frames(program.widths[convolution.path]))
    if not (program.fused or called & set(fused_children)):
        return program
    if not program.regions and recording.branches_on_length:
        raise Refusal("its Python code depends on the number of frames")

    calls_children = any(graphs.kind(node) == "module" for node in graph.nodes)
    program.inlined = recording.traced | program.absorbed
    has_parts = bool(ends or (blocks.pointwise and not blocks.temporal))
    program.is_only_layers = not (has_parts or calls_children or program.regions)
    if (
        has_parts
        or blocks.tails
        or program.stacked
        or blocks.temporal
        or program.fused.keys() - set(fused_children)
    ):
        choose_layouts(graph)
        program.run, program.paths = graphs.compiled(graph, computed)
    return program


def _add(
    program: Program,
    name: str,
    kind: str,
    convolutions: list[Convolution],
    fused_children: Collection[str],
) -> None:
    program.fused.setdefault(name, kind)
    program.widths[name] = min(graphs.shape(convolutions[0].weight)[:2])
    program.convolutions.update(convolution.path for convolution in convolutions)
    if not any(f"{name}.".startswith(f"{child}.") for child in fused_children):
        program.reach = max(program.reach, *(convolution.dilation for convolution in convolutions))


def _absorb(program: Program, layer: Layer) -> None:
    program.absorbed |= {_scope(node) for node in layer.nodes if graphs.kind(node) == "module"}
    if child := layer.attention:
        program.constants += child.paths(child.whole.constants)
        program.masks.update([child.mask.meta["argument"]] if child.mask else [])
        program.one_video |= child.one_video


def _scope(node: Node) -> str:
    return str(node.meta["scope"][-1])


def _name(layer: Layer, layers: list[Layer], alone: bool) -> str:
    """Its module's path, or where that holds more than the layer, its first convolution's."""
    shares = sum(other.owner == layer.owner for other in layers) > 1
    if shares or (layer.owner == "" and not alone):
        return layer.convolutions[0].path
    return layer.owner
