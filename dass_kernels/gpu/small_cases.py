"""A small call of each op, on the reference and on a GPU backend, for the first-use check."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dass_kernels.reference.dilated_conv1d import dilated_conv1d
from dass_kernels.reference.dilated_stack import dilated_stack
from dass_kernels.reference.dropout import keep_mask
from dass_kernels.reference.dropout_add import dropout_add
from dass_kernels.reference.ltam import ltam
from dass_kernels.reference.padding import real_frames
from dass_kernels.reference.segmentation_loss import segmentation_loss
from dass_kernels.reference.span_max_pool import count_spans, span_max_pool
from dass_kernels.reference.window_attention import CORRECTED, Window, window_attention

_LENGTHS, _SEED, _RATE = (100, 37), 0x1234_5678_9ABC_DEF0, 0.5

# The op's inputs after x; reference(x, *others); and fused(x, others, lengths, seed), which
# returns the output, the gradient of x and, flat, those of the others.
Case = tuple[list[Tensor], Callable[..., Tensor], Callable[..., Any]]


class SmallCases:
    def __init__(self, backend: str, op: str, dtype: torch.dtype, channels: int) -> None:
        self.dtype, self.channels = dtype, channels
        passes = importlib.import_module(f"dass_kernels.gpu.{op}")
        kernels = importlib.import_module(f"dass_kernels.{backend}.{op}")
        self.forward = functools.partial(passes.forward, kernels)
        self.backward: Callable[..., Any] = lambda *args: passes.backward(kernels, *args)
        self.random = torch.Generator().manual_seed(0)
        self.lengths, self.seed = torch.tensor(_LENGTHS), torch.tensor([_SEED])
        self.shape = (len(_LENGTHS), channels, max(_LENGTHS))
        self.x, self.grad_y = self._integers(*self.shape), self._integers(*self.shape)

    def _integers(self, *shape: int, density: float = 1.0) -> Tensor:
        """−1, 0 and 1. Their sums are exact in every dtype, so no ReLU falls on the other side."""
        values = torch.randint(-1, 2, shape, generator=self.random, dtype=torch.float64)
        return values * (torch.rand(shape, generator=self.random) < density)

    def _convolution(self, kernel_size: int) -> list[Tensor]:
        density = 3 / (self.channels * kernel_size)
        weight = self._integers(self.channels, self.channels, kernel_size, density=density)
        return [weight, self._integers(self.channels)]

    def _mask(self) -> Tensor:
        return (torch.rand(self.shape[::2], generator=self.random) < 0.9).float()[:, None]

    def _drop(self, x: Tensor, offset: int) -> Tensor:
        return x * keep_mask(_SEED, offset, self.shape, _RATE) / (1 - _RATE)

    def ltam(self) -> Case:
        def fused(x: Tensor, _: list[Tensor], lengths: Tensor, seed: Tensor) -> Any:
            y, attention = self.forward(x, lengths, 75, 0.05, True)
            return y, self.backward(self.grad_y.to(y), x, attention, lengths, 0.05, True)

        return [], lambda x: ltam(x, 75, 0.05, True, self.lengths), fused

    def dilated_conv1d(self) -> Case:
        def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return dilated_conv1d(x, weight, bias, 5, False, self._drop, self.lengths)

        def fused(x: Tensor, parameters: list[Tensor], lengths: Tensor, seed: Tensor) -> Any:
            # A dilation of 3 whose outer taps lie 2 further out.
            options = (lengths, seed, 3, 2, False, _RATE, self.dtype)
            y = self.forward(x, *parameters, *options, True)
            return y, *self.backward(self.grad_y.to(y), x, parameters[0], *options, True, True)

        return self._convolution(3), reference, fused

    def dilated_stack(self) -> Case:
        dilations, mask = [1, 40, 8], self._mask()

        def reference(x: Tensor, *parameters: Any) -> Tensor:
            layers: Any = [parameters[i : i + 4] for i in range(0, len(parameters), 4)]
            return dilated_stack(x, layers, dilations, False, self._drop, self.lengths, mask)

        def fused(x: Tensor, parameters: list[Tensor], lengths: Tensor, seed: Tensor) -> Any:
            options = (
                parameters,
                lengths,
                mask.to(x.device),
                seed,
                dilations,
                False,
                _RATE,
                self.dtype,
            )
            y, saved = self.forward(x, *options, True)
            return y, *self.backward(self.grad_y.to(y), saved, *options, False)

        return [p for size in (3, 1) * 3 for p in self._convolution(size)], reference, fused

    def dropout_add(self) -> Case:
        residual = self._integers(*self.shape)

        def fused(x: Tensor, _: list[Tensor], lengths: Tensor, seed: Tensor) -> Any:
            y = self.forward(x, x, residual.to(x), lengths, seed, _RATE)
            return y, self.forward(self.grad_y.to(y), x, None, lengths, seed, _RATE)

        return [], lambda x: dropout_add(x, residual, True, self._drop, self.lengths), fused

    def window_attention(self) -> Case:
        window, biases = Window(16, 8, 24, CORRECTED), self._mask() - 1

        def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return window_attention(q, k, v, window, 0.25, self.lengths, biases)

        def fused(q: Tensor, others: list[Tensor], lengths: Tensor, seed: Tensor) -> Any:
            inputs = (q, *(tensor.to(q) for tensor in others))
            options = (lengths, biases.to(q.device), window, 0.25)
            y, log_sums = self.forward(*inputs, *options)
            grad_q, *grads = self.backward(self.grad_y.to(y), *inputs, y, log_sums, *options)
            return y, grad_q, torch.cat(grads).flatten()

        return [self._integers(*self.shape), self._integers(*self.shape)], reference, fused

    def span_max_pool(self) -> Case:
        clips, dense = 40, 2
        self.x, self.lengths = self.x[..., :clips], self.lengths.clamp(max=clips)
        self.grad_y = self._integers(*self.shape[:2], count_spans(clips, dense))

        def fused(x: Tensor, _: list[Tensor], lengths: Tensor, seed: Tensor) -> Any:
            y, winners = self.forward(x, lengths, dense, True)
            return y, self.backward(self.grad_y.to(y), winners, lengths, clips, dense)

        return [], lambda x: span_max_pool(x, dense, self.lengths), fused

    def segmentation_loss(self) -> Case:
        labels = torch.randint(self.channels, self.shape[::2], generator=self.random)
        weights = [real_frames(self.lengths, self.shape[2])[:, 0].double(), self.lengths / 64]

        def fused(x: Tensor, _: list[Tensor], lengths: Tensor, seed: Tensor) -> Any:
            placed = (tensor.to(x) for tensor in weights)
            losses, grad = self.forward(x[None], labels.to(x.device), lengths, *placed, 2.5)
            return losses.sum(), grad[0]

        def reference(x: Tensor) -> Tensor:
            return segmentation_loss([x], labels, self.lengths, weights[0], weights[1], 2.5)

        return [], reference, fused
