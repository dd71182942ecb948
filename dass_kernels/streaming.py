"""Causal residual layers on frames as they arrive."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dass_kernels import cpu, dispatch
from dass_kernels.ops.dilated_stack import check_layers
from dass_kernels.reference.dilated_stack import Layer

# The widest vector, in floats.
_LANES = 16


class StackStream:
    """`dilated_stack(..., causal=True)` of one video, a piece at a time, in float32 on the CPU.

    It copies the weights. Its state is (kernel − 1) · dilation frames for each layer.
    """

    def __init__(self, layers: Sequence[Layer], dilations: Sequence[int]) -> None:
        if not layers:
            raise ValueError("a stream needs one or more layers")
        self.channels, _, self._taps = layers[0][0].shape
        check_layers(layers[0][0].new_empty(1, self.channels, 0), layers, dilations, causal=True)
        self._dilations, self._position = torch.tensor(dilations, device="cpu"), 0
        # For each convolution, a row for each (tap, input) and then its bias.
        rows = [
            part.detach().to("cpu", torch.float32)
            for w1, b1, w2, b2 in layers
            for weight, bias in ((w1, b1), (w2, b2))
            for part in (
                weight.permute(2, 1, 0).flatten(0, 1),
                weight.new_zeros(1, self.channels) if bias is None else bias[None],
            )
        ]
        self._weights = F.pad(torch.cat(rows), (0, -self.channels % _LANES))
        self._rings = self._weights.new_zeros((self._taps - 1) * sum(dilations), self.channels)
        self._is_fused = dispatch.select(self._weights, ("cpu",)) == "cpu"

    def push(self, frames: Tensor) -> Tensor:
        """The result for the next (frames, channels)."""
        if frames.dim() != 2 or frames.shape[1] != self.channels:
            raise ValueError(f"expected (frames, {self.channels}), not {tuple(frames.shape)}")
        x = self._weights.new_empty(frames.shape).copy_(frames.detach())
        if self._is_fused:
            cpu.native.stack_stream(
                (len(self._dilations), self.channels, self._taps, self._weights.shape[1]),
                *(tensor.data_ptr() for tensor in (self._dilations, self._weights, self._rings, x)),
                self._position,
                x.shape[0],
            )
        else:
            x = self._plain(x)
        self._position += x.shape[0]
        return x

    def _plain(self, x: Tensor) -> Tensor:
        """Here a layer's past frames are in order, and not in a ring."""
        dilations, channels = self._dilations.tolist(), self.channels
        pasts = self._rings.split([(self._taps - 1) * dilation for dilation in dilations])
        layers = self._weights[:, :channels].chunk(len(dilations))
        for dilation, past, rows in zip(dilations, pasts, layers, strict=True):
            w1, b1, w2, b2 = rows.split([self._taps * channels, 1, channels, 1])
            both = torch.cat([past, x])
            past.copy_(both[len(x) :])
            taps = [both[tap * dilation :][: len(x)] for tap in range(self._taps)]
            x = x + torch.addmm(b2, torch.addmm(b1, torch.cat(taps, 1), w1).relu(), w2)
        return x
