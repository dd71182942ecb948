import functools
import itertools

import pytest
import torch
from hypothesis import strategies as st

import dass_kernels as dk
from dass_kernels import cpu
from testing import strategies, tensors
from testing.compare import assert_all_close, assert_all_equal
from testing.targets import Target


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


# The CPU's bundles of frames, which need 16 channels and 64 frames.
@pytest.fixture(params=cpu.instruction_sets())
def on_the_cpu(request):
    with Target("cpu", request.param).active():
        yield Target("cpu", request.param)


LONG_KERNELS = [(2, True), (4, True), (5, True), (7, True), (5, False), (7, False), (25, False)]
long_kernels = pytest.mark.parametrize(("taps", "causal"), LONG_KERNELS)


@long_kernels
def test_bundles_at_every_dilation_and_length(on_the_cpu, taps, causal):
    lengths = torch.tensor([403, 63, 64, 0, 194, 257])
    x, grad_y = (tensors.nan_padded(torch.randn(6, width, 403), lengths) for width in (17, 19))
    parameters = tensors.convolution(19, 17, taps)
    for dilation in (1, 2, 3, 7, 16, 47, 49, 64, 120, 500):
        convolve = functools.partial(dk.dilated_conv1d, dilation=dilation, causal=causal)
        padded = functools.partial(convolve, lengths=lengths)
        torch.set_num_threads(3)
        together = on_the_cpu.run(padded, [x, *parameters], grad_y)
        torch.set_num_threads(1)
        assert_all_close(together, on_the_cpu.reference(padded, [x, *parameters], grad_y))
        for video in (1, 4):
            own = (slice(video, video + 1), slice(None), slice(lengths[video]))
            alone = on_the_cpu.run(convolve, [x[own], *parameters], grad_y[own])
            assert_all_equal([result[own] for result in together[:2]], alone[:2])


@pytest.mark.parametrize(("widths", "taps"), [((300, 270), 3), ((530, 230), 9)])
def test_wide_weights_are_taken_in_chunks(on_the_cpu, widths, taps):
    inputs = [torch.randn(1, widths[0], 70), *tensors.convolution(widths[1], widths[0], taps)]
    on_the_cpu.check(lambda *t: dk.dilated_conv1d(*t, 2), inputs, torch.randn(1, widths[1], 70))


@pytest.mark.parametrize(("dilations", "layout"), [((1, 9), "transposed"), ((5, 4), "contiguous")])
def test_a_wide_dual_layer_is_taken_in_two_sweeps(on_the_cpu, dilations, layout):
    x, parameters = torch.randn(2, 130, 203), tensors.dual_layer(130)
    lengths = torch.tensor([203, 30])
    tensors.steer_dual_clear_of_zero(x, parameters, dilations, lengths)
    on_the_cpu.check(
        lambda *inputs: dk.dual_residual(*inputs, dilations, lengths=lengths),
        [tensors.arranged(tensors.nan_padded(x, lengths), layout), *parameters],
        torch.randn_like(x),
    )


@long_kernels
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_stay_within_their_taps(on_the_cpu, taps, causal, value):
    x, grad_y = torch.randn(2, 4, 16, 150)
    for video in range(4):
        x[video, 3, 70 + 2 * video] = grad_y[video, 5, 90 + 2 * video] = value
    convolve = functools.partial(dk.dilated_conv1d, dilation=2, causal=causal)
    inputs = [x, *tensors.convolution(16, 16, taps)]
    actual = on_the_cpu.run(convolve, inputs, grad_y)[:2]
    expected = on_the_cpu.reference(convolve, inputs, grad_y)[:2]
    assert_all_close(actual, expected)
    assert_all_equal([u.isnan() for u in actual], [u.isnan() for u in expected])


@pytest.mark.parametrize("taps", [2, 3, 4, 5, 7, 25])
def test_later_frames_do_not_even_round_a_causal_result(on_the_cpu, taps):
    x, parameters = torch.randn(1, 16, 100), tensors.convolution(16, 16, taps)
    convolve = functools.partial(dk.dilated_conv1d, dilation=1, causal=True)
    y = convolve(x, *parameters)
    for now, value in itertools.product(range(60, 64), (1e3, torch.nan)):
        changed, grad_y = x.clone(), torch.randn_like(x)
        changed[..., now:], grad_y[..., now:] = value, 0
        changed_y, grad_x, *_ = on_the_cpu.run(convolve, [changed, *parameters], grad_y)
        assert torch.equal(changed_y[..., :now], y[..., :now])
        assert not grad_x[..., now:].any()


@pytest.mark.parametrize("dilation", [1, 2, 8])
@pytest.mark.parametrize("side", [0, -1])
def test_a_long_kernels_taps_in_the_padding_get_exactly_no_gradient(on_the_cpu, dilation, side):
    x, grad_y = torch.randn(1, 16, 224), torch.zeros(1, 16, 224)
    grad_y[..., side] = torch.randn(16)
    inputs = [x, *tensors.convolution(16, 16, 9)]
    grad = on_the_cpu.run(lambda *t: dk.dilated_conv1d(*t, dilation), inputs, grad_y)[2]
    grad = grad.flip(2) if side else grad
    assert grad[..., 4:].all() and not grad[..., :4].any()
