import pytest
import torch

import dass_kernels as dk
from dass_kernels import cpu
from testing.compare import assert_close


@pytest.fixture(params=[*cpu.instruction_sets(), "reference"])
def way(request):
    is_plain = request.param == "reference"
    with dk.backend("reference") if is_plain else cpu.instruction_set(request.param):
        yield


@pytest.mark.parametrize(
    ("channels", "classes", "kernel_size"), [(1, 70, 2), (24, 5, 3), (70, 19, 5), (16, 2, 1)]
)
def test_pieces_of_any_size_give_what_the_stages_give(way, channels, classes, kernel_size):
    stages = [
        dk.nn.SingleStageTCN(inputs, channels, classes, depth, kernel_size=kernel_size, causal=True)
        for inputs, depth in ((300, 7), (classes, 2))
    ]
    stages[0].layers[1].conv_in.bias = None
    stages[1].conv_in.weight.data *= 10
    stream, x = dk.CausalStream(stages), torch.randn(300, 400).T
    parts = [stream.push(part) for part in x.split([1, 0, 2, 47, 49, 1, 200, 100])]
    expected = x.T[None].double()
    for stage in stages:
        expected = stage.double().eval()(expected).softmax(1)
    assert_close(torch.cat(parts), expected[0].T)
    assert stream.push(x[:1] * torch.nan).isnan().all()


def test_what_cannot_stream_is_refused():
    stage = dk.nn.SingleStageTCN(5, 8, 3, 2, causal=True)
    with pytest.raises(ValueError, match="causal layers"):
        dk.CausalStream([dk.nn.SingleStageTCN(5, 8, 3, 2)])
    with pytest.raises(ValueError, match="for 3 channels"):
        dk.CausalStream([stage, stage])
    with pytest.raises(ValueError, match=r"expected \(frames, 5\)"):
        dk.CausalStream([stage]).push(torch.zeros(3, 6))
