import pytest
import torch
from hypothesis import strategies as st

import dass_kernels as dk
from testing import strategies, tensors
from testing.compare import assert_all_close, assert_close, outputs_and_gradients


@strategies.given_on_each_target(
    batch=strategies.batches(),
    channels=strategies.widths,
    kernel_size=strategies.kernel_sizes,
    dilations=st.lists(strategies.dilations, min_size=1, max_size=4),
    causal=st.booleans(),
    rate=strategies.rates,
)
def test_matches_the_reference(target, batch, channels, kernel_size, dilations, causal, rate):
    batch.start()
    x = batch.input(torch.randn(batch.videos, channels, batch.frames))
    parameters = tensors.layers(len(dilations), channels, kernel_size)
    drop = target.dropout(rate)
    tensors.steer_clear_of_zero(x, parameters, dilations, causal, batch.lengths, drop)

    def stack(x, *parameters):
        options = {"dropout": rate, "training": True, "causal": causal, "lengths": batch.lengths}
        return dk.dilated_stack(x, tensors.in_fours(parameters), dilations, **options)

    target.check(stack, [x, *parameters], batch.grad(channels))


@pytest.mark.parametrize(
    ("channels", "dilations", "layout"), [(24, [3], "transposed"), (70, [1, 8, 40], "stepped")]
)
def test_a_mask_multiplies_each_layers_result_and_not_the_input(
    target, channels, dilations, layout
):
    x, grad_y = tensors.small_integers(torch.empty(2, 2, channels, 110))
    parameters = tensors.layers(len(dilations), channels)
    parameters = [tensors.small_integers(p, 3 / p[0].numel()) for p in parameters]
    mask, lengths = torch.randint(3, (2, 5, 110)) / 2, torch.tensor([110, 70])

    def at_once(x, *parameters):
        layers = tensors.in_fours(parameters)
        return dk.dilated_stack(x, layers, dilations, lengths=lengths, mask=mask)

    def in_turn(x, *parameters):
        for layer, dilation in zip(tensors.in_fours(parameters), dilations, strict=True):
            x = dk.dilated_residual(x, *layer, dilation, lengths=lengths) * mask[:, :1]
        return x

    inputs = [tensors.arranged(x, layout), *parameters]
    with dk.backend("reference"):
        expected = outputs_and_gradients(in_turn, [tensor.double() for tensor in inputs], grad_y)
    assert_all_close(target.check(at_once, inputs, grad_y), expected)


@pytest.mark.parametrize(
    ("mask", "message"),
    [(torch.ones(1, 9), "mask must be"), (torch.ones(1, 1, 9).requires_grad_(), "no gradient")],
)
def test_a_bad_mask_is_named(mask, message):
    with pytest.raises(ValueError, match=message):
        dk.dilated_residual(torch.zeros(1, 4, 9), *tensors.layers(1, 4), 1, mask=mask)


def test_a_whole_stage_matches_the_reference(target):
    dilations = [2**layer for layer in range(10)]
    x, parameters = torch.randn(1, 64, 600 if target.emulated else 1500), tensors.layers(10, 64)
    tensors.steer_clear_of_zero(x, parameters, dilations)
    target.check(
        lambda x, *parameters: dk.dilated_stack(x, tensors.in_fours(parameters), dilations),
        [x, *parameters],
        torch.randn_like(x),
    )


def test_a_stack_is_its_layers_in_turn(target):
    def in_turn(x, *parameters):
        for layer, dilation in zip(tensors.in_fours(parameters), [1, 8, 3], strict=True):
            x = dk.dilated_residual(x, *layer, dilation)
        return x

    def at_once(x, *parameters):
        return dk.dilated_stack(x, tensors.in_fours(parameters), [1, 8, 3])

    inputs, grad_y = [torch.randn(2, 33, 120), *tensors.layers(3, 33)], torch.randn(2, 33, 120)
    assert_all_close(target.run(at_once, inputs, grad_y), target.run(in_turn, inputs, grad_y))


def test_biases_are_optional(target):
    w1, _, w2, _ = tensors.layers(1, 7)
    x, grad_y = torch.randn(2, 1, 7, 20)
    target.check(lambda *inputs: dk.dilated_residual(*inputs, 2), [x, w1, None, w2, None], grad_y)


def test_a_relu_input_of_exactly_zero_passes_no_gradient(target):
    w1, b1, w2, b2 = tensors.layers(1, 4)
    x = torch.zeros(1, 4, 9)
    target.check(lambda *inputs: dk.dilated_residual(*inputs, 1), [x, w1, 0 * b1, w2, b2], x + 1)


def test_a_causal_stack_never_sees_the_future(target):
    x, *parameters = target.place(torch.randn(1, 8, 60), *tensors.layers(2, 8, 5))
    layers = tensors.in_fours(parameters)
    changed = torch.cat([x[:, :, :40], x[:, :, 40:] + 1], 2)
    first, second = (dk.dilated_stack(u, layers, [1, 4], causal=True) for u in (x, changed))
    assert_close(second[:, :, :40], first[:, :, :40], 0)
    assert (first[:, :, 40] != second[:, :, 40]).all()


def test_a_layer_saves_two_tensors_of_its_size(target):
    x, *parameters = target.place(
        torch.randn(1, 24, 100, requires_grad=True), *tensors.layers(3, 24)
    )
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: x):
        dk.dilated_stack(x, tensors.in_fours(parameters), [1, 2, 4], dropout=0.5, training=True)
    seed = 1
    assert sum(sizes) <= 3 * 2 * x.numel() + sum(p.numel() for p in parameters) + seed


@pytest.mark.parametrize(
    ("layers", "dilations", "message"),
    [
        ([], [], "one or more layers"),
        (tensors.layers(2, 4), [1], "a dilation for each"),
        (tensors.layers(1, 5), [1], "w1 must have shape"),
        (tensors.layers(1, 4, 3) + tensors.layers(1, 4, 5), [1, 2], "w1 must have shape"),
    ],
)
def test_bad_layers_are_named(layers, dilations, message):
    with pytest.raises(ValueError, match=message):
        dk.dilated_stack(torch.zeros(1, 4, 9), tensors.in_fours(layers), dilations)


def test_a_stack_of_forty_layers(target):
    x, *parameters = (
        tensors.small_integers(t, 0.3) / 2 for t in (torch.empty(1, 2, 9), *tensors.layers(40, 2))
    )
    tensors.steer_clear_of_zero(x, parameters, [1] * 40)
    target.check(
        lambda x, *p: dk.dilated_stack(x, tensors.in_fours(p), [1] * 40), [x, *parameters], x + 1
    )
