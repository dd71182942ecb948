"""Joins consecutive layers, and the 1×1 convolutions at their two ends, into one step."""

from typing import Any

from torch.fx import Node

from dass_kernels.accelerate import graphs, steps
from dass_kernels.accelerate.graphs import kind
from dass_kernels.accelerate.layers import Layer
from dass_kernels.accelerate.parts import pointwise, rate_of, with_dropout


def fuse_layers(layers: list[Layer]) -> tuple[list[list[Layer]], int]:
    """Replaces each run of layers with one step. Returns the runs, and how many 1×1s they took."""
    runs: list[list[Layer]] = []
    for layer in layers:
        if runs and _continues(runs[-1], layer):
            runs[-1].append(layer)
        else:
            runs.append([layer])
    # Go backwards, so that each run's input node has not been replaced yet.
    taken: set[Node] = set()
    for run in reversed(runs):
        _fuse_run(run, taken)
    return runs, len(taken)


def _fuse_run(run: list[Layer], taken: set[Node]) -> None:
    first, end = run[0], run[-1].end
    nodes = [node for layer in run for node in layer.nodes]
    parameters = [parameter for layer in run for parameter in _parameters(layer)]
    rates = [rate_of(layer.dropout) if layer.dropout else 0.0 for layer in run]

    x: Any = first.x
    entry = classifier = None
    head = pointwise(x)
    if head and x not in taken and set(x.users) <= {*nodes} and graphs.can_merge([x, *nodes]):
        taken.add(x)
        x, rate = with_dropout(head, nodes)
        entry = (head.weight, head.bias, rate)
    tail = pointwise(next(iter(end.users))) if len(end.users) == 1 else None
    if tail and tail.node not in taken and graphs.can_merge([*nodes, tail.node]):
        taken.add(tail.node)
        end, classifier = tail.node, (tail.weight, tail.bias)

    form = steps.Form(
        tuple(dilation for layer in run for dilation in layer.dilations),
        _sizes(first),
        first.direction,
        first.activation,
        first.ending,
        (first.attention.whole.blocks, first.alpha) if first.attention else None,
    )
    memory = first.attention and first.attention.memory
    arguments = (x, entry, parameters, classifier, rates, first.mask, memory)
    step = graphs.replace(end, steps.stage, *arguments, graphs.Constant(form))
    step.meta["keeps_layout"] = entry is None and classifier is None and first.ending.input_first
    for node in nodes:
        node.meta["absorbed"] = True


def _parameters(layer: Layer) -> list[Node | None]:
    found = [part for each in layer.convolutions for part in (each.weight, each.bias)]
    if child := layer.attention:
        graph = child.node.graph
        with graph.inserting_before(child.node):
            found[2:2] = [
                graph.create_node("get_attr", p) for p in child.paths(child.whole.parameters)
            ]
    return found


def _sizes(layer: Layer) -> tuple[int, ...]:
    return tuple(convolution.size for convolution in layer.convolutions[:-1])


def _settings(layer: Layer) -> tuple[Any, ...]:
    """What the layers of one step share."""
    child = layer.attention
    attention = child and (child.whole.blocks, child.memory, layer.alpha)
    return _sizes(layer), layer.direction, layer.activation, layer.ending, attention


def _continues(run: list[Layer], layer: Layer) -> bool:
    last = run[-1]
    readers = [user for user in last.end.users if kind(user) != "clone" or len(user.users) > 1]
    return (
        layer.x is last.end
        and all(user in layer.nodes or kind(user) in ("size", "device") for user in readers)
        and _settings(layer) == _settings(last)
        and graphs.same_value(layer.mask, last.mask)
        and graphs.can_merge(node for each in (*run, layer) for node in each.nodes)
    )
