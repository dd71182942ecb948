import pytest
import torch
import torch.nn.functional as F

from dass_kernels.ops.linear import linear
from testing.compare import assert_all_close, assert_close, outputs_and_gradients

# More rows than outputs, fewer, and too few products for the kernel.
SHAPES = [(701, 139, 61), (61, 139, 701), (7, 5, 3)]


@pytest.mark.parametrize(("rows", "ins", "outs"), SHAPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_matches_torch(rows, ins, outs, transposed, biased):
    matrices = [torch.randn(ins, n).T if transposed else torch.randn(n, ins) for n in (rows, outs)]
    inputs, grad = matrices + [torch.randn(outs)] * biased, torch.randn(rows, outs)
    assert_all_close(
        outputs_and_gradients(linear, inputs, grad),
        outputs_and_gradients(F.linear, [own.double() for own in inputs], grad),
    )


@pytest.mark.parametrize(("rows", "ins", "outs"), SHAPES)
@pytest.mark.parametrize("rounded", [0, 1])
def test_takes_mixed_dtypes_under_autocast(rows, ins, outs, rounded):
    inputs = [torch.randn(rows, ins), torch.randn(outs, ins), torch.randn(outs)]
    inputs[rounded] = inputs[rounded].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y = linear(*inputs)
    assert y.dtype == torch.bfloat16
    assert_close(y, F.linear(*(own.double() for own in inputs)))
