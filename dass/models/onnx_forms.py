"""Two steps as ONNX loops, for `Segmenter.use_onnx_forms`. Only an export imports this module.

torch cannot trace the priors' decoder, whose loops depend on the data. It can trace barrier
pooling, but takes seconds for each. tests/stack/test_onnx.py ties both to their definitions.
"""

# onnxscript compiles these functions, whose values have no Python types. A plain number in
# their arithmetic becomes a cast that ONNX Runtime warns about, so they use `Constant`.
# mypy: ignore-errors
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from onnxscript import DOUBLE, graph, script
from onnxscript import opset20 as op
from onnxscript.values import Opset
from torch import Tensor

from dass_kernels.ops.barrier_pool import EPSILON, OUTSIDE_BARRIER

_OWN = Opset("dass", 1)
OPSET = op.version


def call(name: str, inputs: Sequence[Tensor], dtype: torch.dtype, *shape: int) -> Tensor:
    """Stands for one of the functions below in a traced model, and describes its result."""
    return torch.onnx.ops.symbolic(
        f"{_OWN.domain}::{name}", inputs, dtype=dtype, shape=shape, version=_OWN.version
    )


@script(_OWN)
def cuts_of(likeliest, cell):
    """As `priors._cuts`."""
    frames = op.Size(likeliest)
    one = op.Constant(value_int=1)
    changes = op.Squeeze(op.NonZero(likeliest[1:] != likeliest[:-1]), [0]) + one
    cells = op.Pad(changes / cell, [1, 1], op.Constant(value_int=-1))
    is_new_cell = cells[1:] != cells[:-1]
    outer = op.Compress(changes, is_new_cell[:-1] | is_new_cell[1:], axis=0)
    every = op.Concat(op.Range(one - one, frames, cell), outer, op.Shape(likeliest), axis=0)
    cuts, _first, _inverse, _counts = op.Unique(every)
    return cuts


@script(_OWN)
def best_classes(cuts, totals, first, last, between, mean, factor, entries):
    """As in `SegmentPriors`. `totals` is the evidence so far, and `entries` the empty ring."""
    window = op.Gather(op.Shape(entries), 1)
    zero = op.Constant(value_int=0)
    one = op.Constant(value_int=1)
    slots = op.Range(zero, window, one)
    times = op.Cast(cuts, to=DOUBLE.dtype)

    @graph()
    def forward(frames, entries, entering, _ending, piece, start, stop, total):
        is_own = slots == piece % window
        new_frames = op.Where(is_own, start, frames)
        new_entries = op.Where(is_own, op.Unsqueeze(entering, [1]), entries)
        distance = (op.Log(stop - new_frames) - mean) * factor
        scores = new_entries - distance * distance
        ending = op.ReduceMax(scores, [1], keepdims=0) + total
        onward = op.Unsqueeze(ending, [1]) + between
        span = (piece - op.ArgMax(scores, axis=1, keepdims=0)) % window + one
        previous = op.ArgMax(onward, axis=0, keepdims=0)
        new_entering = op.ReduceMax(onward, [0], keepdims=0) - total
        return new_frames, new_entries, new_entering, ending, span, previous

    @graph()
    def backward(label, left, span, previous):
        """`left` counts the pieces of the current segment that are still to be labelled."""
        own = op.Where(left < one, op.Gather(previous, label), label)
        return own, op.Where(left < one, op.Gather(span, own), left) - one, op.Identity(own)

    pieces = op.Range(zero, op.Size(cuts) - one, one)
    _frames, _entries, _entering, endings, spans, previouses = op.Scan(
        op.Cast(slots * zero, to=DOUBLE.dtype), entries, first, first,
        pieces, times[:-1], times[1:], totals,
        body=forward,
        num_scan_inputs=4,
    )  # fmt: skip
    final = op.ArgMax(endings + last, axis=0, keepdims=0)
    _label, _left, classes = op.Scan(
        final,
        op.Gather(op.Gather(spans, -1), final),
        spans,
        previouses,
        body=backward,
        num_scan_inputs=2,
        scan_input_directions=[1, 1],
        scan_output_directions=[1],
    )
    return classes


@script(_OWN)
def decode(likeliest, cell, running, first, last, between, mean, factor, entries):
    """`running` is the evidence up to each frame, as (frames, classes)."""
    one = op.Constant(value_int=1)
    cuts = cuts_of(likeliest, cell)
    totals = op.Gather(running, cuts[1:] - one)
    classes = best_classes(cuts, totals, first, last, between, mean, factor, entries)
    ends = cuts[1:-1]
    is_start = op.ScatterElements(likeliest - likeliest, ends, op.Expand(one, op.Shape(ends)))
    return op.Gather(classes, op.CumSum(is_start, 0))


@script(_OWN)
def gated_sums(values, gates, radius):
    """Sums over a window, weighted by products of gates. Both inputs are padded by `radius`."""
    frames = op.Shape(gates, start=2) - radius - radius
    sums = op.Slice(values, radius, radius + frames, [2])
    ahead = op.Slice(gates, radius, radius + frames, [2])
    behind = op.Identity(ahead)
    lags = op.Squeeze(radius)
    for lag in range(lags):
        later = radius + lag + op.Constant(value_int=1)
        earlier = radius + radius - later
        ahead = ahead * op.Slice(gates, later, later + frames, [2])
        behind = behind * op.Slice(gates, earlier, earlier + frames, [2])
        sums = sums + ahead * op.Slice(values, later, later + frames, [2])
        sums = sums + behind * op.Slice(values, earlier, earlier + frames, [2])
    return sums


def barrier_pool(
    x: Tensor, barrier: Tensor, window: int, alpha: float, *, lengths: Tensor | None = None
) -> Tensor:
    """`dass_kernels.barrier_pool` for one video."""
    radius, (_, channels, frames) = window // 2, x.shape
    gates = (-alpha * F.pad(barrier, (radius, radius), value=OUTSIDE_BARRIER)).exp()
    # An extra channel of ones yields the sum of the weights.
    values = F.pad(F.pad(x, (radius, radius)), (0, 0, 0, 1), value=1.0)
    sums = call(
        "gated_sums", (values, gates, torch.tensor([radius])), x.dtype, 1, channels + 1, frames
    )
    return sums[:, :-1] / (sums[:, -1:] + EPSILON)


FUNCTIONS = [own.to_function_proto() for own in (cuts_of, best_classes, decode, gated_sums)]
