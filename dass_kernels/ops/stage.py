"""A narrow stage (up to 64 channels) as one op: one autograd node, and one native call per pass.

Only the `cuda` backend has this op. If it cannot run, `try_stage` returns None and the caller
composes the stage from the other ops, which also raise the errors for bad arguments.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dass_kernels import dispatch, flat_parameters, layout
from dass_kernels.cuda.stage import empty_results
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.ops.ltam import Scale, score_factor
from dass_kernels.reference.dual_residual import Convolution
from dass_kernels.reference.stage import Stage, convolution_shapes, whole_stage

DUAL_TAPS = 5


class Layers(NamedTuple):
    """Layers with equal settings."""

    parameters: Sequence[Tensor | None]  # weights and biases in turn, or one flat tensor
    dilations: Sequence[int]
    kernel_size: int
    causal: bool
    is_dual: bool
    rate: float


class LocalAttention(NamedTuple):
    positions: Tensor  # (channels, frames)
    rate: float
    window: int
    scale: Scale


def try_stage(
    x: Tensor,
    layers: Layers,
    lengths: Tensor | None,
    mask: Tensor | None = None,
    *,
    softmax: bool = False,
    entry: Convolution | None = None,
    attention: LocalAttention | None = None,
    classifier: Convolution | None = None,
    channels_last: bool | None = None,
) -> Tensor | None:
    """Runs the stage that `dass_kernels.reference.stage` defines, or returns None.

    `entry` and `classifier` are the 1×1 convolutions at its two ends. `softmax` needs an `entry`.
    """
    if not dispatch.is_for_gpu(x) or x.dim() != 3 or x.numel() == 0:
        return None
    lengths, mask = checks.checked_lengths(lengths, x), checks.checked_mask(mask, x)
    channels, dtype = x.shape[1] if entry is None else entry[0].shape[0], checks.product_dtype(x)
    stage = Stage(
        channels,
        channels if classifier is None else classifier[0].shape[0],
        *layers[1:5],
        checks.dropout_rate(layers.rate, True),
        softmax,
        entry is not None,
        classifier is not None,
        *(() if attention is None else _attention_options(attention, channels)),
    )
    parameters = [*(entry or ()), *layers.parameters, *(classifier or ())]
    stored = checks.residual_dtype(x.dtype if entry is None else dtype, dtype, mask)
    # One op stores one dtype. But a classifier must return the products' dtype, and a softmax must
    # get its input unrounded.
    if (classifier is not None and stored != dtype) or (softmax and stored != x.dtype):
        return None
    if not _fits(x, stage, parameters):
        return None
    last = layout.is_channels_last(x) if channels_last is None else channels_last
    save = library.wants_gradients(x, *parameters)

    def describe() -> Variant:
        return Variant.of(
            "stage", x, dtype, [channels, stage.out_channels], [last], stage.kernel_size,
            stage.depth, stored, dual=stage.is_dual, softmax=softmax, entry=stage.has_entry,
            attention=stage.attends, classifier=stage.has_classifier, dropout=stage.rate > 0,
            lengths=lengths is not None, mask=mask is not None, gradients=save,
        )  # fmt: skip

    if (backend := dispatch.select(x, "stage", describe)) == dispatch.COMPOSED:
        return None
    count = stage.layer_seeds + (stage.position_rate > 0)
    seeds = library.draw_seed(backend, x, max(stage.rate, stage.position_rate), count)
    mask = None if mask is None else mask.float().contiguous()
    positions = None if attention is None else attention.positions.to(stored)
    options, x = (tuple(stage), dtype, last, save), x if x.dtype == stored else x.to(stored)
    y: Tensor = _Stage.apply(backend, options, lengths, mask, seeds, positions, x, *parameters)
    return y


def _attention_options(attention: LocalAttention, channels: int) -> tuple[Any, ...]:
    checks.check_centred_window(attention.window)
    factor, per_frame = score_factor(attention.scale, attention.window, channels)
    return True, checks.dropout_rate(attention.rate, True), attention.window // 2, factor, per_frame


def _fits(x: Tensor, stage: Stage, parameters: Sequence[Tensor | None]) -> bool:
    """Whether the parameters suit `x` and the stage. The kernels do not check them."""
    if stage.depth == 0 or stage.channels == 0 or stage.out_channels == 0:
        return False
    for dilation in (min(stage.dilations), max(stage.dilations)):
        checks.check_taps(stage.kernel_size, dilation, stage.causal)
    is_flat = len(parameters) % 2 == 1
    unflattened = stage._replace(dilations=()) if is_flat else stage
    shapes = checks.with_biases(convolution_shapes(unflattened, x.shape[1]))
    if is_flat:
        size = sum(flat_parameters.sizes(stage.channels, stage.kernel_size, 1)) * stage.depth
        shapes.insert(2 if stage.has_entry else 0, (size,))
    return checks.all_fit(parameters, shapes, x)


@first_use.trial("stage")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    variant, has = sample.variant, sample.has
    ins, channels, outs = variant.widths
    sample.amplifies_rounding = has("attention")
    layers = sample.dilations[:2] if has("attention") else sample.dilations
    dilations = [d for own in layers for d in ((own, 3) if has("dual") else (own,))]
    stage = Stage(
        channels, outs, dilations, variant.taps, variant.taps % 2 == 0, has("dual"), sample.rate,
        has("softmax"), has("entry"), has("classifier"),
        *((True, sample.rate, 75, 0.02 / channels, True) if has("attention") else ()),
    )  # fmt: skip
    values = sample.integers(sample.videos, ins, sample.frames)
    if stage.has_softmax:
        # Two classes get a probability of ½ each, so that the softmax is exact too.
        values = torch.full_like(values, -1000).scatter(1, values.topk(min(2, ins), 1).indices, 0)
    x = sample.input(values=values)
    parameters = [p for shape in convolution_shapes(stage, ins) for p in sample.convolution(*shape)]
    positions = None
    if stage.attends:
        positions = sample.place(sample.integers(channels, sample.frames), variant.stored)
    inputs = (sample.lengths, sample.mask(), sample.seeds(stage.layer_seeds + 1), positions)
    if backend == "reference":
        return whole_stage(x, stage, parameters, *inputs)
    options = (tuple(stage), variant.products, variant.layouts[1] == "last", has("gradients"))
    y: Tensor = _Stage.apply(backend, options, *inputs, x, *parameters)
    return y


def _fake_forward(backend: str, x: Tensor, *arguments: Any) -> list[Tensor]:
    return empty_results(x, Stage._make(arguments[5:-3]), *arguments[-3:])


def _fake_backward(
    backend: str, grad_y: Tensor, saved: list[Tensor], parameters: list[Tensor], *rest: Any
) -> tuple[Tensor, Tensor]:
    flat = grad_y.new_empty(sum(flat_parameters.sizes_of(parameters)), dtype=torch.float32)
    return layout.empty(grad_y, *rest[-2:]), flat


# After the tensors come the fields of Stage.
_INPUTS = (
    "Tensor?[] parameters, Tensor? lengths, Tensor? mask, Tensor? seeds, Tensor? positions,"
    " int channels, int out_channels, int[] dilations, int kernel_size, bool causal, bool is_dual,"
    " float rate, bool has_softmax, bool has_entry, bool has_classifier, bool attends,"
    " float position_rate, int radius, float scale, bool per_frame, ScalarType dtype,"
    " bool channels_last"
)
# Returns the output, and then what backward needs.
_forward = library.register(
    "stage", "forward", f"(str backend, Tensor x, {_INPUTS}, bool save) -> Tensor[]", _fake_forward
)
# Returns the input's gradient, and the parameters' flat float32 gradient.
_backward = library.register(
    "stage",
    "backward",
    f"(str backend, Tensor grad_y, Tensor[] saved, {_INPUTS}, int in_channels) -> (Tensor, Tensor)",
    _fake_backward,
)


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        options: tuple[Any, ...],
        lengths: Tensor | None,
        mask: Tensor | None,
        seeds: Tensor | None,
        positions: Tensor | None,
        x: Tensor,
        *parameters: Tensor | None,
    ) -> Any:
        stage, dtype, channels_last, save = options
        inputs = (lengths, mask, seeds, positions)
        y, *saved = _forward(
            backend, x, list(parameters), *inputs, *stage, dtype, channels_last, save
        )
        # Backward does not need the positions, and could not save a table made in inference mode.
        ctx.save_for_backward(*saved, lengths, mask, seeds, None, *parameters)
        ctx.backend, ctx.options = backend, (*stage, dtype, layout.is_channels_last(x), x.shape[1])
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("stage")
        tensors = ctx.saved_tensors
        saved, inputs, parameters = list(tensors[:3]), tensors[3:7], list(tensors[7:])
        grad_x, flat = _backward(ctx.backend, grad_y, saved, parameters, *inputs, *ctx.options)
        return *[None] * 6, grad_x, *library.split_gradients(flat, parameters)
