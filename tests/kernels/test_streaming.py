import pytest
import torch

import dass_kernels as dk
from dass_kernels import cpu
from tests.support import tensors
from tests.support.compare import assert_close


@pytest.fixture(params=[*cpu.instruction_sets(), "reference"])
def way(request):
    is_plain = request.param == "reference"
    with dk.backend("reference") if is_plain else cpu.instruction_set(request.param):
        yield


@pytest.mark.parametrize(("channels", "kernel_size"), [(1, 2), (24, 3), (70, 5)])
def test_pieces_of_any_size_give_the_causal_stack(way, channels, kernel_size):
    dilations, x = [1, 70, 8], torch.randn(400, channels)
    parameters = tensors.layers(3, channels, kernel_size)
    doubles = [parameter.double() for parameter in parameters]
    parameters[1] = doubles[1] = None
    stream = dk.StackStream(tensors.in_fours(parameters), dilations)
    parts = [stream.push(part) for part in x.split([1, 0, 2, 47, 49, 1, 200, 100])]
    expected = dk.dilated_stack(
        x.T[None].double(), tensors.in_fours(doubles), dilations, causal=True
    )
    assert_close(torch.cat(parts), expected[0].T)
    with pytest.raises(ValueError, match="expected"):
        stream.push(torch.zeros(3, channels + 1))
