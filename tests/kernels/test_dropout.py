import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dass_kernels as dk
from dass_kernels.reference.dropout import keep_mask
from testing import tensors
from testing.compare import assert_all_equal, assert_close
from testing.ops import DROPOUT_OPS

IDENTITY = torch.eye(32)[:, :, None]


def projected(x, rate, training=True):
    """dropout(x)"""
    return dk.projection(x, IDENTITY.to(x), None, dropout=rate, training=training)


def branch(x, rate, training=True):
    """dropout(x) for a positive x, read from a residual layer."""
    w1, w2 = torch.nn.functional.pad(IDENTITY, (1, 1)).to(x), IDENTITY.to(x)
    return dk.dilated_residual(x, w1, None, w2, None, 1, dropout=rate, training=training) - x


@pytest.fixture(params=[projected, branch])
def dropout(request):
    return request.param


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_rate_and_scale_are_right_and_backward_uses_the_same_mask(target, dropout, rate):
    x = torch.ones(2, 32, 1000)
    y, grad_x = target.run(lambda u: dropout(u, rate), [x], x)
    kept = y != 0
    standard_error = (rate * (1 - rate) / x.numel()) ** 0.5
    assert abs(kept.double().mean() - (1 - rate)) < 4 * standard_error
    assert_close(y, kept / (1 - rate))
    assert_close(grad_x, y)


def test_the_ends_of_the_range(target, dropout):
    x = torch.ones(1, 32, 50, device=target.device)
    assert torch.equal(dropout(x, 0.0), x)
    assert torch.equal(dropout(x, 0.9, training=False), x)
    assert not dropout(x, 1.0).any()
    with pytest.raises(ValueError, match="dropout"):
        dropout(x, 1.5)


def test_a_dropped_nan_stays_nan_as_in_torch(target):
    assert projected(torch.full((1, 32, 50), torch.nan, device=target.device), 1.0).isnan().all()


def test_the_mask_follows_torchs_generator_and_not_the_layout_or_padding(target, dropout):
    x = torch.ones(2, 32, 200, device=target.device)
    torch.manual_seed(5)
    first, second = dropout(x, 0.5), dropout(x, 0.5)
    assert not torch.equal(first, second)
    torch.manual_seed(5)
    assert torch.equal(
        dropout(tensors.arranged(x[:, :, :150], "transposed"), 0.5), first[..., :150]
    )


def test_evaluation_leaves_the_generator_alone(target, dropout):
    get_state = torch.get_rng_state if target.device == "cpu" else torch.cuda.get_rng_state
    state = get_state()
    dropout(torch.ones(1, 32, 9, device=target.device), 0.5, training=False)
    assert torch.equal(get_state(), state)


@pytest.mark.parametrize("op", DROPOUT_OPS, ids=str)
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_the_mask(target, op, reentrant):
    if (target.backend, op.name) == ("cuda", "window_attention"):
        pytest.skip("Triton runs this op")
    inputs = target.place(*op.inputs())

    def gradients(function):
        torch.manual_seed(1)
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        function(*leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    assert_all_equal(
        gradients(lambda *leaves: checkpoint(op.call, *leaves, use_reentrant=reentrant)),
        gradients(op.call),
    )


def test_the_generator_shows_no_pattern():
    def signs(seed, offset):
        return keep_mask(seed, offset, (2, 256, 4096), 0.5) * 2.0 - 1

    def assert_unbiased(products, sigmas=4.5):
        assert products.mean().abs() < sigmas / products.numel() ** 0.5

    mask = signs(7, 0)
    for other in (signs(8, 0), signs(7, 1)):
        assert_unbiased(mask * other)
    assert_unbiased(mask[0] * mask[1])
    for shift, axis in itertools.product([1, 2, 16], [1, 2]):
        assert_unbiased(mask * mask.roll(shift, axis))
    # Keys are added, so a weak hash would show at the corners of rectangles.
    assert_unbiased(
        mask[:, ::2, ::2] * mask[:, 1::2, ::2] * mask[:, ::2, 1::2] * mask[:, 1::2, 1::2]
    )
    between_channels = mask[0] @ mask[0].T / 4096 - torch.eye(256)
    assert between_channels.abs().max() < 5.5 / 4096**0.5
    assert mask.mean(1).abs().max() < 5 / 256**0.5
