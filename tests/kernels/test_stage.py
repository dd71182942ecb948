"""The CUDA kernels for stages of up to 64 channels, which need TF32 or half precision."""

import copy
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st

import dass_kernels as dk
from dass.data import read_split
from dass.models import build
from dass.models.stages import _kept as kept_positions
from dass.runs.optimizers import FlatAdam, WeightAverage
from dass.training.batches import Batch
from dass.training.steps import Step
from dass_kernels import dispatch
from dass_kernels.cuda import stage as passes
from dass_kernels.gpu import first_use
from dass_kernels.ops.stage import DUAL_TAPS, Layers, LocalAttention, try_stage
from dass_kernels.reference.stage import Stage, convolution_shapes, whole_stage
from testing import emulation, strategies, tensors
from testing.compare import (
    TF32_TOLERANCE,
    TOLERANCES,
    assert_all_close,
    assert_all_equal,
    assert_close,
    outputs_and_gradients,
)
from testing.models import without_dropout
from testing.ops import OPS
from testing.shared import shared
from testing.targets import DROPOUT_SEED, GPU_TARGETS, Target, default_gpu_dispatch, tf32

LAYER_OPS = [op for op in OPS if op.dilations]
WIDTHS = st.sampled_from([1, 2, 7, 16, 19, 33, 48, 63, 64])


@pytest.fixture(params=GPU_TARGETS[:1], ids=str)
def target(request):
    with request.param.active(), tf32(True):
        yield request.param


@pytest.fixture
def emulated():
    with Target("cuda", "emulated").active(), tf32(True):
        yield


@contextmanager
def stage_calls():
    with mock.patch.object(passes, "forward", wraps=passes.forward) as spy:
        yield spy


def exact_inputs(stage, videos, width, frames):
    """Small integers, so that no precision can flip a ReLU."""
    x = tensors.small_integers(torch.empty(videos, width, frames))
    if stage.has_softmax:
        x = torch.full_like(x, -1000).scatter(1, torch.rand_like(x).topk(min(2, width), 1)[1], 0)
    weights = [torch.empty(shape) for shape in convolution_shapes(stage, width)]
    parts = [
        (tensors.small_integers(w, 2.5 / w[0].numel()), tensors.small_integers(w[:, 0, 0]))
        for w in weights
    ]
    return [x, *(parameter for part in parts for parameter in part)]


def fused(stage, lengths, mask=None, positions=None):
    def call(x, *parameters):
        first, last = 2 * stage.has_entry, len(parameters) - 2 * stage.has_classifier
        attention = None
        if stage.attends:
            options = (stage.position_rate, 2 * stage.radius + 1, stage.scale)
            attention = LocalAttention(positions.to(x), *options)
        return try_stage(
            x,
            Layers(parameters[first:last], *stage[2:7]),
            lengths,
            None if mask is None else mask.to(x),
            softmax=stage.has_softmax,
            entry=parameters[:first] or None,
            attention=attention,
            classifier=parameters[last:] or None,
        )

    return call


@st.composite
def stages(draw):
    is_dual, ends = draw(st.booleans()), draw(st.sampled_from([0, 1, 2, 2]))
    channels, has_classifier = draw(WIDTHS), draw(st.booleans())
    depth, size = draw(st.integers(1, 3)), DUAL_TAPS if is_dual else draw(st.integers(1, 5))
    count, causal = depth * (1 + is_dual), not is_dual and (size % 2 == 0 or draw(st.booleans()))
    rates = st.sampled_from([0.0, 0.5])
    stage = Stage(
        channels,
        draw(WIDTHS) if has_classifier else channels,
        draw(st.lists(strategies.dilations, min_size=count, max_size=count)),
        *(size, causal, is_dual, draw(rates), ends == 2, ends > 0, has_classifier),
        *((True, draw(rates), 10, 1e-4 / channels) if draw(st.integers(0, 2)) == 0 else ()),
    )
    return stage, draw(WIDTHS) if ends else channels


