"""2D-TAN's masked convolutions, computed only on the cells that can affect a score."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

# A band is a rectangle of this many rows. Thinner bands fit the diagonal better, but overlap more.
_BAND_ROWS = 12


class _Band(NamedTuple):
    rows: slice
    columns: slice


class MapPlan(nn.Module):
    """For each layer on one map: the divisor of each cell, and bands that cover the needed cells.

    The divisor counts the valid cells under the kernel. The authors pad once by the whole receptive
    field, so that their map grows and then shrinks. But a cell is zero if the earlier layers cannot
    reach it from a candidate, and affects no score if the later layers cannot reach a candidate
    from it. So here every layer has the same padded size, which holds all other cells.
    """

    def __init__(self, cells: Tensor, side: int, kernel: int, layers: int) -> None:
        """`cells` has each candidate's row and column."""
        super().__init__()
        radius = kernel // 2
        margin = radius * (layers // 2 + 1)
        self.side = side + 2 * margin
        places = (cells[:, 0] + margin) * self.side + cells[:, 1] + margin
        mask = torch.zeros(self.side**2).index_fill(0, places, 1).view(1, 1, self.side, self.side)
        reached, counts, ones = [mask], [], torch.ones(1, 1, kernel, kernel)
        for _ in range(layers):
            counts.append(functional.conv2d(reached[-1], ones, padding=radius).round())
            reached.append((counts[-1] > 0).float())
        needed = [reached[min(done, layers - done)] for done in range(1, layers + 1)]
        # Dividing by infinity zeroes the cells that are not needed.
        divisors = torch.cat(counts).where(torch.cat(needed) > 0, torch.inf)
        self.bands = [_cover(own[0, 0]) for own in needed]
        self.cells = nn.Buffer(places, persistent=False)
        self.divisors = nn.Buffer(divisors, persistent=False)


def _cover(mask: Tensor) -> list[_Band]:
    rows = mask.any(1).nonzero()[:, 0]
    bands = []
    for own in rows.tensor_split(math.ceil(len(rows) / _BAND_ROWS)):
        part = slice(int(own[0]), int(own[-1]) + 1)
        columns = mask[part].any(0).nonzero()
        bands.append(_Band(part, slice(int(columns[0]), int(columns[-1]) + 1)))
    return bands


class _MaskedConvolution(torch.autograd.Function):
    """relu(conv(x)) · scale, band by band. Autograd would allocate a whole map for each band."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, bands: Sequence[_Band]
    ) -> Tensor:
        y, reach = torch.zeros_like(x), weight.shape[2] // 2
        weight = weight.contiguous(memory_format=torch.channels_last)
        for band in bands:
            part = functional.conv2d(x[..., *_widened(band, reach)], weight, bias)
            torch.mul(part.relu_(), scale[..., *band], out=y[..., *band])
        ctx.save_for_backward(x, weight, y, scale)
        ctx.bands = bands
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        x, weight, y, scale = ctx.saved_tensors
        grad_x, grad_weight = torch.zeros_like(x), torch.zeros_like(weight)
        grad_bias = weight.new_zeros(len(weight))
        for band in ctx.bands:
            source = _widened(band, weight.shape[2] // 2)
            grad = torch.ops.aten.threshold_backward(grad_y[..., *band], y[..., *band], 0)
            grads = torch.ops.aten.convolution_backward(
                grad.mul_(scale[..., *band]),
                x[..., *source],
                weight,
                bias_sizes=[len(weight)],
                stride=[1, 1],
                padding=[0, 0],
                dilation=[1, 1],
                transposed=False,
                output_padding=[0, 0],
                groups=1,
                output_mask=[True] * 3,
            )
            totals = grad_x[..., *source], grad_weight, grad_bias
            for total, part in zip(totals, grads, strict=True):
                total.add_(part)
        return grad_x, grad_weight, grad_bias, None, None


def _widened(band: _Band, reach: int) -> _Band:
    return _Band(*(slice(own.start - reach, own.stop + reach) for own in band))


class MaskedConvolutions(nn.Module):
    def __init__(self, width: int, kernel: int, layers: int, unit_scale: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(width, width, kernel) for _ in range(layers))
        # Dividing by up to K² cells would shrink the signal in each layer.
        self.gain = kernel**2 if unit_scale else 1

    def forward(self, candidates: Tensor, plan: MapPlan) -> Tensor:
        """Maps (batch, candidates, width) to the same shape."""
        videos, _, width = candidates.shape
        rows = candidates.new_zeros(videos, plan.side**2, width)
        rows.index_copy_(1, plan.cells, candidates)
        x = rows.view(videos, plan.side, plan.side, width).permute(0, 3, 1, 2)
        for layer, divisor, bands in zip(self.layers, plan.divisors, plan.bands, strict=True):
            x = _MaskedConvolution.apply(x, layer.weight, layer.bias, self.gain / divisor, bands)
        return x.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, plan.cells)
