"""ASFormer's layer as one op, against its definition from the other ops."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import dass_kernels as dk
from dass.models import build
from dass_kernels.gpu import first_use
from dass_kernels.ops.attention_residual import attention_layers
from testing import tensors
from testing.compare import (
    TF32_TOLERANCE,
    TOLERANCES,
    assert_all_close,
    assert_all_equal,
    assert_close,
)
from testing.hosts.attending import AttentionLayer
from testing.targets import GPU_TARGETS, TARGETS, tf32


def inputs_for(videos=2, channels=24, frames=230, keys=12, values=12, memory=False):
    """Small integers before the first ReLU, so that it never falls on the other side."""
    x = tensors.small_integers(torch.randn(videos, channels, frames))
    weight, bias = tensors.convolution(channels, channels, 3)
    parameters = [tensors.small_integers(weight, 6 / channels), tensors.small_integers(bias) + 0.5]
    for outputs, width in [(keys, channels)] * 2 + [(values, channels), (channels, values)]:
        parameters += [torch.randn(outputs, width, 1) / width**0.5, torch.randn(outputs)]
    parameters += tensors.convolution(channels, channels, 1)
    return [x, torch.randn_like(x) if memory else None, *parameters]


def layer(block=4, **options):
    def call(x, memory, *parameters):
        # The keys' bias moves no softmax, so its gradient is rounding. This gives it a size.
        nudge = parameters[5].sum() * (x.detach() == 1)
        convolutions = list(zip(parameters[::2], parameters[1::2], strict=True))
        return dk.attention_residual(x, convolutions, block, memory=memory, **options) + nudge

    return call


def uneven_mask(videos, frames):
    """Holes, one wider than a window, and values below and above 1. Only one row may count."""
    mask = torch.randint(5, (videos, 2, frames)).clamp(max=3) / 4
    mask[mask == 0.75], mask[0, 0, 10:28], mask[:, 0, 5] = 1, 0, 1.5
    return mask


@pytest.fixture(params=[target for target in TARGETS if target.backend != "cuda"], ids=str)
def target(request):
    with request.param.active():
        yield request.param


@pytest.mark.parametrize("memory", [False, True])
@pytest.mark.parametrize(
    ("block", "blocks"), [(1, "released"), (2, "released"), (16, "corrected"), (128, "released")]
)
def test_it_is_its_definition(target, block, blocks, memory):
    torch.set_num_threads(3)
    inputs = inputs_for(memory=memory, frames=70 if target.emulated else 230)
    call = layer(block, blocks=blocks, alpha=0.3)
    actual = target.run(call, inputs, inputs[0])
    expected = target.reference(call, inputs, inputs[0])
    # A frame that sees only itself gives its query and key no gradient but rounding.
    kept = [i for i in range(len(actual)) if block > 1 or not 4 + memory <= i < 7 + memory]
    assert_all_close([actual[i] for i in kept], [expected[i] for i in kept])


@pytest.mark.parametrize(("blocks", "decodes"), [("released", False), ("corrected", True)])
def test_masked_layers_equal_asformer_as_users_write_it(target, blocks, decodes):
    sizes, options = [1, 4], {"corrected": blocks == "corrected", "asserts": False, "cut": "unfold"}
    hosts = [AttentionLayer(size, 12, 0.7, decodes, **options).double().eval() for size in sizes]
    x, memory, grad_y = torch.randn(3, 2, 12, 38)
    mask, parameters = uneven_mask(2, 38), [p for host in hosts for p in host.parameters()]
    leaves = [x.double().requires_grad_(), memory.double().requires_grad_(), *parameters]
    y = leaves[0]
    for host in hosts:
        y = host(y, leaves[1], mask.double())
    expected = torch.autograd.grad(y, leaves, grad_y.double(), materialize_grads=True)

    def call(x, memory, *parameters):
        pairs = list(zip(parameters[::2], parameters[1::2], strict=True))
        options = {"alpha": 0.7, "blocks": blocks, "mask": mask.to(x.device)}
        return attention_layers(x, [pairs[:6], pairs[6:]], sizes, memory=memory, **options)

    inputs = [x, memory if decodes else None, *(p.detach().float() for p in parameters)]
    actual = target.run(call, inputs, grad_y)
    assert_all_close(actual[: 2 + decodes], [y, *expected[: 1 + decodes]])
    # Some gradients are only rounding, so the parameters' are compared as one.
    assert_close(*(torch.cat([g.flatten() for g in own[-24:]]) for own in (actual, expected)))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (64, 32, 32), (33, 150, 5), (20, 3, 140)])
def test_widths_with_dropout(target, sizes):
    inputs = inputs_for(1, sizes[0], 20 if target.emulated else 100, *sizes[1:])
    target.check(layer(dropout=0.5, training=True), inputs, torch.randn_like(inputs[0]))


# Triton's stack refuses the second, which is then built from the other ops.
@pytest.mark.parametrize("sizes", [(21, 3, 35), (7, 66, 5)])
def test_a_mask_with_dropout_and_padding(target, sizes):
    torch.set_num_threads(3)
    frames = 35 if target.emulated else 230
    inputs, lengths = inputs_for(2, sizes[0], frames, *sizes[1:]), torch.tensor([frames, 14])
    mask = tensors.nan_padded(uneven_mask(2, frames), lengths)
    call = layer(dropout=0.5, training=True, alpha=0.3, lengths=lengths, mask=mask)
    y, *_ = target.check(call, inputs, torch.randn_like(inputs[0]))
    assert y.isfinite().all()


@pytest.mark.parametrize("kind", [torch.float32, torch.bool])
def test_under_autocast_the_mask_promotes_the_result(target, kind):
    x, _, *parameters = inputs_for(1, frames=30)
    x, *parameters = target.place(x.bfloat16(), *parameters)
    layers = [list(zip(parameters[::2], parameters[1::2], strict=True))] * 2
    mask = uneven_mask(1, 30).to(kind)
    with torch.autocast(target.device, torch.bfloat16), torch.no_grad():
        y = attention_layers(x, layers, [2, 4], mask=mask)
    assert y.dtype == (x * mask[:, :1].to(x.device)).dtype
    with dk.backend("reference"):
        expected = attention_layers(x.float(), layers, [2, 4], mask=mask)
    assert_close(y, expected, TOLERANCES[torch.bfloat16])


def test_the_first_use_check_runs_the_masked_kernels():
    target = GPU_TARGETS[1]
    x, _, *parameters = target.place(*inputs_for(1, 8, 9, 4, 4))
    with target.active(checked=True), mock.patch.object(first_use, "_verdicts", {}):
        from dass_kernels.triton import attention_stack

        def forward_with_rounded_mask(x, memory, parameters, lengths, mask, *rest):
            return forward(x, memory, parameters, lengths, mask.ceil(), *rest)

        forward, call = attention_stack.forward, layer(mask=x)
        call(x, None, *parameters)
        with (
            mock.patch.object(attention_stack, "forward", forward_with_rounded_mask),
            pytest.raises(dk.BackendError, match=r"memory, mask\) on \S+ the output is off"),
        ):
            call(x, x, *parameters)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_the_output_keeps_the_layout(target, layout):
    x, _, *parameters = target.place(*inputs_for(frames=20))
    x = tensors.arranged(x, layout)
    convolutions = list(zip(parameters[::2], parameters[1::2], strict=True))
    assert dk.attention_residual(x, convolutions, 4, memory=x).stride() == x.stride()


def test_a_padded_video_gives_exactly_what_it_gives_alone(target):
    torch.set_num_threads(2)
    frames = 50 if target.emulated else 230
    lengths = torch.tensor([frames * 3 // 5 - 1, 0, frames, 1])
    x, memory, *parameters = inputs_for(4, frames=frames, memory=True)
    grad_y = torch.randn_like(x)
    padded = [tensors.nan_padded(tensor, lengths) for tensor in (x, memory, grad_y)]
    together = target.run(layer(lengths=lengths), [*padded[:2], *parameters], padded[2])
    for video, length in enumerate(lengths.tolist()):
        own = (slice(video, video + 1), slice(None), slice(length))
        alone = target.run(layer(), [x[own], memory[own], *parameters], grad_y[own])
        assert_all_equal(
            [result[video, None] for result in together[:3]],
            [F.pad(result, (0, frames - length)) for result in alone[:3]],
        )


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU draws other seeds than the CPU")
def test_a_whole_model_on_triton_drops_what_it_drops_on_the_cpu_backend():
    model, results = build("asformer", 6, 3, n_stages=2, n_layers=3, n_features=10), []
    x, labels, lengths = torch.randn(2, 6, 20), torch.randint(3, (2, 20)), torch.tensor([20, 9])
    for target in (GPU_TARGETS[1], TARGETS[0]):
        torch.manual_seed(0)
        with target.active():
            loss = model.loss(model(x, lengths), labels)
            grads = torch.autograd.grad(loss, list(model.parameters()))
        results.append([loss, torch.cat([grad.flatten() for grad in grads])])
    assert_all_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stage_on_triton_is_one_op_unless_a_layer_is_hooked(dtype):
    target, seen = GPU_TARGETS[1], []
    model = build("asformer", 6, 3, n_stages=1, n_layers=3, n_features=10).to(target.device).eval()
    x = torch.randn(1, 6, 20, device=target.device)
    with (
        target.active(),
        tf32(True),
        torch.autocast(target.device, torch.bfloat16, dtype != x.dtype),
    ):
        expected = model(x).logits
        (stack, _), *_ = expected.grad_fn.next_functions
        assert (stack.name(), stack.next_functions[0][0].name()) == (
            "_StackBackward",
            "_ConvBackward",
        )
        with torch.inference_mode():
            assert torch.equal(model(x).logits, expected)
            model.stage1.layers[1].register_forward_hook(lambda *arguments: seen.append(arguments))
            tolerance = max(TF32_TOLERANCE, TOLERANCES[dtype])
            assert_close(model(x).logits, expected, tolerance)
            with dk.backend("reference"):
                assert_close(expected, model(x).logits, tolerance)
    assert expected.dtype == dtype and len(seen) == 2


def test_a_stage_on_triton_compiles_in_one_graph():
    torch.compiler.reset()
    target = GPU_TARGETS[1]
    call = layer(mask=torch.rand(1, 1, 9))
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    x, _, *parameters = inputs_for(1, frames=9)
    with target.active():
        assert_all_equal(*(target.run(f, [x, x, *parameters], x) for f in (compiled, call)))


def test_it_compiles_in_one_graph_for_every_length():
    compiled = torch.compile(layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    for frames in (50, 77):
        x, _, *parameters = inputs_for(frames=frames)
        x.requires_grad_()
        results = [call(x, x, *parameters) for call in (compiled, layer())]
        assert_all_close(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in results))


def test_bad_arguments_are_refused():
    x, _, *parameters = inputs_for()
    convolutions = list(zip(parameters[::2], parameters[1::2], strict=True))
    with pytest.raises(ValueError, match="a weight and a bias for each"):
        dk.attention_residual(x, convolutions[:5], 4)
    with pytest.raises(ValueError, match="out's weight must have shape"):
        dk.attention_residual(x, [*convolutions[:4], *convolutions[5:] * 2], 4)
    with pytest.raises(ValueError, match="memory must have shape"):
        dk.attention_residual(x, convolutions, 4, memory=x[..., :9])
    with pytest.raises(ValueError, match="1 or even"):
        dk.attention_residual(x, convolutions, 3)
    with pytest.raises(ValueError, match="mask must be"):
        dk.attention_residual(x, convolutions, 4, mask=x[..., :9])
    with pytest.raises(ValueError, match="2 layers need as many block sizes"):
        attention_layers(x, [convolutions] * 2, [4])
