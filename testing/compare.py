"""The one comparison, and the one table of tolerances, for every test of every backend."""

import torch

# The largest error, as a share of the float64 reference's largest magnitude.
TOLERANCES = {
    torch.float64: 1e-11,
    torch.float32: 2e-5,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}
# Triton's TF32 products truncate each operand to 11 bits.
TF32_TOLERANCE = 1e-2
# The golden vectors were themselves computed in float32.
GOLDEN_OUTPUT, GOLDEN_GRADIENT = 1e-4, 1e-3


def assert_close(actual, expected, tolerance=None, name="result"):
    """NaN and infinity must be in the same places."""
    assert actual.shape == expected.shape, name
    tolerance = TOLERANCES[actual.dtype] if tolerance is None else tolerance
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    finite = expected.isfinite()
    assert torch.equal(actual.isfinite(), finite), f"{name}: not finite in the same places"
    if finite.any():
        error, size = (actual - expected)[finite].abs().max(), expected[finite].abs().max()
        assert error <= tolerance * size, f"{name}: off by {error:.3g}, beside a size of {size:.3g}"


def outputs_and_gradients(function, inputs, grad_y):
    leaves = [None if t is None else t.detach().requires_grad_() for t in inputs]
    y = function(*leaves)
    wanted = [leaf for leaf in leaves if leaf is not None]
    return [y.detach(), *torch.autograd.grad(y, wanted, grad_y.to(y.device, y.dtype))]


def assert_all_close(actual, expected, tolerance=None):
    names = ["output", *(f"gradient {index}" for index in range(len(expected) - 1))]
    for got, wanted, name in zip(actual, expected, names, strict=True):
        assert_close(got, wanted, tolerance, name)


def assert_all_equal(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert torch.equal(got.cpu(), wanted.cpu())
