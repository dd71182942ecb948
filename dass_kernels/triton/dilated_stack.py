"""hidden = act(dilated_conv(x) + b1);  y = (x + dropout(w2 · hidden + b2)) · frame_mask.

A narrow layer is one launch per pass, in which a program takes 32 frames through both convolutions
in its registers. Any other layer is two launches of dilated_conv1d.py.

Backward reads x and hidden and recomputes dropout. A layer's input gradient needs the hidden
gradient of other programs' frames, so it is finished in the launch of the layer below.

For an activation other than ReLU, the saved plane holds its input, and backward recomputes hidden.
A wide layer then takes one more launch in each pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import flat_parameters, layout
from dass_kernels.arguments import Taps
from dass_kernels.gpu.arguments import TILE, Dropout, Precision
from dass_kernels.reference.activation import RELU
from dass_kernels.triton.activation import activate, activation_grad
from dass_kernels.triton.arguments import (
    LAUNCH,
    arranged,
    block,
    ceil_div,
    count_tiles,
    mask,
    new_planes,
    packed_layers,
    planes,
)
from dass_kernels.triton.dilated_conv1d import convolve
from dass_kernels.triton.dropout import drop
from dass_kernels.triton.tiles import (
    RUN_TIME,
    dot,
    inside,
    load_frames,
    load_tile,
    load_weights,
    locate,
    store_tile,
)
from dass_kernels.triton.weight_grads import Sources, weight_grads

_POINTWISE, _MAX_NARROW_TAPS = Taps(1, 0, 1), 3


@triton.jit
def _add_taps(
    sums: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    C: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Unrolled, so that the loads of all the taps are in flight together."""
    c = tl.arange(0, sums.shape[1])
    for tap in tl.static_range(TAPS):
        tile = load_tile(x, video, t + first + tap * step, c, length, frames, C, True)
        right = load_weights(weights, tap, c, c, C, C)
        sums = dot(tile.to(right.dtype), right, sums, "tf32")
    return sums


