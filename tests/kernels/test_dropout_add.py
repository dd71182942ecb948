import pytest
import torch
from hypothesis import strategies as st

import dass_kernels as dk
from testing import strategies


@strategies.given_on_each_target(
    batch=strategies.batches(max_frames=1100),
    channels=strategies.widths,
    rate=strategies.rates,
    relu=st.booleans(),
    added=st.booleans(),
)
def test_matches_the_reference(target, batch, channels, rate, relu, added):
    batch.start()
    x = batch.input(torch.randn(batch.videos, channels, batch.frames))
    options = {"dropout": rate, "training": True, "relu": relu, "lengths": batch.lengths}
    target.check(
        lambda *inputs: dk.dropout_add(*inputs, **options),
        [x, batch.grad(channels) if added else None],
        batch.grad(channels),
    )


def test_tensors_whose_memory_does_not_hold_their_values(target):
    x, pairs = target.place(torch.randn(1, 4, 9), torch.randn(1, 4, 9, dtype=torch.cfloat))
    negated = pairs.conj().imag
    y = dk.dropout_add(x.requires_grad_(), negated, relu=True)
    assert negated.is_neg() and torch.equal(y, x.relu() - pairs.imag)
    # The gradient of `sgn` is zeros that have no memory.
    y.sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_a_residual_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="residual must have shape"):
        dk.dropout_add(torch.zeros(1, 2, 9), torch.zeros(1, 1, 9))
