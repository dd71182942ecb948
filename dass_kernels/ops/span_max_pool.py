from typing import Any

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.reference import span_max_pool as reference

# With this limit, a clip's position within a span fits in one byte.
MAX_CLIPS = 256


def candidate_spans(clips: int, dense: int = 16) -> Tensor:
    """2D-TAN's candidate spans, in the order in which `span_max_pool` returns them.

    A span of l clips is a candidate if s divides both l and its start, where s is the smallest
    power of two with l ≤ dense · s.

    Args:
        clips: The video's number of clips, at most 256.
        dense: Every span of up to this many clips is a candidate.

    Returns:
        (candidates, 2), int64: each span's first clip and the clip after its last, sorted by length
        and then by start.
    """
    _check(clips, dense)
    return reference.spans(clips, dense)


def span_max_pool(x: Tensor, dense: int = 16, *, lengths: Tensor | None = None) -> Tensor:
    """The maximum of `x` over each of 2D-TAN's candidate spans.

    If several clips share the maximum, the first gets the gradient.

    Args:
        x: (batch, channels, clips), with at most 256 clips.
        dense: Every span of up to this many clips is a candidate. See `candidate_spans`.
        lengths: (batch,) integers, each video's number of clips. A span that reaches into the
            padding gives zero.

    Returns:
        (batch, channels, candidates), in the order of `candidate_spans(clips, dense)`.
    """
    checks.check_input(x)
    _check(x.shape[2], dense)
    lengths = checks.checked_lengths(lengths, x)
    training = library.wants_gradients(x)

    def describe() -> Variant:
        return Variant.of("span_max_pool", x, lengths=lengths is not None, gradients=training)

    return _run(dispatch.select(x, "span_max_pool", describe), x, lengths, dense, training)


def _run(backend: str, x: Tensor, lengths: Tensor | None, dense: int, training: bool) -> Tensor:
    if backend == "reference":
        return layout.arrange_like(reference.span_max_pool(x, dense, lengths), x)
    y: Tensor = _SpanMaxPool.apply(backend, x, lengths, dense, training)
    return y if layout.is_channels_last(x) else y.contiguous()


@first_use.trial("span_max_pool")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    clips = 40
    x = sample.input(values=sample.integers(sample.videos, sample.variant.widths[0], clips))
    lengths = None if sample.lengths is None else sample.lengths.clamp(max=clips)
    return _run(backend, x, lengths, 2, sample.has("gradients"))


def _check(clips: int, dense: int) -> None:
    if not 0 <= clips <= MAX_CLIPS:
        raise ValueError(f"a video may have {MAX_CLIPS} clips at most, not {clips}")
    if not isinstance(dense, int) or not 1 <= dense <= MAX_CLIPS:
        raise ValueError(f"dense must be an integer from 1 to {MAX_CLIPS}, not {dense}")


def _fake_forward(
    backend: str, x: Tensor, lengths: Tensor | None, dense: int, training: bool
) -> tuple[Tensor, Tensor]:
    y = layout.empty_spans(x, reference.count_spans(int(x.shape[2]), dense))
    return y, x.new_empty(y.mT.shape if training else 0, dtype=torch.uint8)


# The results are channels last. `winners` is the position of each maximum in its span, as (batch,
# spans, channels), and is saved only in training.
_forward = library.register(
    "span_max_pool",
    "forward",
    "(str backend, Tensor x, Tensor? lengths, int dense, bool training) -> (Tensor, Tensor)",
    _fake_forward,
)
_backward = library.register(
    "span_max_pool",
    "backward",
    "(str backend, Tensor grad_y, Tensor winners, Tensor? lengths, int clips, int dense) -> Tensor",
    lambda backend, grad_y, winners, lengths, clips, dense: layout.empty_spans(grad_y, clips),
)


class _SpanMaxPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, x: Tensor, lengths: Tensor | None, dense: int, training: bool
    ) -> Any:
        y, winners = _forward(backend, x, lengths, dense, training)
        ctx.save_for_backward(winners, lengths)
        ctx.backend, ctx.sizes = backend, (x.shape[2], dense)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("span_max_pool")
        grad_x = _backward(ctx.backend, grad_y, *ctx.saved_tensors, *ctx.sizes)
        return None, grad_x, None, None, None
