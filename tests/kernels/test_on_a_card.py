"""Faults that only a real GPU can show."""

import pytest
import torch

import dass_kernels as dk
from dass.models import build
from testing import tensors
from testing.compare import assert_all_close, assert_all_equal, outputs_and_gradients
from testing.ops import DROPOUT_OPS, OPS
from testing.targets import GPU_TARGETS, tf32

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=GPU_TARGETS, ids=str)
def target(request):
    """With TF32, as by default, since the narrow stage's kernels need it."""
    with request.param.active(), tf32(True):
        yield request.param


def captured(function):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = function()

    def replay():
        graph.replay()
        return [result.clone() for result in results]

    return replay


def test_kernels_run_on_the_current_stream(target, op):
    x, *parameters = target.place(*op.inputs())
    expected = outputs_and_gradients(op.call, [x, *parameters], x)
    late = torch.full_like(x, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would start during this wait, and read NaN.
        torch.cuda._sleep(200_000_000)
        late.copy_(x)
        actual = outputs_and_gradients(op.call, [late, *parameters], late)
    torch.cuda.synchronize()
    assert_all_equal(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_tensors_device(target, op):
    inputs = op.inputs()
    second = [tensor.to("cuda:1") for tensor in inputs]
    actual = outputs_and_gradients(op.call, second, inputs[0])
    assert torch.cuda.current_device() == 0
    assert_all_close(actual, target.run(op.call, inputs, inputs[0]))


@pytest.mark.parametrize("op", OPS + DROPOUT_OPS, ids=str)
def test_nothing_waits_for_the_device(target, op):
    lengths, *inputs = target.place(torch.tensor([70, 9]), *op.inputs())

    def run():
        return outputs_and_gradients(lambda *t: op.call(*t, lengths=lengths), inputs, inputs[0])

    run()
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    asleep = torch.cuda.Event()
    asleep.record()
    run()
    assert not asleep.query()


def test_a_graph_replays_with_new_inputs_and_lengths(target, op):
    lengths, *inputs = target.place(torch.tensor([70, 70]), *op.inputs())

    def run():
        return outputs_and_gradients(lambda *t: op.call(*t, lengths=lengths), inputs, inputs[0])

    replay = captured(run)
    inputs[0].normal_()
    lengths[0] = 11
    assert_all_equal(replay(), run())


@pytest.mark.parametrize("op", DROPOUT_OPS, ids=str)
def test_two_replays_drop_different_elements(target, op):
    inputs = target.place(*op.inputs())
    replay = captured(lambda: outputs_and_gradients(op.call, inputs, inputs[0]))
    assert not torch.equal(replay()[0], replay()[0])


def test_two_hundred_lengths_compile_no_new_triton_kernel():
    triton = pytest.importorskip("triton")
    model, compiled = build("dass", 6, 3, n_stages=2, n_layers=4).cuda(), []

    def step(frames):
        model(torch.randn(1, 6, frames, device="cuda")).logits.sum().backward()

    with GPU_TARGETS[1].active(), triton.knobs.runtime.scope():
        step(19)
        triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details)
        for frames in range(20, 220):
            step(frames)
    assert not compiled


@pytest.mark.parametrize("name", ["dass", "mstcn2", "asformer"])
@pytest.mark.parametrize("videos", [1, 8])
@pytest.mark.filterwarnings("error::dass_kernels.SlowBackendWarning")
def test_overlapped_launches_do_not_race(name, videos):
    model, x = build(name, 2048, 19).cuda().eval(), torch.randn(videos, 2048, 3000, device="cuda")

    def run():
        logits = model(x).logits
        return [
            logits.detach(),
            *torch.autograd.grad(logits.square().mean(), list(model.parameters())),
        ]

    expected, replay = run(), captured(run)
    for _ in range(10):
        assert_all_equal(run(), expected)
        assert_all_equal(replay(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "sizes", [(19, 64), (64, 19), (72, 72), (100, 100), (256, 256), (2048, 64)]
)
def test_the_widths_that_triton_has_miscompiled(target, sizes, dtype):
    inputs = [torch.empty(2, sizes[0], 300), *tensors.convolution(*sizes[::-1], 1)]
    x, *parameters = (tensors.small_integers(tensor).to(dtype) for tensor in inputs)
    for layout in ("contiguous", "transposed"):
        grad_y = tensors.small_integers(torch.empty(2, sizes[1], 300))
        target.check(dk.projection, [tensors.arranged(x, layout), *parameters], grad_y)


def test_torch_compile_takes_one_graph(target, op):
    torch.compiler.reset()
    inputs = op.inputs()
    compiled = torch.compile(op.call, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_all_equal(
        target.run(compiled, inputs, inputs[0]), target.run(op.call, inputs, inputs[0])
    )
