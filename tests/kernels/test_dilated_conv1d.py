import pytest
import torch
from hypothesis import strategies as st

import dass_kernels as dk
from testing import strategies, tensors


@strategies.given_on_each_target(
    batch=strategies.batches(),
    in_channels=strategies.widths,
    out_channels=strategies.widths,
    kernel_size=strategies.kernel_sizes,
    dilation=strategies.dilations,
    causal=st.booleans(),
    biased=st.booleans(),
)
def test_matches_the_reference(
    target, batch, in_channels, out_channels, kernel_size, dilation, causal, biased
):
    batch.start()
    x = batch.input(torch.randn(batch.videos, in_channels, batch.frames))
    weight, bias = tensors.convolution(out_channels, in_channels, kernel_size)
    target.check(
        lambda *inputs: dk.dilated_conv1d(*inputs, dilation, causal=causal, lengths=batch.lengths),
        [x, weight, bias if biased else None],
        batch.grad(out_channels),
    )


@strategies.given_on_each_target(
    batch=strategies.batches(),
    in_channels=strategies.widths | st.just(300),
    out_channels=strategies.widths,
    rate=strategies.rates,
)
def test_the_projection_matches_the_reference(target, batch, in_channels, out_channels, rate):
    batch.start()
    x = batch.input(0.5 + torch.randn(batch.videos, in_channels, batch.frames))
    weight, bias = tensors.convolution(out_channels, in_channels, 1)
    # The offsets keep a result of one element from cancelling to less than its own rounding.
    target.check(
        lambda *inputs: dk.projection(*inputs, dropout=rate, training=True, lengths=batch.lengths),
        [x, weight, 4 + bias],
        batch.grad(out_channels),
    )


def test_a_causal_kernel_may_be_even(target):
    target.check(
        lambda *inputs: dk.dilated_conv1d(*inputs, 3, causal=True),
        [torch.randn(1, 5, 30), *tensors.convolution(6, 5, 2)],
        torch.randn(1, 6, 30),
    )


@pytest.mark.parametrize(
    ("weight", "bias", "dilation", "message"),
    [
        ((4, 3, 3), (4,), 1, r"weight must have shape \(4, 2, 3\)"),
        ((4, 2), (4,), 1, "weight must be"),
        ((4, 2, 3), (3,), 1, "bias must have shape"),
        ((4, 2, 4), (4,), 1, "must be odd"),
        ((4, 2, 3), (4,), 0, "dilation"),
        ((4, 2, 3), (4,), 2**40, "dilation"),
    ],
)
def test_bad_arguments_are_named(weight, bias, dilation, message):
    with pytest.raises(ValueError, match=message):
        dk.dilated_conv1d(torch.zeros(1, 2, 9), torch.zeros(weight), torch.zeros(bias), dilation)


def test_mixed_dtypes_are_refused_as_torch_refuses_them():
    with pytest.raises(TypeError, match=r"weight is torch\.float64"):
        dk.dilated_conv1d(torch.zeros(1, 2, 9), torch.zeros(2, 2, 3).double(), None, 1)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_projection_can_choose_its_layout(target, layout, channels_last):
    def project(*inputs):
        return dk.projection(*inputs, channels_last=channels_last)

    inputs = [tensors.arranged(torch.randn(2, 7, 30), layout), *tensors.convolution(5, 7, 1)]
    grad_y = torch.randn(2, 5, 30)
    for y in (
        target.check(project, inputs, grad_y)[0],
        target.reference(project, inputs, grad_y)[0],
    ):
        assert y.stride() == ((150, 1, 5) if channels_last else (150, 30, 1))


@pytest.mark.parametrize("frames", [20, 21])
def test_a_projection_of_many_channels_with_nan_in_its_padding(target, frames):
    x, parameters, lengths = (
        torch.randn(2, 1030, frames),
        tensors.convolution(5, 1030, 1),
        torch.tensor([20, 7]),
    )

    def project(weight, bias):
        padded = tensors.nan_padded(x, lengths).to(weight)
        return dk.projection(padded, weight, bias, dropout=0.5, training=True, lengths=lengths)

    target.check(project, parameters, torch.randn(2, 5, frames))
