"""The residual, dual and attention layers with other activations, and looking ahead."""

import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F

import dass_kernels as dk
from dass_kernels.gpu import first_use
from dass_kernels.ops.attention_residual import attention_layers
from dass_kernels.reference.activation import NAMES
from testing import tensors
from testing.compare import (
    TF32_TOLERANCE,
    assert_all_close,
    assert_close,
    outputs_and_gradients,
)
from testing.targets import TARGETS, default_gpu_dispatch, tf32
from tests.kernels.test_attention_residual import inputs_for, layer, uneven_mask

LENGTHS = torch.tensor([70, 33])
IN_TORCH = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": torch.nn.GELU("tanh"),
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": F.elu,
    dk.Activation("leaky_relu", -0.5): torch.nn.LeakyReLU(-0.5),
    dk.Activation("elu", 0.3): torch.nn.ELU(0.3),
}


@pytest.fixture(params=[target for target in TARGETS if target.backend != "cuda"], ids=str)
def activating(request):
    """The targets that have every activation."""
    with request.param.active():
        yield request.param


def exact(*values):
    return [tensors.small_integers(value, 3 / value[0].numel()) for value in values]


def through_a_layer(target, activation, values):
    """The activation's values and derivatives, from a layer whose hidden bias is `values`."""
    eye = torch.eye(len(values))[..., None]
    x, zeros, eye = target.place(torch.zeros(1, len(values), 1), 0 * eye, eye)

    def call(bias):
        return dk.dilated_residual(x, zeros, bias, eye, None, 1, activation=activation)[0, :, 0]

    return [result.cpu() for result in target.run(call, [values], torch.ones(len(values)))]


@pytest.mark.parametrize("activation", IN_TORCH, ids=str)
def test_each_activation_is_torchs_to_float32(activating, activation):
    sizes = torch.cat([torch.linspace(0, 7, 24), torch.tensor([1e-20, 1e-4, 0.2, 0.39, 0.41])])
    sizes = torch.cat([sizes, torch.tensor([20, 100, 1e30])])
    values = torch.cat([sizes, -sizes])
    y, slopes = through_a_layer(activating, activation, values)
    expected = outputs_and_gradients(IN_TORCH[activation], [values.double()], torch.ones(64))
    scale = 1 if activation == "sigmoid" else values.abs()
    assert ((y - expected[0]).abs() <= 5e-7 * scale).all()
    assert (slopes - expected[1]).abs().max() <= 1e-6
    # On a GPU, ln 0 and the like are silent. The interpreter's NumPy is not.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for special in torch.tensor([[torch.inf], [-torch.inf], [torch.nan]]):
            y, _ = through_a_layer(activating, activation, special)
            assert_close(y, IN_TORCH[activation](special.double()), 1e-6)


@pytest.mark.parametrize(
    ("activation", "channels", "taps", "side"),
    [("gelu", 24, 3, {}), ("sigmoid", 7, 2, {"ahead": True}), ("silu", 70, 3, {"causal": True})],
)
def test_a_stack(activating, activation, channels, taps, side):
    torch.set_num_threads(2)
    x, grad_y = (tensors.nan_padded(u, LENGTHS) for u in torch.randn(2, 2, channels, 70))
    options = {"dropout": 0.25, "training": True, "lengths": LENGTHS, "mask": uneven_mask(2, 70)}

    def stack(x, *parameters):
        layers = tensors.in_fours(parameters)
        return dk.dilated_stack(x, layers, [1, 8], activation=activation, **side, **options)

    inputs = [x, *tensors.layers(2, channels, taps)]
    y, *_ = activating.check(stack, inputs, grad_y)
    with torch.no_grad():
        torch.manual_seed(1234)
        assert torch.equal(stack(*activating.place(*inputs)), y)
    if activating.backend == "triton" and channels <= 64:
        with tf32(True):  # which has the kernels for narrow layers
            activating.check(stack, inputs, grad_y, TF32_TOLERANCE)


