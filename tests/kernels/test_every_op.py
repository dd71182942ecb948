"""Shapes, strides and values that have tripped other kernel packages."""

import pytest
import torch
import torch.nn.functional as F

import dass_kernels as dk
from testing import tensors
from testing.compare import (
    TOLERANCES,
    assert_all_close,
    assert_all_equal,
    assert_close,
    outputs_and_gradients,
)
from testing.ops import OPS


@pytest.mark.parametrize("channels", [1, 24, 33, 256, 512])
def test_widths(target, op, channels):
    # The interpreter's time goes by tiles, and two of them each way already take every path.
    is_interpreted = target.emulated and target.backend == "triton"
    inputs = op.inputs(1, channels // 4 + 8 if is_interpreted and channels > 64 else channels, 40)
    target.check(op.call, inputs, torch.randn_like(inputs[0]))


@pytest.mark.parametrize("frames", [0, 1, 2, 8, 17])
def test_videos_shorter_than_the_dilation_or_window(target, op, frames):
    inputs = (
        [torch.randn(2, 24, 0), *op.parameters(24)] if frames == 0 else op.inputs(frames=frames)
    )
    target.check(op.call, inputs, torch.randn_like(inputs[0]))


@pytest.mark.parametrize("lengths", [None, torch.zeros(0, dtype=torch.long)])
def test_an_empty_batch(target, op, lengths):
    x = torch.zeros(0, 24, 30)
    target.check(lambda *inputs: op.call(*inputs, lengths=lengths), [x, *op.parameters(24)], x)


def test_a_padded_video_gives_exactly_what_it_gives_alone(target, op):
    lengths = torch.tensor([37, 0, 130, 1], dtype=torch.int32)
    x, *parameters = op.inputs(4, 24, 130)
    grad_y = torch.randn_like(x)
    together = target.run(
        lambda *inputs: op.call(*inputs, lengths=lengths),
        [tensors.nan_padded(x, lengths), *parameters],
        tensors.nan_padded(grad_y, lengths),
    )
    for video, length in enumerate(lengths.tolist()):
        own = (slice(video, video + 1), slice(None), slice(length))
        alone = target.run(op.call, [x[own], *parameters], grad_y[own])
        assert_all_equal(
            [result[video, None] for result in together[:2]],
            [F.pad(result, (0, 130 - length)) for result in alone[:2]],
        )


@pytest.mark.parametrize(
    "consume",
    [
        lambda y: y.sum().reshape(1),
        lambda y: y.sum(2).square().sum().reshape(1),
        lambda y: torch.cat([y, y + 1], 1).square().sum().reshape(1),
        lambda y: y.transpose(1, 2).contiguous().square().sum().reshape(1),
    ],
    ids=["sum", "sum-over-frames", "cat", "transpose"],
)
def test_upstream_gradients_that_are_not_contiguous(target, op, consume):
    def function(*inputs):
        return consume(op.call(*inputs))

    inputs = op.inputs()
    actual, expected = (
        run(function, inputs, torch.ones(1)) for run in (target.run, target.reference)
    )
    assert_all_close(actual[1:], expected[1:])


def test_parameters_that_are_not_contiguous(target, op):
    x, *parameters = op.inputs()
    stepped = [torch.stack([p, p + torch.nan], -1)[..., 0] for p in parameters]
    target.check(op.call, [x, *stepped], torch.randn_like(x))


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_the_output_keeps_the_layout(target, op, layout):
    x, *parameters = op.inputs()
    x = tensors.arranged(x, layout)
    for run in (target.run, target.reference):
        assert run(op.call, [x, *parameters], x)[0].stride() == x.stride()


# Attention's NaN spreads over a tile, and its own tests bound that.
exact_about_nan = pytest.mark.parametrize(
    "op", [op for op in OPS if "attention" not in op.name], ids=str
)


@exact_about_nan
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_reach_the_output(target, op, value):
    x, *parameters = op.inputs()
    x[0, 3, 35] = value
    y, expected = (run(op.call, [x, *parameters], x)[0] for run in (target.run, target.reference))
    assert not expected[0].isfinite().all() and expected[1].isfinite().all()
    if op.name == "dual_residual" and value in (torch.inf, -torch.inf):
        # Folded weights keep an infinity's sign, where the reference's two steps make NaN of it.
        y, expected = (u.where(u.isfinite().all(1, keepdim=True), torch.nan) for u in (y, expected))
    assert_close(y, expected)
    assert torch.equal(y.isnan().cpu(), expected.isnan())


@exact_about_nan
def test_nan_in_the_gradient_goes_where_the_reference_sends_it(target, op):
    inputs = op.inputs()
    grad_y = torch.randn_like(inputs[0])
    grad_y[0, 3, 35] = torch.nan
    assert target.check(op.call, inputs, grad_y)[1].isnan().any()


def test_twenty_passes_are_bit_equal(target, op):
    torch.set_num_threads(3)
    inputs = op.inputs(1, 24, 520)
    grad_y = torch.randn_like(inputs[0])
    first = target.run(op.call, inputs, grad_y)
    for _ in range(1 if target.emulated else 19):
        assert_all_equal(target.run(op.call, inputs, grad_y), first)


@pytest.mark.parametrize(
    ("channels", "dtype"), [(24, torch.float32), (24, torch.float16), (72, torch.float16)]
)
def test_inference_gives_what_training_gives(target, op, channels, dtype):
    inputs = target.place(*(tensor.to(dtype) for tensor in op.inputs(1, channels)))
    expected = target.run(op.call, inputs, inputs[0])[0]
    with torch.inference_mode():
        assert torch.equal(op.call(*inputs), expected)


def test_each_input_can_be_the_only_one_with_a_gradient(target, op):
    inputs = target.place(*op.inputs())
    grad_y = torch.randn_like(inputs[0])
    _, *expected = target.run(op.call, inputs, grad_y)
    for index in range(min(len(inputs), 5)):
        leaves = [t.detach().requires_grad_(i == index) for i, t in enumerate(inputs)]
        op.call(*leaves).backward(grad_y)
        assert torch.equal(leaves[index].grad, expected[index])


def test_backward_can_run_twice_and_the_output_can_change_in_place(target, op):
    x, *parameters = target.place(*op.inputs())
    y = op.call(x.requires_grad_(), *parameters)
    # Attention saves its output, as torch's does.
    y = y if op.name == "window_attention" else y.mul_(2)
    grad_y = torch.randn_like(y)
    kept = grad_y.clone()
    first, second = (torch.autograd.grad(y, x, grad_y, retain_graph=True) for _ in range(2))
    assert_all_equal([*first, grad_y], [*second, kept])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(target, op, dtype):
    inputs = [tensor.to(dtype) for tensor in op.inputs_for_low_precision()]
    results = target.check(op.call, inputs, torch.randn_like(inputs[0]))
    assert {result.dtype for result in results} == {dtype}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lengths", [None, torch.tensor([70, 9])], ids=["whole", "padded"])
@pytest.mark.parametrize("biased", [True, False])
def test_autocast_gives_the_dtypes_of_plain_pytorch(target, op, dtype, lengths, biased):
    def plain(*inputs):
        return op.call(*inputs, lengths=lengths)

    autocast = torch.autocast(target.device, torch.bfloat16)(plain)
    x, *parameters = op.inputs_for_low_precision()
    inputs = [x.to(dtype), *(p if biased or p.dim() > 1 else None for p in parameters)]
    grad_y = torch.randn_like(x)
    actual = target.run(autocast, inputs, grad_y)
    with dk.backend("reference"):
        expected = outputs_and_gradients(autocast, target.place(*inputs), grad_y)
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    assert_all_close(actual, target.reference(plain, inputs, grad_y), TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("strides", [(2**31 + 5, 40, 1), (40, 2**30 + 5, 1), (3, 1, 2**26 - 5)])
def test_offsets_past_two_to_the_31(target, op, strides):
    x, *parameters = op.inputs(2, 3, 40)
    size = 1 + sum((count - 1) * stride for count, stride in zip(x.shape, strides, strict=True))
    assert size > 2**31
    # Only the pages that are touched take memory.
    storage = torch.UntypedStorage(4 * size, device=target.device)
    spread = torch.empty(0, device=target.device).set_(storage, 0, x.shape, strides).copy_(x)
    assert_all_close(
        target.run(op.call, [spread, *parameters], spread), target.run(op.call, [x, *parameters], x)
    )


def test_a_second_derivative_raises(target, op):
    x, *parameters = target.place(*op.inputs())
    y = op.call(x.requires_grad_(), *parameters)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("lengths", "error"),
    [
        (torch.tensor([71, 3]), ValueError),
        (torch.tensor([-1, 3]), ValueError),
        (torch.tensor([3]), ValueError),
        (torch.tensor([3.0, 3.0]), TypeError),
        ([3, 3], TypeError),
    ],
)
def test_bad_lengths_are_refused(op, lengths, error):
    with pytest.raises(error, match="lengths"):
        op.call(*op.inputs(), lengths=lengths)


def test_an_input_without_a_batch_axis_is_refused(op):
    x, *parameters = op.inputs()
    with pytest.raises(ValueError, match="batch, channels, frames"):
        op.call(x[0], *parameters)
