"""Turns a recording into a program: the same function, on the fused ops."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from dass_kernels.accelerate import graphs
from dass_kernels.accelerate.attention import Region, fuse_regions
from dass_kernels.accelerate.layers import Layer, find_layers, fuse_layers
from dass_kernels.accelerate.parts import fuse_parts
from dass_kernels.accelerate.recording import Recording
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
    names = {layer.sum: _name(layer, layers, alone) for layer in layers}
    for layer in layers:
        program.fused[names[layer.sum]] = layer.kind
        program.min_frames = max(program.min_frames, layer.min_frames)
        if names[layer.sum] not in fused_children:
            program.reach = max(program.reach, *layer.dilations)
    if not (program.fused or called & set(fused_children)):
        return program
    if not program.regions and recording.branches_on_length:
        raise Refusal("its Python code depends on the number of frames")

    runs = fuse_layers(layers)
    program.stacked = {names[layer.sum] for run in runs if len(run) > 1 for layer in run}
    graphs.prune(graph)
    replaced = {region.softmax for region in program.regions}
    replaced |= {convolution.node for layer in layers for convolution in layer.convolutions}
    if replaced & set(graph.nodes):
        raise Refusal("a value from inside a layer is also used outside it")
    parts = fuse_parts(graph, with_dilated=attends)
    program.is_only_layers = not (parts or called or program.regions)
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