@triton.jit(do_not_specialize=(*RUN_TIME, "hidden_bias"))
def _layer_forward(
    x: tl.tensor,
    y: tl.tensor,
    hidden: tl.tensor,
    weights: tl.tensor,
    pointwise: tl.tensor,
    hidden_bias: tl.tensor,
    bias: tl.tensor,
    lengths: tl.tensor,
    frame_mask: tl.tensor,
    frames: int,
    first: int,
    step: int,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    slope: float,
    ACTIVATION: tl.constexpr,
    C: tl.constexpr,
    TAPS: tl.constexpr,
    Y_LAST: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    video, t, length = locate(lengths, frames)
    c = tl.arange(0, BLOCK_N)
    zeros, real = tl.zeros((t.shape[0], BLOCK_N), tl.float32), inside(t, c, length, C)
    own = load_tile(x, video, t, c, length, frames, C, True).to(tl.float32)
    sums = _add_taps(zeros, x, weights, video, t, length, frames, first, step, C, TAPS)
    sums += tl.load(hidden_bias + c, c < C, other=0.0)[None, :]
    if ACTIVATION == 0:
        # Compare instead of taking a maximum, which would turn NaN into zero.
        sums = tl.where((sums < 0) | ~real, 0.0, sums)
    if hidden is not None:
        store_tile(hidden, sums, video, t, c, frames, C, True)
    if ACTIVATION != 0:
        sums = tl.where(real, activate(sums, slope, ACTIVATION), 0.0)
    right = load_weights(pointwise, 0, c, c, C, C)
    sums = dot(sums.to(right.dtype), right, zeros, "tf32")
    sums += tl.load(bias + c, c < C, other=0.0)[None, :]
    sums = own + drop(sums, video, t, c, seed, offset, threshold, keep_scale)
    if frame_mask is not None:
        sums *= load_frames(frame_mask, video, t, length, frames)[:, None]
    store_tile(y, tl.where(real, sums, 0.0), video, t, c, frames, C, Y_LAST)


@triton.jit(do_not_specialize=RUN_TIME)
def _layer_backward(
    upstream: tl.tensor,
    hidden_grad_above: tl.tensor,
    weights_above: tl.tensor,
    dilation_slot: tl.tensor,
    grad: tl.tensor,
    hidden: tl.tensor,
    activated: tl.tensor,
    pointwise: tl.tensor,
    branch_grad: tl.tensor,
    hidden_grad: tl.tensor,
    lengths: tl.tensor,
    frame_mask: tl.tensor,
    frames: int,
    first: int,
    step: int,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    slope: float,
    ACTIVATION: tl.constexpr,
    C: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    video, t, length = locate(lengths, frames)
    c = tl.arange(0, BLOCK_N)
    sums = load_tile(upstream, video, t, c, length, frames, C, True).to(tl.float32)
    if ACTIVATION == 0:
        output = load_tile(hidden, video, t, c, length, frames, C, True).to(tl.float32)
    if hidden_grad_above is not None:
        sums = _add_taps(
            sums, hidden_grad_above, weights_above, video, t, length, frames, first, step, C, TAPS
        )
        tl.store(dilation_slot, -step, tl.program_id(0) == 0)
    if frame_mask is not None:
        sums *= load_frames(frame_mask, video, t, length, frames)[:, None]
    sums = tl.where(inside(t, c, length, C), sums, 0.0)
    store_tile(grad, sums, video, t, c, frames, C, True)
    sums = drop(sums, video, t, c, seed, offset, threshold, keep_scale)
    store_tile(branch_grad, sums, video, t, c, frames, C, True)
    right = load_weights(pointwise, 0, c, c, C, C)
    sums = dot(sums.to(right.dtype), right, tl.zeros(sums.shape, tl.float32), "tf32")
    if ACTIVATION != 0:
        # Loaded this late, because the longer code would otherwise spill registers.
        output = load_tile(hidden, video, t, c, length, frames, C, True).to(tl.float32)
        store_tile(activated, activate(output, slope, ACTIVATION), video, t, c, frames, C, True)
    sums = activation_grad(output, sums, slope, ACTIVATION)
    store_tile(hidden_grad, sums, video, t, c, frames, C, True)


@triton.jit(do_not_specialize=RUN_TIME)
def _activate_hidden(
    hidden: tl.tensor,
    activated: tl.tensor,
    grad: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    slope: float,
    ACTIVATION: tl.constexpr,
    C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes the activation's result, and takes `grad`, if any, through it in place."""
    video, t, length = locate(lengths, frames)
    c = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    inputs = load_tile(hidden, video, t, c, length, frames, C, True).to(tl.float32)
    store_tile(activated, activate(inputs, slope, ACTIVATION), video, t, c, frames, C, True)
    if grad is not None:
        sums = load_tile(grad, video, t, c, length, frames, C, True).to(tl.float32)
        sums = activation_grad(inputs, sums, slope, ACTIVATION)
        store_tile(grad, sums, video, t, c, frames, C, True)


def _activate(
    hidden: Tensor,
    activated: Tensor,
    grad: Tensor | None,
    lengths: Tensor | None,
    code: int,
    slope: float,
) -> None:
    _, width, frames = hidden.shape
    _activate_hidden[count_tiles(hidden), ceil_div(width, block(width))](
        hidden,
        activated,
        grad,
        lengths,
        frames,
        slope,
        ACTIVATION=code,
        C=width,
        BLOCK_N=block(width),
        **LAUNCH,
    )


class _Layers:
    """The parameters of all the layers, each kind packed in one launch."""

    def __init__(self, x: Tensor, parameters: list[Tensor], depth: int, dtype: torch.dtype) -> None:
        self.width, self.precision = x.shape[1], Precision.of(dtype, x.device)
        self.taps = flat_parameters.kernel_size_of(parameters, self.width, depth)
        rows = flat_parameters.flatten(parameters).view(depth, -1)
        self.parts = rows.split_with_sizes(flat_parameters.sizes(self.width, self.taps, 1), 1)
        self.is_narrow = (
            self.width <= TILE and self.taps <= _MAX_NARROW_TAPS and not self.precision.strict
        )

    def weights(self, transposed: bool) -> list[list[Tensor]]:
        """The dilated weights by layer, and then the 1×1's."""
        shape, dtype = (self.width, self.width, -1), self.precision.dtype
        return [
            list(packed_layers(part.unflatten(1, shape), dtype, transposed).unbind())
            for part in self.parts[::2]
        ]

    def biases(self) -> list[tuple[Tensor, ...]]:
        return [part.float().unbind() for part in self.parts[1::2]]


def forward(
    x: Tensor,
    parameters: list[Tensor],
    lengths: Tensor | None,
    frame_mask: Tensor | None,
    seed: Tensor | None,
    dilations: list[int],
    causal: bool,
    ahead: bool,
    activation: int,
    slope: float,
    rate: float,
    dtype: torch.dtype,
    save: bool,
) -> tuple[Tensor, Tensor]:
    depth = len(dilations)
    y, saved = layout.empty_like(x), new_planes(x, 2 * depth * save, x.dtype)
    if x.numel() == 0:
        return y, saved
    layers = _Layers(x, parameters, depth, dtype)
    (dilated, pointwise), (hidden_biases, biases) = layers.weights(False), layers.biases()
    hiddens: list[Tensor] | list[None]
    if save:
        inputs, hiddens = planes(saved[::2], x), planes(saved[1::2], x)
        inputs[0].copy_(x)
    else:
        # The layers alternate between two buffers. A narrow layer needs none for `hidden`.
        spare = planes(new_planes(x, min(depth - 1, 2) + (not layers.is_narrow), x.dtype), x)
        inputs = [arranged(x, True), *(spare[layer % 2] for layer in range(depth - 1))]
        hiddens = [None] * depth if layers.is_narrow else [spare[-1]] * depth
    is_relu = activation == RELU.code
    activated = None if is_relu or layers.is_narrow else layout.empty(x, True)

    for n, (source, target, hidden) in enumerate(
        zip(inputs, [*inputs[1:], y], hiddens, strict=True)
    ):
        taps = Taps.of(layers.taps, dilations[n], causal, ahead=ahead)
        dropout = Dropout.of(rate, seed, n)
        if hidden is None or layers.is_narrow:
            _layer_forward[count_tiles(x),](
                source, target, hidden, dilated[n], pointwise[n], hidden_biases[n], biases[n],
                lengths, frame_mask, x.shape[2], taps.first, taps.step, **mask(dropout),
                slope=slope, ACTIVATION=activation, C=layers.width, TAPS=taps.size,
                Y_LAST=layout.is_channels_last(target), BLOCK_N=block(layers.width), **LAUNCH,
            )  # fmt: skip
        else:
            common = (lengths, layers.precision)
            convolve(source, hidden, dilated[n], *common, taps, bias=hidden_biases[n], relu=is_relu)
            if activated is not None:
                _activate(hidden, activated, None, lengths, activation, slope)
            convolve(
                hidden if activated is None else activated, target, pointwise[n], *common,
                _POINTWISE, dropout, bias=biases[n], residual=source, frame_mask=frame_mask,
            )  # fmt: skip
    return y, saved


def backward(
    grad_y: Tensor,
    saved: Tensor,
    parameters: list[Tensor],
    lengths: Tensor | None,
    frame_mask: Tensor | None,
    seed: Tensor | None,
    dilations: list[int],
    causal: bool,
    ahead: bool,
    activation: int,
    slope: float,
    rate: float,
    dtype: torch.dtype,
    channels_last: bool,
) -> tuple[Tensor, Tensor]:
    depth, grad_x = len(dilations), layout.empty(grad_y, channels_last)
    if grad_y.numel() == 0:
        return grad_x, grad_y.new_zeros(
            sum(flat_parameters.sizes_of(parameters)), dtype=torch.float32
        )
    layers = _Layers(grad_y, parameters, depth, dtype)
    (dilated, pointwise), common = layers.weights(True), (lengths, layers.precision)
    # Each saved input is paired with the gradient of the convolution that read it.
    activations = planes(saved.contiguous(), grad_y)
    grads = planes(new_planes(grad_y, 2 * depth, dtype), grad_y)
    spare = planes(new_planes(grad_y, min(depth, 2), grad_y.dtype), grad_y)
    table = grad_y.new_empty(depth, dtype=torch.int32)
    is_relu = activation == RELU.code
    activated = activations[1::2] if is_relu else planes(new_planes(grad_y, depth, dtype), grad_y)

    upstream, taps = arranged(grad_y, True), Taps(0, 0, 0)
    above: Tensor | None = None
    weights = slot = above
    for n in reversed(range(depth)):
        grad, hidden, dropout = spare[n % 2], activations[2 * n + 1], Dropout.of(rate, seed, n)
        hidden_grad, branch_grad = grads[2 * n : 2 * n + 2]
        if layers.is_narrow:
            _layer_backward[count_tiles(grad),](
                upstream, above, weights, slot, grad, hidden, None if is_relu else activated[n],
                pointwise[n], branch_grad, hidden_grad, lengths, frame_mask, grad.shape[2],
                taps.first, taps.step, **mask(dropout), slope=slope, ACTIVATION=activation,
                C=layers.width, TAPS=taps.size, BLOCK_N=block(layers.width), **LAUNCH,
            )  # fmt: skip
        else:
            convolve(
                above, grad, weights, *common, taps, dropout, "copy",
                residual=upstream, frame_mask=frame_mask, dropped=branch_grad, dilation_slot=slot,
            )  # fmt: skip
            gate = hidden if is_relu else None
            convolve(branch_grad, hidden_grad, pointwise[n], *common, _POINTWISE, gate=gate)
            if not is_relu:
                _activate(hidden, activated[n], hidden_grad, lengths, activation, slope)
        upstream, above, weights, slot = grad, hidden_grad, dilated[n], table[n]
        taps = Taps.of(layers.taps, dilations[n], causal, ahead=ahead).negated()
    convolve(above, grad_x, weights, *common, taps, residual=upstream, dilation_slot=slot)

    plane, taps = saved.shape[1], Taps.of(layers.taps, 1, causal, ahead=ahead)
    convolutions = [
        Sources(activations[0], grads[0], taps, 2 * plane, 2 * plane, table),
        Sources(activated[0], grads[1], _POINTWISE, (1 + is_relu) * plane, 2 * plane),
    ]
    return grad_x, weight_grads(convolutions, depth, *common)
