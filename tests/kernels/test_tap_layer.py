"""DiffAct's layer as one CPU kernel, against its composed form."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dass_kernels as dk
from dass_kernels.ops import tap_layer as op
from dass_kernels.reference.padding import zero_padding
from testing import strategies
from testing.compare import assert_close
from testing.targets import TARGETS


@pytest.mark.parametrize("on_cpu", [own for own in TARGETS if own.backend == "cpu"], ids=str)
@given(
    batch=strategies.batches(max_frames=400),
    width=strategies.widths,
    taps=strategies.kernel_sizes,
    dilation=strategies.dilations,
    shared=st.booleans(),
)
def test_matches_the_reference(on_cpu, batch, width, taps, dilation, shared):
    batch.start()
    frames, lengths = max(2, batch.frames), batch.lengths
    x, share = (torch.randn(batch.videos, n * width, frames) for n in (1, 2))
    shapes = [(width, width, taps), (3 * width, width, 1), (width, width, 1), (width, width, 1)]
    parameters = [
        own for shape in shapes for own in (torch.randn(shape) / width**0.5, torch.randn(shape[0]))
    ]

    def layer(dtype):
        options = {"share": share.to(dtype) if shared else None, "lengths": lengths}
        y = op.tap_layer(x.to(dtype), [own.to(dtype) for own in parameters], dilation, **options)
        return zero_padding(y, lengths)

    with on_cpu.active(), mock.patch.object(op, "_forward", wraps=op._forward) as kernel:
        actual = layer(torch.float32)
    with dk.backend("reference"):
        assert_close(actual, layer(torch.float64))
    assert kernel.call_count == (x.numel() > 0)
