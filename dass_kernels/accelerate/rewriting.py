"""Turns a recording into a program: the same function, on the fused ops."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from dass_kernels.accelerate import graphs
from dass_kernels.accelerate.absorbing import WholeAttention, whole_attention
from dass_kernels.accelerate.attention import ATTENTION, Region, fuse_regions
from dass_kernels.accelerate.layers import Layer, find_layers
from dass_kernels.accelerate.parts import fuse_parts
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
    # Each layer's number of channels.
    widths: dict[str, int] = field(default_factory=dict)
    # The largest dilation that no child's probe has covered.
    reach: int = 0
    min_frames: int = 0
    has_dropout: bool = False
    is_only_layers: bool = False


def rewrite(
    recording: Recording, fused_children: Collection[str], attending_children: Collection[str]
) -> Program:
    graph, program = recording.graph, Program()
    graphs.prune(graph)
    program.has_dropout = any(graphs.kind(node) == "dropout" for node in graph.nodes)
    program.regions, refusals = fuse_regions(graph, recording.frames)
    graphs.prune(graph)
    layers, of_convolutions = find_layers(graph)
    called = {_scope(node) for node in graph.nodes if graphs.kind(node) == "module"}
    # In an attention layer the dilated convolution has no residual sum of its own.
    attends = bool(program.regions or called & set(attending_children))
    refusals |= {} if attends else of_convolutions
    program.refused = {_scope(node): refusal for node, refusal in refusals.items()}

    alone = len(layers) + len(program.refused) + len(program.regions) == 1
    for region in program.regions:
        program.fused["" if alone else region.softmax.name] = region.kind
        program.constants += region.constants
        program.masks.update(region.masks)
    if [region.kind for region in program.regions] == [ATTENTION]:
        program.attention = whole_attention(graph, program.constants)
    names = {layer.sum: _name(layer, layers, alone) for layer in layers}
    for layer in layers:
        program.fused[names[layer.sum]] = layer.kind
        program.widths[names[layer.sum]] = graphs.shape(layer.x)[1]
        program.absorbed |= {_scope(node) for node in layer.nodes if graphs.kind(node) == "module"}
        if child := layer.attention:
            program.constants += child.paths(child.whole.constants)
            program.masks.update([child.mask.meta["argument"]] if child.mask else [])
            program.one_video |= child.one_video
        program.min_frames = max(program.min_frames, layer.min_frames)
        if names[layer.sum] not in fused_children:
            program.reach = max(program.reach, *layer.dilations)
    if not (program.fused or called & set(fused_children)):
        return program
    if not program.regions and recording.branches_on_length:
        raise Refusal("its Python code depends on the number of frames")

    runs, ends = fuse_layers(layers)
    program.stacked = {names[layer.sum] for run in runs if len(run) > 1 for layer in run}
    graphs.prune(graph)
    replaced = {region.softmax for region in program.regions}
    replaced |= {convolution.node for layer in layers for convolution in layer.convolutions}
    if replaced & set(graph.nodes):
        raise Refusal("a value from inside a layer is also used outside it")
    parts = ends + fuse_parts(graph, with_dilated=attends)
    calls_children = any(graphs.kind(node) == "module" for node in graph.nodes)
    program.is_only_layers = not (parts or calls_children or program.regions)
    if parts or program.stacked or program.fused.keys() - set(fused_children):
        program.run, program.paths = graphs.compiled(graph)
    return program


def _scope(node: Node) -> str:
    return str(node.meta["scope"][-1])


def _name(layer: Layer, layers: list[Layer], alone: bool) -> str:
    """Its module's path, or where that holds more than the layer, its first convolution's."""
    shares = sum(other.owner == layer.owner for other in layers) > 1
    if shares or (layer.owner == "" and not alone):
        return str(layer.convolutions[0].weight.target).removesuffix(".weight")
    return layer.owner
