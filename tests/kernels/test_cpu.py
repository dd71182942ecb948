"""What is particular to the CPU backend."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dass_kernels as dk
from dass_kernels import cpu
from testing import tensors
from testing.compare import assert_all_close, assert_all_equal, outputs_and_gradients


def test_the_instruction_set_is_the_best_that_torch_finds():
    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    assert cpu.native.instruction_set() == (expected or "portable")


@pytest.mark.parametrize("threads", [2, 5, 16])
def test_the_thread_count_changes_only_the_rounding_of_weight_gradients(op, threads):
    inputs = op.inputs(3, 24, 500)
    results = []
    for count in (1, threads):
        torch.set_num_threads(count)
        results.append(outputs_and_gradients(op.call, inputs, inputs[0]))
    # That one's weights are folded by torch's matrix product, whose rounding follows the threads.
    if op.name != "dual_residual":
        assert_all_equal(results[0][:2], results[1][:2])
    assert_all_close(*results)


def test_python_threads_can_call_at_once(op):
    cases = [op.inputs(1, 64, 1000 + index) for index in range(8)]

    def run(inputs):
        return outputs_and_gradients(op.call, inputs, inputs[0])

    with ThreadPoolExecutor(4) as pool:
        for together, inputs in zip(list(pool.map(run, cases)), cases, strict=True):
            assert_all_close(together, run(inputs))


def test_denormals_work_again_after_a_call(op):
    op.call(*op.inputs())
    assert (torch.full((100_000,), 1e-40) * 2 > 0).all()


def test_saved_activations_past_two_to_the_31():
    depth, channels, frames = 520, 16, 131_072
    assert depth * 2 * channels * frames > 2**31
    x = torch.zeros(1, channels, frames)
    x[:, :, :20] = torch.randn(channels, 20)
    parameters = [p / 8 for p in tensors.layers(depth, channels)]

    def stack(x, *parameters):
        layers = tensors.in_fours(parameters)
        return dk.dilated_stack(x, layers, [2] * depth, lengths=torch.tensor([20]))

    y, grad_x, *grads = outputs_and_gradients(stack, [x, *parameters], x)
    dk.empty_cache()
    expected = outputs_and_gradients(stack, [x[:, :, :20], *parameters], x[:, :, :20])
    assert_all_equal([y[:, :, :20], grad_x[:, :, :20], *grads], expected)


def test_kept_memory_stays_near_one_steps_need_and_can_be_freed():
    stage = dk.nn.SingleStageTCN(8, 64, 8, 4)
    dk.empty_cache()
    for frames in range(500, 4001, 100):
        stage(torch.randn(1, 8, frames)).sum().backward()
    saved = 4 * 2 * 64 * 4000 * 4
    assert saved <= dk.empty_cache() <= 3 * saved
    assert dk.empty_cache() == 0


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
def test_frames_pair_up_at_every_dilation_and_length(threads, causal):
    torch.set_num_threads(threads)
    lengths = torch.tensor([301, 63, 64, 193, 0, 256])
    x, grad_y = torch.randn(2, 6, 5, 301)
    inputs = [tensors.nan_padded(x, lengths), *tensors.convolution(5, 5, 3)]
    for dilation in [*range(1, 9), 31, 47, 48, 49, 63, 64, 96, 100, 128, 150, 151, 300, 301]:
        convolve = functools.partial(
            dk.dilated_conv1d, dilation=dilation, causal=causal, lengths=lengths
        )
        assert_all_close(
            outputs_and_gradients(convolve, inputs, grad_y),
            outputs_and_gradients(convolve, [tensor.double() for tensor in inputs], grad_y),
        )


@pytest.mark.parametrize(("frames", "tap"), [(slice(0, 8), 0), (slice(-8, None), 2)])
def test_a_tap_that_reads_only_padding_gets_exactly_no_gradient(frames, tap):
    x, grad_y = torch.randn(1, 16, 203), torch.zeros(1, 16, 203)
    grad_y[..., frames] = torch.randn(16, 8)
    inputs = [x, *tensors.convolution(16, 16, 3)]
    grad = outputs_and_gradients(lambda *t: dk.dilated_conv1d(*t, 8), inputs, grad_y)[2]
    assert grad[:, :, 1].all() and not grad[:, :, tap].any()


@pytest.mark.parametrize("threads", [2, 3, 5])
def test_threads_may_part_a_batch_at_any_frame(threads):
    def stack(x, *parameters):
        layers, options = tensors.in_fours(parameters), {"dropout": 0.5, "training": True}
        torch.manual_seed(0)
        return dk.dilated_stack(x, layers, [3, 50, 128], lengths=lengths, **options)

    parameters = tensors.layers(3, 16)
    for frames in range(380, 780, 7):
        x, lengths = torch.randn(2, 16, frames), torch.tensor([frames // 9, frames])
        results = []
        for count in (1, threads):
            torch.set_num_threads(count)
            results.append(outputs_and_gradients(stack, [x, *parameters], x))
        assert_all_equal(results[0][:2], results[1][:2])
        assert_all_close(*results)


@pytest.mark.parametrize(("frames", "threads"), [(40, 2), (40, 16), (150, 7)])
def test_threads_without_frames_pack_the_next_layer_meanwhile(frames, threads):
    def stack(x, *parameters):
        return dk.dilated_stack(x, tensors.in_fours(parameters), [1, 2, 4, 8, 16])

    inputs, results = [torch.randn(1, 100, frames), *tensors.layers(5, 100)], []
    for count in (1, *[threads] * 5):
        torch.set_num_threads(count)
        results.append(outputs_and_gradients(stack, inputs, inputs[0]))
        assert_all_equal(results[0][:2], results[-1][:2])
        assert_all_close(results[0], results[-1])