@pytest.mark.parametrize(("taps", "dilations"), [(3, [1, 8]), (4, [30, 2])])
def test_looking_ahead_is_causal_in_a_mirror(target, taps, dilations):
    x, grad_y = tensors.small_integers(torch.empty(2, 1, 20, 70))

    def ahead(x, *parameters):
        return dk.dilated_stack(x, tensors.in_fours(parameters), dilations, ahead=True)

    def mirrored(x, *parameters):
        layers = tensors.in_fours([p.flip(2) if p.dim() == 3 else p for p in parameters])
        return dk.dilated_stack(x.flip(2), layers, dilations, causal=True).flip(2)

    inputs = [x, *exact(*tensors.layers(2, 20, taps))]
    expected = target.reference(mirrored, inputs, grad_y)
    assert_all_close(target.check(ahead, inputs, grad_y), expected)
    with tf32(True):
        assert_all_close(target.run(ahead, inputs, grad_y), expected, TF32_TOLERANCE)


@pytest.mark.parametrize(
    ("sizes", "side", "activation"),
    [
        ((3, 3), "centred", "relu"),
        ((3, 3), "centred", "gelu"),
        ((3, 3), "causal", "relu"),
        ((5, 1), "centred", "relu"),
        ((2, 4), "ahead", "sigmoid"),
    ],
)
def test_a_dual_layer(target, sizes, side, activation):
    if target.backend == "cuda" and activation != "relu":
        pytest.skip("the CUDA kernels have only ReLU")
    x, grad_y = tensors.small_integers(torch.empty(2, 2, 12, 70))
    parameters = [p for size in sizes for p in tensors.convolution(12, 12, size)]
    inputs = [x, *exact(*parameters, *tensors.convolution(12, 24, 1))]
    mask, sides = uneven_mask(2, 70), {} if side == "centred" else {side: True}

    def dual(*inputs, **options):
        return dk.dual_residual(
            *inputs, (16, 2), activation=activation, mask=mask, **sides, **options
        )

    def plain(x, w1, b1, w2, b2, *fusion):
        both = []
        for weight, bias, dilation in ((w1, b1, 16), (w2, b2, 2)):
            reach = (weight.shape[2] - 1) * dilation
            left = {"centred": reach // 2, "causal": reach, "ahead": 0}[side]
            both.append(F.conv1d(F.pad(x, (left, reach - left)), weight, bias, dilation=dilation))
        return (x + IN_TORCH[activation](F.conv1d(torch.cat(both, 1), *fusion))) * mask[:, :1]

    assert_all_close(target.run(dual, inputs, grad_y), target.reference(plain, inputs, grad_y))
    inputs[0], options = tensors.nan_padded(x, LENGTHS), {"dropout": 0.5, "training": True}
    target.check(lambda *inputs: dual(*inputs, lengths=LENGTHS, **options), inputs, grad_y)


@pytest.mark.parametrize(("activation", "decodes"), [("gelu", False), ("sigmoid", True)])
def test_an_attention_layer(activating, activation, decodes):
    torch.set_num_threads(2)
    x, memory, *parameters = inputs_for(frames=70, memory=decodes)
    options = {"lengths": LENGTHS, "mask": uneven_mask(2, 70) if decodes else None}
    call = layer(4, activation=activation, dropout=0.25, training=True, **options)
    activating.check(call, [tensors.nan_padded(x, LENGTHS), memory, *parameters], x)


def test_the_attention_layers_definition_has_both_activations():
    x, _, *parameters = (t if t is None else t.double() for t in inputs_for(frames=30))
    dilated, query, key, value, out, last = pairs = list(
        zip(parameters[::2], parameters[1::2], strict=True)
    )
    gated = F.gelu(F.conv1d(x, *dilated, padding=4, dilation=4))
    qkv = [F.conv1d(F.instance_norm(gated), *pair) for pair in (query, key, value)]
    attended = F.gelu(dk.window_attention(*qkv, 4, blocks="released"))
    expected = x + F.conv1d(gated + F.conv1d(attended, *out), *last)
    assert_close(dk.attention_residual(x, pairs, 4, activation="gelu"), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu_triton_takes_them_after_its_check(dtype, monkeypatch):
    monkeypatch.setattr(first_use, "_verdicts", {})
    x, _, *parameters = inputs_for(1, 8, 9, 4, 4)
    with default_gpu_dispatch(checked=True) as device, warnings.catch_warnings(action="error"):
        x, *parameters = (t.to(device, dtype).requires_grad_() for t in (x, *parameters))
        pairs = list(zip(parameters[::2], parameters[1::2], strict=True))
        dk.dilated_residual(x, *pairs[0], *pairs[5], 2, activation="silu")
        attention_layers(x, [pairs], [4], activation="gelu")
    checked = [
        (backend, variant.op, variant.has[-1]) for backend, variant, *_ in first_use._verdicts
    ]
    assert checked == [("triton", "dilated_stack", "silu"), ("triton", "attention_stack", "gelu")]


def test_the_cuda_kernels_refuse_another_activation():
    target = next(target for target in TARGETS if target.backend == "cuda")
    with target.active(), pytest.raises(dk.BackendError, match="no activation but ReLU"):
        inputs = target.place(torch.ones(1, 4, 9), *tensors.layers(1, 4))
        dk.dilated_residual(*inputs, 1, activation="gelu")


def test_they_compile_in_one_graph():
    x, _, *parameters = inputs_for(1, 8, 20, 4, 4)

    def both(x, *parameters):
        x = dk.dilated_residual(
            x,
            *parameters[:2],
            *parameters[-2:],
            2,
            ahead=True,
            activation=dk.Activation("elu", 0.5),
        )
        return layer(activation="gelu")(x, None, *parameters)

    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    assert_all_close(*(outputs_and_gradients(f, [x, *parameters], x) for f in (compiled, both)))


@pytest.mark.parametrize(
    "module",
    [
        lambda **options: dk.nn.SingleStageTCN(6, 8, 3, 2, **options),
        lambda **options: dk.nn.DualDilatedLayer(4, 1, 6, **options),
    ],
    ids=["stage", "dual"],
)
def test_modules_apply_it_fused_or_hooked_and_old_pickles_have_relu(module):
    x, own, plain = torch.randn(1, 6, 20), module(activation="tanh").eval(), module().eval()
    plain.load_state_dict(own.state_dict())
    fused, with_relu = own(x), plain(x)
    assert (fused - with_relu).abs().max() > 0.01
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_close(own(x), fused)
    with default_gpu_dispatch() as device:
        assert_close(own.to(device)(x.to(device)), fused, TF32_TOLERANCE)
    for child in plain.modules():
        vars(child).pop("activation", None)
    assert torch.equal(pickle.loads(pickle.dumps(plain))(x), with_relu)


def test_a_stream_refuses_another_activation():
    with pytest.raises(ValueError, match="only ReLU"):
        dk.CausalStream([dk.nn.SingleStageTCN(2, 2, 2, 1, causal=True, activation="gelu")])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "mish"}, ValueError, ", ".join(NAMES)),
        ({"activation": F.gelu}, TypeError, "a name or an Activation"),
        ({"activation": dk.Activation("gelu", 0.1)}, ValueError, "gelu has no slope"),
        ({"activation": dk.Activation("elu", torch.nan)}, ValueError, "finite"),
        ({"causal": True, "ahead": True}, ValueError, "both causal and ahead"),
    ],
)
def test_bad_options_are_named(options, error, message):
    x = torch.zeros(1, 4, 9)
    with pytest.raises(error, match=message):
        dk.dilated_residual(x, *tensors.layers(1, 4), 1, **options)
    with pytest.raises(error, match=message):
        dk.dual_residual(x, *tensors.dual_layer(4), (1, 2), **options)