@strategies.given_on_each_target(
    batch=strategies.batches(max_frames=150),
    drawn=stages(),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16]),
    masked=st.booleans(),
)
def test_matches_the_reference(target, batch, drawn, dtype, masked):
    batch.start()
    (stage, width), lengths = drawn, batch.lengths
    x, *parameters = exact_inputs(stage, batch.videos, width, batch.frames)
    mask = torch.randint(2, (batch.videos, 1, batch.frames)).double() if masked else None
    positions = tensors.small_integers(torch.empty(stage.channels, batch.frames)).double()
    grad_y = tensors.small_integers(torch.empty(batch.videos, stage.out_channels, batch.frames))
    inputs = [batch.input(x.to(dtype)), *(parameter.to(dtype) for parameter in parameters)]
    arranged = tensors.arranged(tensors.nan_padded(grad_y.to(dtype), lengths), batch.grad_layout)
    actual = target.run(fused(stage, lengths, mask, positions), inputs, arranged)

    torch.manual_seed(DROPOUT_SEED)
    count = stage.layer_seeds + (stage.position_rate > 0)
    seeds = torch.randint(2**63 - 1, (count,), device=target.device).cpu()
    rest = (lengths, mask, seeds, positions if stage.attends else None)
    expected = outputs_and_gradients(
        lambda x, *parameters: whole_stage(x, stage, parameters, *rest),
        [tensor.double() for tensor in (x, *parameters)],
        grad_y,
    )
    # Without attention, TF32 rounds none of these numbers.
    rounds = dtype == torch.float32 and stage.attends
    assert_all_close(actual, expected, TF32_TOLERANCE if rounds else None)


