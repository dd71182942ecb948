"""Chooses the memory layout of each step's result.

The kernels are fastest channels last. A result gets that layout unless other code could see it,
because `view` and the like depend on the layout that the host's ops would have given.
"""

from torch.fx import Graph, Node

from dass_kernels import layout
from dass_kernels.accelerate import steps
from dass_kernels.accelerate.graphs import kind

# These steps take any layout, and are told their result's.
_ARRANGING = (steps.stage, steps.block, steps.convolution)


def choose_layouts(graph: Graph) -> None:
    unseen: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op != "output" and all(
            user.target in _ARRANGING
            or kind(user) in ("size", "device")
            or (_passes_layout_on(user) and user in unseen)
            for user in node.users
        ):
            unseen.add(node)
    changed: set[Node] = set()
    for node in graph.nodes:
        follows_change = not changed.isdisjoint(node.all_input_nodes)
        if node.target in _ARRANGING:
            if node in unseen:
                channels_last = True
                changed.add(node)
            elif node.meta.get("keeps_layout") and not follows_change:
                channels_last = None
            else:
                channels_last = layout.is_channels_last(node.meta["tensor"])
            node.kwargs = {"channels_last": channels_last}
        elif follows_change and _passes_layout_on(node):
            changed.add(node)


def _passes_layout_on(node: Node) -> bool:
    """Whether the op works on any layout, and its result may take that of its input."""
    is_ours = str(getattr(node.target, "__module__", "")).startswith("dass_kernels.")
    return (is_ours or kind(node) in ("add", "sub", "mul", "cat")) and not node.meta.get("changes")
