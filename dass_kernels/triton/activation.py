"""The elementwise activations, on float32 tiles.

`CODE` is `Activation.code` of dass_kernels/reference/activation.py, which defines them. The kernels
compare instead of taking a maximum, which would turn NaN into a number.
"""

import triton
import triton.language as tl


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """e^x − 1 for x ≤ 0. Near zero, the subtraction would leave few digits."""
    near = tl.where(x > -0.4, x, 0.0)
    series = 1 / 24 + near * (1 / 120 + near * (1 / 720 + near * (1 / 5040)))
    series = near * (1 + near * (0.5 + near * (1 / 6 + near * series)))
    return tl.where(x > -0.4, series, tl.exp(x) - 1)


@triton.jit
def _sigmoid(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    small = tl.exp(-tl.abs(x))
    upper = 1 / (1 + small)
    return tl.where(x < 0, small * upper, upper), small * upper * upper


@triton.jit
def _value_and_derivative(
    x: tl.tensor, slope: tl.tensor, CODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if CODE == 0:  # relu
        value, derivative = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif CODE == 1:  # leaky_relu
        derivative = tl.where(x > 0, 1.0, slope)
        value = x * derivative
    elif CODE == 5:  # tanh
        less = _expm1(-2 * tl.abs(x))
        size = -less / (2 + less)
        value, derivative = tl.where(x < 0, -size, size), 1 - size * size
    elif CODE == 6:  # sigmoid
        value, derivative = _sigmoid(x)
    elif CODE == 7:  # elu
        value = tl.where(x > 0, x, slope * _expm1(-tl.abs(x)))
        derivative = tl.where(x > 0, 1.0, slope * tl.exp(-tl.abs(x)))
    else:
        # The rest are x · gate(x). The gate is flat long before this bound on the square.
        square = tl.where(tl.abs(x) > 100, 100.0, x)
        square *= square
        if CODE == 2:  # gelu
            gate = 0.5 + 0.5 * tl.erf(x * 0.70710678)
            density = 0.39894228 * tl.exp(-0.5 * square)
        elif CODE == 3:  # gelu_tanh
            gate, density = _sigmoid(x * (1.59576912 + 0.07135482 * square))
            density *= 1.59576912 + 3 * 0.07135482 * square
        else:  # silu
            gate, density = _sigmoid(x)
        value, derivative = x * gate, gate + x * density
    return value, derivative


@triton.jit
def activate(x: tl.tensor, slope: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    value, _ = _value_and_derivative(x, slope, CODE)
    return value


@triton.jit
def activation_grad(
    x: tl.tensor, grad: tl.tensor, slope: tl.tensor, CODE: tl.constexpr
) -> tl.tensor:
    """The gradient of the activation's input `x`. ReLU selects, so a closed unit stops a NaN."""
    if CODE == 0:
        grad = tl.where(x <= 0, 0.0, grad)
    else:
        _, derivative = _value_and_derivative(x, slope, CODE)
        grad *= derivative
    return grad