@pytest.mark.parametrize("op", LAYER_OPS, ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_reach_the_same_frames(target, op, value):
    x, *parameters = op.inputs()
    x[0, 3, 35] = value
    with stage_calls() as calls:
        y, expected = (
            run(op.call, [x, *parameters], x)[0] for run in (target.run, target.reference)
        )
    assert calls.call_count == 1
    assert torch.equal(y.isfinite().all(1).cpu(), expected.isfinite().all(1))
    assert op.name == "dual_residual" or torch.equal(y.isnan().cpu(), expected.isnan())


def test_a_padded_video_gives_exactly_what_it_gives_alone(target):
    stage = Stage(24, 5, [1, 4, 16], 3, False, False, 0.0, True, True, True, True, 0.0, 10, 1e-3)
    x, grad_y, positions = torch.randn(4, 5, 130), torch.randn(4, 5, 130), torch.randn(24, 130)
    parameters = [p for s in convolution_shapes(stage, 5) for p in tensors.convolution(*s)]
    lengths = torch.tensor([37, 0, 130, 1])
    padded = [tensors.nan_padded(tensor, lengths) for tensor in (x, grad_y)]
    together = target.run(
        fused(stage, lengths, None, positions), [padded[0], *parameters], padded[1]
    )
    for video, length in enumerate(lengths.tolist()):
        own = (slice(video, video + 1), slice(None), slice(length))
        if length:
            call = fused(stage, None, None, positions[:, :length])
            alone = target.run(call, [x[own], *parameters], grad_y[own])
            assert_all_equal([result[own] for result in together[:2]], alone[:2])
        assert not any(result[video, :, length:].any() for result in together[:2])


@pytest.mark.parametrize("strides", [(2**31 + 8, 40, 1), (4, 1, 2**26 - 4)])
def test_offsets_past_two_to_the_31(target, strides):
    x, *parameters = LAYER_OPS[0].inputs(2, 4, 40)
    size = 1 + sum((count - 1) * stride for count, stride in zip(x.shape, strides, strict=True))
    storage = torch.UntypedStorage(4 * size, device=target.device)
    spread = torch.empty(0, device=target.device).set_(storage, 0, x.shape, strides).copy_(x)
    results = [target.run(LAYER_OPS[0].call, [u, *parameters], u) for u in (spread, x)]
    assert_all_equal(*results)


MODELS = {
    "dass": ("dass", {"first_dilation": 2}),
    "mstcn2": ("mstcn2", {"first_layers": 3, "attention": "local"}),
    "causal": ("mstcn", {"causal": True}),
    "asrf": ("asrf", {}),
}


def model_and_batch(key, device, channels=12):
    name, options = MODELS[key]
    model = build(name, channels, 5, n_stages=2, n_layers=3, n_features=20, **options).to(device)
    # So that TF32 cannot flip a ReLU, half of them are firmly on and half firmly off.
    for path, part in model.named_modules():
        if path.endswith(("conv_dilated", "conv_fusion")):
            part.weight.data *= 0.2
            part.bias.data = 2 * part.bias.data.sign()
    x, labels = torch.randn(2, channels, 70), torch.randint(5, (2, 70))
    return model, Batch(*(t.to(device) for t in (x, labels, torch.tensor([70, 33]))))


def loss_and_gradient(model, batch, seed=0):
    torch.manual_seed(seed)
    output = model(batch.features, batch.lengths)
    loss = model.loss(output, batch.labels)
    grads = torch.autograd.grad(loss, list(model.parameters()))
    return [loss, output.logits, torch.cat([grad.flatten() for grad in grads])]


@pytest.mark.without_gpu
@pytest.mark.parametrize("key", MODELS)
def test_a_model_drops_what_it_drops_on_the_cpu_backend(emulated, key):
    model, batch = model_and_batch(key, "cpu")
    with stage_calls() as calls:
        actual = loss_and_gradient(model, batch)
    assert calls.call_count == (3 if key == "asrf" else 2)
    with dk.backend("cpu"):
        assert_all_close(actual, loss_and_gradient(model, batch), TF32_TOLERANCE)


@pytest.mark.parametrize("key", MODELS)
@pytest.mark.parametrize("autocast", [False, True])
def test_inference_gives_what_training_gives_in_plain_pytorchs_dtype(target, key, autocast):
    model, (x, _, lengths) = model_and_batch(key, target.device)
    with torch.autocast(target.device, torch.bfloat16, autocast):
        expected = model.eval()(x, lengths).logits
        with torch.inference_mode():
            assert torch.equal(model(x, lengths).logits, expected)
        with dk.backend("reference"):
            plain = model(x, lengths).logits
    assert (expected.dtype, expected.stride()) == (plain.dtype, plain.stride())
    assert_close(expected, plain, TOLERANCES[torch.bfloat16] if autocast else TF32_TOLERANCE)


@pytest.mark.parametrize(
    "name",
    ["stages.0", "stages.0.conv_in", "stages.0.layers", "stage1.conv_out", "stage1.attention"],
)
def test_a_hook_is_still_called(target, name):
    (model, batch), seen = model_and_batch("dass", target.device), []
    expected = loss_and_gradient(model.eval(), batch)
    model.get_submodule(name).register_forward_hook(lambda *arguments: seen.append(arguments))
    assert_all_close(loss_and_gradient(model, batch), expected, TF32_TOLERANCE)
    assert len(seen) == 1


def test_training_can_follow_inference_mode(target):
    kept_positions.cache_clear()
    model, batch = model_and_batch("dass", target.device)
    with torch.inference_mode():
        model(batch.features)
    assert loss_and_gradient(model, batch)[2].isfinite().all()


def test_bad_parameters_are_named_and_never_reach_the_kernels(target):
    stage = dk.nn.SingleStageTCN(5, 8, 3, 2).to(target.device)
    with pytest.raises(ValueError, match="weight must have shape"):
        stage(torch.zeros(1, 6, 9, device=target.device))
    stage.layers[1].conv_in.bias = torch.nn.Parameter(torch.zeros(7, device=target.device))
    with pytest.raises(ValueError, match="b2 must have shape"):
        stage(torch.zeros(1, 5, 9, device=target.device))


def test_a_training_step_on_real_features_matches_the_reference():
    video = read_split(shared("data/gtea_spatialcnn_split1"), 1).train[0]
    x, labels = torch.tensor(video.features())[None], torch.tensor(video.labels)[None]
    model = build(
        "dass", x.shape[1], 11, **without_dropout("dass") | {"n_layers": 10, "n_features": 64}
    )

    def step(model, x):
        model.to(x.device, x.dtype)
        optimizer = FlatAdam([model.parameters()], 1e-3)
        optimizer.flatten_stacks(model)
        (group,) = optimizer.groups
        average = WeightAverage([group.weights])
        optimizer.take_over(average)
        loss = Step(model, optimizer, torch.float32).run(Batch(x, labels.to(x.device), None))
        assert torch.equal(average.means[0], group.weights)
        return [loss, group.grad, *group.moments.values()]

    expected = step(copy.deepcopy(model), x.double())
    with default_gpu_dispatch(checked=True) as device, stage_calls() as calls:
        with warnings.catch_warnings(action="error"):
            actual = step(model, x.to(device))
        assert calls.call_count >= 2
    assert_all_close(actual, expected, TF32_TOLERANCE)


@pytest.fixture
def device():
    with default_gpu_dispatch(checked=True) as name:
        yield name


def test_torch_compile_takes_a_model_on_both_backends_in_one_graph(device):
    torch.compiler.reset()
    model, batch = model_and_batch("dass", device, channels=130)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    with stage_calls() as calls, torch._dynamo.config.patch(error_on_recompile=True):
        for frames in (70, 50):
            x, labels = (tensor[..., :frames].clone() for tensor in batch[:2])
            short = Batch(x, labels, batch.lengths.clamp(max=frames))
            assert_all_equal(*(loss_and_gradient(each, short) for each in (compiled, model)))
    assert calls.call_count >= 8
    chosen = dk.explain(device).ops
    assert [chosen[op].backend for op in chosen if "130/20" in op] == ["triton"]
    with tf32(False), pytest.raises(RuntimeError, match=r"torch\.compiler\.reset"):
        compiled(x, short.lengths)


@pytest.mark.parametrize("named", [False, True])
def test_after_a_failed_check_the_general_kernels_run(monkeypatch, named):
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    right, op = passes.forward, LAYER_OPS[0]
    monkeypatch.setattr(passes, "forward", lambda *a: [2 * (results := right(*a))[0], *results[1:]])
    with default_gpu_dispatch(checked=True) as device:
        inputs = [tensor.to(device) for tensor in op.inputs_for_low_precision()]
        if named:
            with dk.backend("cuda"), pytest.raises(dk.BackendError, match="check of stage"):
                op.call(*inputs)
            return
        with pytest.warns(dk.SlowBackendWarning, match="general kernels.*check of stage"):
            y = op.call(*inputs)
    assert_close(y, op.call(*(tensor.cpu().double() for tensor in inputs)))


@pytest.mark.without_gpu
@pytest.mark.parametrize(
    ("card", "size", "narrow", "overlapped"),
    [
        ("H100", 5, 1, 3),
        ("RTX 3090", 3, 1, 0),
        ("RTX 3090", 5, 1, 0),
        ("H100", 7, 0, 0),
        ("T4", 3, 0, 0),
    ],
)
def test_each_card_gets_the_kernels_that_it_can_run(emulated, card, size, narrow, overlapped):
    stage, x = dk.nn.SingleStageTCN(5, 8, 3, 3, kernel_size=size).eval(), torch.randn(1, 5, 40)
    before = emulation.cuda_state().overlapped
    with nullcontext() if card == "H100" else emulation.card(card), stage_calls() as calls:
        y = stage(x)
    assert (calls.call_count, emulation.cuda_state().overlapped - before) == (narrow, overlapped)
    with dk.backend("reference"):
        assert_close(y, stage.double()(x.double()), None if card == "T4" else TF32_TOLERANCE)
