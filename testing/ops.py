"""A small call of each op, for the behaviour that they all share."""

from collections.abc import Callable
from dataclasses import dataclass

import dass_kernels as dk
from testing import tensors


@dataclass(frozen=True)
class Op:
    name: str
    call: Callable  # (x, *parameters, lengths=None)
    parameters: Callable  # (channels) -> list
    dilations: tuple = ()
    rate: float = 0.0

    def __str__(self):
        return self.name

    def inputs(self, videos=2, channels=24, frames=70, lengths=None, drop=None):
        x, parameters = tensors.smooth(videos, channels, frames), self.parameters(channels)
        if self.name == "dual_residual":
            tensors.steer_dual_clear_of_zero(x, parameters, self.dilations, lengths)
        elif self.dilations:
            tensors.steer_clear_of_zero(x, parameters, self.dilations, False, lengths, drop)
        return [x, *parameters]

    def inputs_for_low_precision(self, channels=24, frames=70):
        x, *parameters = self.inputs(channels=channels, frames=frames)
        if not self.dilations:
            return [x, *parameters]
        sparse = [tensors.small_integers(p, 3 / p[0].numel()) for p in parameters]
        return [tensors.small_integers(x), *sparse]


def _ltam(x, lengths=None):
    return dk.ltam(x, 21, scale="mean", lengths=lengths)


def _conv(x, weight, bias, lengths=None):
    return dk.dilated_conv1d(x, weight, bias, 4, lengths=lengths)


def _projection(rate):
    def call(x, weight, bias, lengths=None):
        return dk.projection(x, weight, bias, dropout=rate, training=True, lengths=lengths)

    return Op("projection", call, lambda width: tensors.convolution(width, width, 1), rate=rate)


def _residual(x, *parameters, lengths=None):
    return dk.dilated_residual(x, *parameters, 2, lengths=lengths)


def _stack(rate):
    def call(x, *parameters, lengths=None):
        layers = tensors.in_fours(parameters)
        return dk.dilated_stack(x, layers, [1, 4, 16], dropout=rate, training=True, lengths=lengths)

    return Op("dilated_stack", call, lambda width: tensors.layers(3, width), (1, 4, 16), rate)


def _dual(x, *parameters, lengths=None):
    return dk.dual_residual(x, *parameters, (16, 2), lengths=lengths)


def _dropout_add(rate):
    def call(x, lengths=None):
        return dk.dropout_add(x, 2 * x, dropout=rate, training=True, relu=True, lengths=lengths)

    return Op("dropout_add", call, lambda width: [], rate=rate)


def _block(x, weight, bias, lengths=None):
    options = {"activation": "gated_tanh", "residual": x, "post": "silu", "lengths": lengths}
    return dk.conv_block(x, weight, bias, dilation=3, padding=(2, 1), **options)


def _attention(window, rate=0.0, **options):
    def call(x, lengths=None):
        return dk.window_attention(
            x, x, x, window, scale=0.02, dropout=rate, training=True, lengths=lengths, **options
        )

    return Op("window_attention", call, lambda width: [], rate=rate)


OPS = [
    Op("ltam", _ltam, lambda width: []),
    Op("dilated_conv1d", _conv, lambda width: tensors.convolution(width, width, 3)),
    _projection(0.0),
    Op("dilated_residual", _residual, lambda width: tensors.layers(1, width), (2,)),
    _stack(0.0),
    Op("conv_block", _block, lambda width: tensors.convolution(2 * width, width, 2)),
    _attention(5, dilation=3, soft=True),
    Op("dual_residual", _dual, tensors.dual_layer, (16, 2)),
    _dropout_add(0.0),
    _attention(8, blocks="released"),
]
DROPOUT_OPS = [
    _projection(0.5),
    _stack(0.5),
    _dropout_add(0.5),
    _attention(None, 0.5, dilation=3),
]
