import pytest
import torch
from hypothesis import strategies as st

import dass_kernels as dk
from testing import strategies, tensors


@strategies.given_on_each_target(
    batch=strategies.batches(max_frames=200),
    channels=strategies.widths,
    dilations=st.tuples(strategies.dilations, strategies.dilations),
    rate=strategies.rates,
)
def test_matches_the_reference(target, batch, channels, dilations, rate):
    batch.start()
    x = batch.input(torch.randn(batch.videos, channels, batch.frames))
    parameters = tensors.dual_layer(channels)
    tensors.steer_dual_clear_of_zero(x, parameters, dilations, batch.lengths)
    options = {"dropout": rate, "training": True, "lengths": batch.lengths}
    target.check(
        lambda *inputs: dk.dual_residual(*inputs, dilations, **options),
        [x, *parameters],
        batch.grad(channels),
    )


@pytest.mark.parametrize("dilations", [(4, 4), (2, 3), (8, 4), (1, 64)])
def test_every_order_of_taps(target, dilations):
    x, parameters = torch.randn(1, 5, 80), tensors.dual_layer(5)
    tensors.steer_dual_clear_of_zero(x, parameters, dilations)
    target.check(lambda *inputs: dk.dual_residual(*inputs, dilations), [x, *parameters], x)


def test_a_layer_wide_enough_to_fold_in_the_kernel(target):
    x, parameters = torch.randn(1, 128, 50), tensors.dual_layer(128)
    tensors.steer_dual_clear_of_zero(x, parameters, (16, 2))
    target.check(lambda *inputs: dk.dual_residual(*inputs, (16, 2)), [x, *parameters], x)


def test_bad_arguments_are_named():
    x, parameters = torch.zeros(1, 4, 9), tensors.dual_layer(4)
    with pytest.raises(ValueError, match="two dilations"):
        dk.dual_residual(x, *parameters, [1])
    with pytest.raises(ValueError, match="w_fusion must have shape"):
        dk.dual_residual(x, *parameters[:4], *parameters[:2], [1, 2])
