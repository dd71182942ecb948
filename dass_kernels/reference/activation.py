"""The elementwise activations that the layers take."""

import math
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

# An activation's code is its place here. csrc/cpu/calls.h and triton/activation.py rely on that.
NAMES = ("relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid", "elu")
_DEFAULT_SLOPES = {"leaky_relu": 0.01, "elu": 1.0}


class Activation(NamedTuple):
    """An elementwise activation. Where an op takes one, a bare name means torch's default slope.

    Attributes:
        name: "relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid" or "elu".
        slope: Leaky ReLU's slope or ELU's alpha. The others have none.
    """

    name: str
    slope: float = 0.0

    @property
    def code(self) -> int:
        """The number by which the kernels know the activation."""
        return NAMES.index(self.name)

    @property
    def flags(self) -> dict[str, Any]:
        """For `Variant.of`. ReLU is the plain form, and is not listed."""
        return {self.name: self.name != "relu"}


RELU = Activation("relu")


def checked_activation(activation: str | Activation) -> Activation:
    if activation == RELU and isinstance(activation, Activation):
        return activation  # Modules ask once per layer and call.
    if isinstance(activation, str):
        activation = Activation(activation, _DEFAULT_SLOPES.get(activation, 0.0))
    elif not isinstance(activation, Activation):
        raise TypeError(f"activation must be a name or an Activation, not {activation!r}")
    name, slope = activation
    if name not in NAMES:
        raise ValueError(f"activation must be one of {', '.join(NAMES)}, not {name!r}")
    if not isinstance(slope, int | float) or not -math.inf < slope < math.inf:
        raise ValueError(f"the slope of {name} must be a finite number, not {slope!r}")
    if slope != 0 and name not in _DEFAULT_SLOPES:
        raise ValueError(f"{name} has no slope, but got {slope}")
    return Activation(name, float(slope))


def activate(x: Tensor, activation: Activation) -> Tensor:
    name, slope = activation
    if name == "relu":
        return F.relu(x)
    if name == "leaky_relu":
        return F.leaky_relu(x, slope)
    if name == "elu":
        return F.elu(x, slope)
    if name == "silu":
        return F.silu(x)
    if name in ("gelu", "gelu_tanh"):
        return F.gelu(x, approximate="none" if name == "gelu" else "tanh")
    return x.tanh() if name == "tanh" else x.sigmoid()
