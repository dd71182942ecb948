"""A whole stage. Every part but the layers is optional.

h = entry(softmax(x));  z = layers(h);  y = classifier(z + ltam(z + dropout(h + positions)))
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dass_kernels.reference.dilated_conv1d import convolve
from dass_kernels.reference.dilated_stack import dilated_stack
from dass_kernels.reference.dropout import Drop, dropout_of
from dass_kernels.reference.dropout_add import dropout_add
from dass_kernels.reference.dual_residual import dual_residual
from dass_kernels.reference.ltam import ltam
from dass_kernels.reference.padding import zero_padding


class Stage(NamedTuple):
    channels: int
    out_channels: int
    dilations: Sequence[int]  # two for each dual layer
    kernel_size: int  # for a dual layer, the five taps that it folds into
    causal: bool
    is_dual: bool
    rate: float
    has_softmax: bool
    has_entry: bool
    has_classifier: bool
    attends: bool = False
    position_rate: float = 0.0
    radius: int = 0
    scale: float = 0.0
    per_frame: bool = False

    @property
    def depth(self) -> int:
        return len(self.dilations) // (2 if self.is_dual else 1)

    @property
    def layer_seeds(self) -> int:
        """How many seeds the layers would draw as separate ops. The positions' seed comes next."""
        return 0 if self.rate == 0 else self.depth if self.is_dual else 1


def convolution_shapes(stage: Stage, in_channels: int) -> list[tuple[int, int, int]]:
    width = stage.channels
    layer = [(width, width, stage.kernel_size), (width, width, 1)]
    if stage.is_dual:
        layer = [(width, width, 3), (width, width, 3), (width, 2 * width, 1)]
    entry = [(width, in_channels, 1)] if stage.has_entry else []
    classifier = [(stage.out_channels, width, 1)] if stage.has_classifier else []
    return entry + layer * stage.depth + classifier


def whole_stage(
    x: Tensor,
    stage: Stage,
    parameters: Sequence[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    seeds: Tensor | None,
    positions: Tensor | None,
) -> Tensor:
    """`parameters` has a weight and a bias for each of `convolution_shapes`."""

    def drop(rate: float, index: int) -> Drop:
        return dropout_of(rate, None if seeds is None or rate == 0 else seeds[index])

    pairs: Any = list(zip(parameters[::2], parameters[1::2], strict=True))
    h = zero_padding(x, lengths)
    if stage.has_entry:
        weight, bias = pairs.pop(0)
        h = convolve(h.softmax(1) if stage.has_softmax else h, weight, bias, 1, False)
    z = h
    if stage.is_dual:
        for n in range(stage.depth):
            *branches, fusion = pairs[3 * n : 3 * n + 3]
            dilations = stage.dilations[2 * n : 2 * n + 2]
            z = dual_residual(z, branches, fusion, dilations, drop(stage.rate, n), lengths)
            z = z if mask is None else z * mask
    else:
        layers = [(*pairs[2 * n], *pairs[2 * n + 1]) for n in range(stage.depth)]
        options = (stage.causal, drop(stage.rate, 0), lengths, mask)
        z = dilated_stack(z, layers, stage.dilations, *options)
    if positions is not None:
        u = dropout_add(
            h + positions, z, False, drop(stage.position_rate, stage.layer_seeds), lengths
        )
        z = z + ltam(u, stage.radius, stage.scale, stage.per_frame, lengths)
    if stage.has_classifier:
        weight, bias = pairs[-1]
        z = convolve(z, weight, bias, 1, False)
    return zero_padding(z, lengths)
