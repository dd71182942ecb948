"""Runs causal stages on the frames of a video as they arrive."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dass_kernels import cpu, dispatch
from dass_kernels.nn import DilatedConv1d, DilatedResidualLayer, Projection, SingleStageTCN
from dass_kernels.reference.activation import RELU
from dass_kernels.torch_internals import has_other_forward_hooks, weight_hooks

# The number of floats in the widest SIMD vector.
_LANES = 16


class CausalStream:
    """Runs a causal multi-stage TCN on one video, a few frames at a time.

    Each stage after the first reads the softmax of the stage before it. Dropout is off, as in
    evaluation. The stream copies the weights, and runs in float32 on the CPU. It takes the
    weights that `weight_norm`, `spectral_norm`, `prune` and parametrisations compute, and refuses
    any other forward hook, which it could not run.

    Args:
        stages: One or more `SingleStageTCN`s, each built with `causal=True`.
        multi_label: Whether each class has its own sigmoid, in place of the softmax.
    """

    def __init__(self, stages: Sequence[SingleStageTCN], *, multi_label: bool = False) -> None:
        if not stages:
            raise ValueError("a stream needs one or more stages")
        for stage in stages:
            _check(stage)
        self.channels = width = stages[0].conv_in.in_channels
        # For each stage: its input 1×1, its layers and its output 1×1. A layer is (taps, dilation,
        # w1, w2, past frames).
        self._stages: list[tuple[Tensor, list[Any], Tensor]] = []
        plan, self._widest, self._position = [int(multi_label), width, len(stages)], 0, 0
        self._multi_label = multi_label
        for stage in stages:
            first, last = (
                _rows(stage.conv_in, width),
                _rows(stage.conv_out, stage.conv_in.out_channels),
            )
            channels, width = first.shape[1], last.shape[1]
            layers = [_layer(layer, channels) for layer in stage.layers]
            self._stages.append((first, layers, last))
            plan += [channels, width, len(layers), *(n for layer in layers for n in layer[:2])]
            self._widest = max(
                self._widest, channels, width, *(own[0] * channels for own in layers)
            )
        self._classes = width
        self._buffers = None
        if dispatch.select(first, "causal_stream") == "cpu":
            weights = [
                w
                for a, layers, b in self._stages
                for w in (a, *(w for own in layers for w in own[2:4]), b)
            ]
            flat = torch.cat([F.pad(w, (0, -w.shape[1] % _LANES)).flatten() for w in weights])
            pasts = sum(own[4].numel() for _, layers, _ in self._stages for own in layers)
            self._buffers = torch.tensor(plan, device="cpu"), flat, flat.new_zeros(pasts)
            self._stages.clear()

    def push(self, frames: Tensor) -> Tensor:
        """Feeds the next frames of the video to the stream.

        Args:
            frames: (frames, channels) features. Note that frames come first.

        Returns:
            The last stage's probabilities for these frames, (frames, classes), in float32 on the
            CPU.
        """
        if frames.dim() != 2 or frames.shape[1] != self.channels:
            raise ValueError(f"expected (frames, {self.channels}), not {tuple(frames.shape)}")
        x = frames.detach().to("cpu", torch.float32).contiguous()
        if self._buffers is None:
            return self._plain(x)
        y = x.new_empty((x.shape[0], self._classes))
        addresses = (tensor.data_ptr() for tensor in (*self._buffers, x, y))
        cpu.native.causal_stream(*addresses, self._widest, self._position, x.shape[0])
        self._position += x.shape[0]
        return y

    def _plain(self, x: Tensor) -> Tensor:
        def apply(rows: Tensor, u: Tensor) -> Tensor:
            return torch.addmm(rows[-1], u, rows[:-1])

        for first, layers, last in self._stages:
            x = apply(first, x)
            for taps, dilation, w1, w2, past in layers:
                both = torch.cat([past, x])
                past.copy_(both[len(x) :])
                gathered = torch.cat([both[tap * dilation :][: len(x)] for tap in range(taps)], 1)
                x = x + apply(w2, apply(w1, gathered).relu())
            x = apply(last, x).sigmoid() if self._multi_label else apply(last, x).softmax(1)
        return x


def _check(stage: SingleStageTCN) -> None:
    """Raises unless the stage's weights say all that it computes."""
    for name, module in stage.named_modules():
        if has_other_forward_hooks(module):
            raise ValueError(
                f"a stream cannot run the forward hook on {name or 'a stage'}; remove it first"
            )
    _require(stage.conv_in, Projection, nn.Conv1d)
    _require(stage.conv_out, Projection, nn.Conv1d)
    layer: Any
    for layer in stage.layers:
        _require(layer, DilatedResidualLayer)
        if layer.activation not in ("relu", RELU):
            raise ValueError(f"a stream runs only ReLU, not {layer.activation}")
        _require(layer.conv_dilated, DilatedConv1d)
        _require(layer.conv_in, Projection, nn.Conv1d)
        _require(layer.dropout, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Identity)


def _require(module: nn.Module, *kinds: type[nn.Module]) -> None:
    keeps_frames = not isinstance(module, nn.Conv1d) or (
        module.stride == (1,) and module.padding in ((0,), "same", "valid")
    )
    if not keeps_frames or all(type(module).forward is not kind.forward for kind in kinds):
        raise ValueError(f"a stream cannot run {module} in place of a {kinds[0].__name__}")


def _weights_in_evaluation(convolution: Any) -> tuple[Tensor, Tensor | None]:
    """A hook only refreshes the weight on a call, so it is stale after a step or a load."""
    modes = {module: module.training for module in convolution.modules()}
    convolution.eval()
    try:
        for hook in weight_hooks(convolution):
            hook(convolution, ())
        return convolution.weight, convolution.bias
    finally:
        for module, mode in modes.items():
            module.training = mode


def _layer(layer: Any, channels: int) -> tuple[int, int, Tensor, Tensor, Tensor]:
    convolution = layer.conv_dilated
    if not convolution.causal:
        raise ValueError("a stream needs causal layers")
    (taps,), (dilation,) = convolution.kernel_size, convolution.dilation
    w1, w2 = _rows(convolution, channels, taps), _rows(layer.conv_in, channels)
    if (w1.shape[1], w2.shape[1]) != (channels, channels):
        raise ValueError(f"a layer must keep its {channels} channels")
    return taps, dilation, w1, w2, w1.new_zeros((taps - 1) * dilation, channels)


def _rows(convolution: Any, inputs: int, taps: int = 1) -> Tensor:
    """The weights as a matrix with one row per (tap, input channel), and the bias as a last row."""
    weight, bias = _weights_in_evaluation(convolution)
    if weight.shape[1:] != (inputs, taps):
        raise ValueError(f"expected weights for {inputs} channels, not {tuple(weight.shape)}")
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    rows = torch.cat([weight.permute(2, 1, 0).flatten(0, 1), bias[None]])
    return rows.detach().to("cpu", torch.float32)
