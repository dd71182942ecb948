"""Inputs for the ops."""

import torch
import torch.nn.functional as F

from dass_kernels.reference.dilated_conv1d import convolve
from dass_kernels.reference.padding import real_frames, zero_padding

LAYOUTS = ("contiguous", "transposed", "stepped", "offset", "stepped-transposed", "time-major")


def arranged(x, layout):
    """The same values with other strides, and NaN in the memory between them."""
    videos, channels, frames = x.shape

    def storage(*shape):
        return torch.full(shape, torch.nan, dtype=x.dtype, device=x.device)

    view = {
        "contiguous": lambda: storage(videos, channels, frames),
        "transposed": lambda: storage(videos, frames, channels).transpose(1, 2),
        "stepped": lambda: storage(videos, channels, 2 * frames)[:, :, ::2],
        "offset": lambda: storage(videos + 1, channels + 3, frames + 5)[1:, 2:-1, 3:-2],
        "stepped-transposed": lambda: storage(videos, frames, 3 * channels)[:, :, 1::3].mT,
        "time-major": lambda: storage(frames, videos, channels).permute(1, 2, 0),
    }[layout]()
    return view.copy_(x)


def nan_padded(x, lengths):
    if lengths is None:
        return x
    return torch.where(real_frames(lengths.to(x.device), x.shape[2]), x, torch.nan)


def smooth(videos, channels, frames, span=25):
    """Noise of about unit size whose neighbouring frames are alike, as features are."""
    noise = torch.randn(videos, channels, frames + span - 1)
    return F.avg_pool1d(noise, span, 1) * span**0.5


def convolution(out_channels, in_channels, kernel_size):
    weight = torch.randn(out_channels, in_channels, kernel_size)
    return [weight / (in_channels * kernel_size) ** 0.5, torch.randn(out_channels) / 2]


def small_integers(like, density=1.0):
    """−1, 0 and 1. Sums of these are exact in every dtype, and so is each ReLU's choice."""
    return torch.randint_like(like, -1, 2) * (torch.rand_like(like) < density)


def layers(depth, channels, kernel_size=3):
    """w1, b1, w2, b2 for each layer, in one flat list."""
    return [
        parameter
        for _ in range(depth)
        for size in (kernel_size, 1)
        for parameter in convolution(channels, channels, size)
    ]


def dual_layer(channels):
    branches = [*convolution(channels, channels, 3), *convolution(channels, channels, 3)]
    return [*branches, *convolution(channels, 2 * channels, 1)]


def in_fours(parameters):
    return [tuple(parameters[i : i + 4]) for i in range(0, len(parameters), 4)]


def steer_clear_of_zero(x, parameters, dilations, causal=False, lengths=None, drop=None):
    """Nudges each b1 so that no ReLU input is within rounding of zero.

    There the gradient jumps, and float32 and float64 could rightly land on different sides.
    """
    x = zero_padding(x.double(), lengths)
    for index, (layer, dilation) in enumerate(zip(in_fours(parameters), dilations, strict=True)):
        w1, b1, w2, b2 = (parameter.double() for parameter in layer)
        hidden = _nudge(layer[1], convolve(x, w1, b1, dilation, causal))
        branch = convolve(hidden.relu(), w2, b2, 1, False)
        x = zero_padding(x + (drop(branch, index) if drop else branch), lengths)


def steer_dual_clear_of_zero(x, parameters, dilations, lengths=None):
    x, w1, b1, w2, b2, *fusion = (t.double() for t in (zero_padding(x, lengths), *parameters))
    both = [convolve(x, w1, b1, dilations[0], False), convolve(x, w2, b2, dilations[1], False)]
    _nudge(parameters[5], convolve(torch.cat(both, 1), *fusion, 1, False))


def _nudge(bias, hidden):
    """Moves each channel's zero to the widest gap among its values nearby."""
    values = F.pad(hidden.transpose(0, 1).flatten(1), (0, 2), value=0.1).clamp(-0.1, 0.1)
    values[:, -1] = -0.1
    values = values.sort().values
    widest = values.diff().argmax(1, keepdim=True)
    shift = (values.gather(1, widest) + values.gather(1, widest + 1)) / 2
    bias.sub_(shift[:, 0].to(bias.dtype))
    return hidden - shift
