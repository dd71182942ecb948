"""The CPU kernels, where they round their products' operands to bfloat16."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given

import dass_kernels as dk
from dass_kernels import cpu
from testing import strategies, tensors
from testing.compare import TOLERANCES, assert_all_close, outputs_and_gradients
from testing.targets import TARGETS

pytestmark = pytest.mark.skipif(not cpu.has_bfloat16(), reason="needs an AMD CPU with AVX-512 BF16")


@given(
    batch=strategies.batches(max_frames=500),
    inputs=strategies.widths,
    outputs=strategies.widths,
    taps=strategies.st.sampled_from([1, 3, 5]),
    dilation=strategies.dilations,
)
def test_small_integers_lose_nothing(batch, inputs, outputs, taps, dilation):
    batch.start()
    shapes = [(batch.videos, n, batch.frames) for n in (inputs, outputs)]
    x, grad_y, *parameters = (
        tensors.small_integers(torch.empty(shape))
        for shape in (*shapes, (outputs, inputs, taps), (outputs,))
    )
    with TARGETS[0].active(), cpu.bfloat16_products():
        TARGETS[0].check(
            lambda *own: dk.dilated_conv1d(*own, dilation, lengths=batch.lengths),
            [batch.input(x), *parameters],
            batch.input(grad_y),
        )


@pytest.mark.parametrize("channels", [33, 64])
def test_each_op_is_as_near_as_bfloat16_allows(op, channels):
    inputs = op.inputs_for_low_precision(channels, 300)
    with TARGETS[0].active(), cpu.bfloat16_products():
        TARGETS[0].check(op.call, inputs, torch.randn_like(inputs[0]), TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("threads", [1, 3])
def test_it_rounds_as_torch_does_and_only_in_its_own_block_and_thread(threads):
    torch.set_num_threads(threads)
    x, weight, grad_y = torch.randn(1, 64, 576), torch.randn(64, 64, 1), torch.randn(1, 64, 576)

    def run(change=lambda own: own):
        return outputs_and_gradients(
            lambda *own: dk.projection(*own, None), [change(x), change(weight)], change(grad_y)
        )

    exact = run()
    with cpu.bfloat16_products(), ThreadPoolExecutor(1) as other:
        rounded, elsewhere = run(), other.submit(run).result()
    assert_all_close(rounded, run(lambda own: own.bfloat16().float()))
    assert torch.equal(elsewhere[0], exact[0]) and torch.equal(run()[0], exact[0])
