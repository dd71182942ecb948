"""Temporal convolution networks that are not of MS-TCN's family."""

import warnings
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from testing.hosts.convolutional import Plain, dilated


def old_weight_norm(convolution):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.utils.weight_norm(convolution)


class Chomp(nn.Module):
    def __init__(self, frames):
        super().__init__()
        self.frames = frames

    def forward(self, x):
        return x[:, :, : -self.frames].contiguous()


class ChompedBlock(nn.Module):
    """locuslab's TCN: padded on both sides and cut, under the weight norm that uses a hook."""

    def __init__(self, inputs, width, dilation, size=5):
        super().__init__()
        reach, parts = (size - 1) * dilation, []
        for ins in (inputs, width):
            convolution = nn.Conv1d(ins, width, size, padding=reach, dilation=dilation)
            parts += [old_weight_norm(convolution), Chomp(reach), nn.ReLU(), nn.Dropout(0.2)]
        self.first, self.second, self.net = parts[0], parts[4], nn.Sequential(*parts)
        self.down = nn.Conv1d(inputs, width, 1) if inputs != width else None
        self.relu = nn.ReLU()

    def forward(self, x):
        out = self.net(x)
        return self.relu(out + (x if self.down is None else self.down(x)))


class LeakyBlock(nn.Module):
    """daart: centred, leaky, and `Dropout2d` on three axes, which drops whole channels."""

    def __init__(self, inputs, width, dilation, size=9):
        super().__init__()
        self.block, self.leaky = nn.Sequential(), nn.LeakyReLU(0.05)
        for index, ins in enumerate((inputs, width)):
            convolution = nn.Conv1d(ins, width, size, 1, dilation * (size // 2), dilation)
            self.block.add_module(f"conv_{index}", old_weight_norm(convolution))
            self.block.add_module(f"act_{index}", self.leaky)
            self.block.add_module(f"drop_{index}", nn.Dropout2d(0.1))
        self.down = nn.Conv1d(inputs, width, 1) if inputs != width else None

    def forward(self, x, **kwargs):
        with warnings.catch_warnings(action="ignore"):
            out = self.block(x)
        return self.leaky(out + (x if self.down is None else self.down(x)))


class Padder(nn.Module):
    """Its buffer is the left context of streaming, which training never touches."""

    def __init__(self, width, reach, causal, mode):
        super().__init__()
        sides = (reach, 0) if causal else (reach // 2, reach - reach // 2)
        modules = {"replicate": nn.ReplicationPad1d, "reflect": nn.ReflectionPad1d}
        self.pad = nn.ConstantPad1d(sides, 0.0) if mode == "zeros" else modules[mode](sides)
        self.register_buffer("context", torch.zeros(1, width, reach))

    def forward(self, x, streaming=False):
        if not streaming:
            return self.pad(x)
        x = torch.cat([self.context, x], 2)
        self.context = x[:, :, -self.context.shape[2] :]
        return x


class PaddingConv1d(nn.Conv1d):
    def __init__(self, inputs, width, size, dilation, causal, mode):
        super().__init__(inputs, width, size, dilation=dilation)
        self.padder = Padder(inputs, (size - 1) * dilation, causal, mode)

    def forward(self, x, streaming=False):
        return super().forward(self.padder(x, streaming=streaming))


class OptionsBlock(nn.Module):
    """pytorch-tcn: a subclass of Conv1d, and a choice of norms, activations and an embedding."""

    def __init__(
        self, inputs, width, dilation, size=4, norm="weight", activation=nn.ReLU, gated=False,
        causal=True, mode="zeros", embedding=0,
    ):  # fmt: skip
        super().__init__()
        wide, self.norm = width * (1 + gated), norm
        self.conv1 = PaddingConv1d(inputs, wide, size, dilation, causal, mode)
        self.conv2 = PaddingConv1d(width, width, size, dilation, causal, mode)
        kind = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}.get(norm)
        self.norm1, self.norm2 = (kind and kind(channels) for channels in (wide, width))
        if norm == "weight":
            parametrizations.weight_norm(self.conv1), parametrizations.weight_norm(self.conv2)
        self.act1 = nn.GLU(dim=1) if gated else activation()
        self.act2, self.last = activation(), activation()
        self.drop1, self.drop2 = nn.Dropout(0.1), nn.Dropout(0.1)
        self.down = nn.Conv1d(inputs, width, 1) if inputs != width else None
        self.embed = nn.Conv1d(embedding, wide, 1) if embedding else None

    def normed(self, norm, x):
        if self.norm == "layer":
            return norm(x.transpose(1, 2)).transpose(1, 2)
        return x if norm is None else norm(x)

    def forward(self, x, embedding, streaming):
        out = self.normed(self.norm1, self.conv1(x, streaming=streaming))
        if embedding is not None:
            out = out + self.embed(embedding if embedding.dim() == 3 else embedding.unsqueeze(2))
        out = self.normed(self.norm2, self.conv2(self.drop1(self.act1(out)), streaming=streaming))
        out = self.drop2(self.act2(out))
        return self.last(out + (x if self.down is None else self.down(x))), out


class TCN(nn.Module):
    def __init__(self, block, inputs=5, classes=4, width=16, depth=3, skips=False, **options):
        super().__init__()
        self.network = nn.ModuleList(
            block(width if level else inputs, width, 2**level, **options) for level in range(depth)
        )
        self.skips, self.classify = skips, nn.Linear(width, classes)

    def forward(self, x, embedding=None):
        branches = []
        for block in self.network:
            x = block(x, embedding, False) if isinstance(block, OptionsBlock) else block(x)
            if isinstance(x, tuple):
                x, branch = x
                branches.append(branch)
        x = torch.stack(branches).sum(0).relu() if self.skips else x
        return self.classify(x.transpose(1, 2)).transpose(1, 2)


class DoubleConv(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.conv = nn.Sequential(
            *(nn.Conv1d(inputs, width, 5, padding=2), nn.BatchNorm1d(width), nn.ReLU(inplace=True)),
            *(nn.Conv1d(width, width, 5, padding=2), nn.BatchNorm1d(width), nn.ReLU(inplace=True)),
        )

    def forward(self, x):
        return self.conv(x)


class Up(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.up = nn.Upsample(scale_factor=2, mode="linear", align_corners=True)
        self.conv = DoubleConv(inputs, width)

    def forward(self, coarse, fine):
        coarse = self.up(coarse)
        gap = torch.tensor([fine.size(2) - coarse.size(2)])
        return self.conv(torch.cat([fine, F.pad(coarse, [gap // 2, gap - gap // 2])], 1))


class CoarseToFine(nn.Module):
    """C2F-TCN: a U-Net of convolutions with batch norm."""

    def __init__(self, inputs=5, classes=4, widths=(16, 16, 8), width=8):
        super().__init__()
        self.first = DoubleConv(inputs, widths[0])
        self.downs = nn.ModuleList(
            nn.Sequential(nn.MaxPool1d(2), DoubleConv(*pair)) for pair in pairwise(widths)
        )
        coarse = [widths[-1], *[width] * (len(widths) - 2)]
        self.ups = nn.ModuleList(
            Up(a + b, width) for a, b in zip(coarse, widths[-2::-1], strict=True)
        )
        self.classify = nn.Conv1d(width, classes, 1)

    def forward(self, x):
        levels = [self.first(x)]
        for down in self.downs:
            levels.append(down(levels[-1]))
        x = levels.pop()
        for up in self.ups:
            x = up(x, levels.pop())
        return self.classify(x)


class NormalizedReLU(nn.Module):
    def forward(self, x):
        x = F.relu(x)
        return x / (x.max(dim=1, keepdim=True)[0] + 1e-5)


class EncoderDecoder(nn.Module):
    """ED-TCN: long kernels, dropout before the activation, and pooling."""

    def __init__(self, inputs=5, classes=4, widths=(16, 24), size=25):
        super().__init__()
        sizes = [inputs, *widths, *widths[::-1]]
        self.convolutions = nn.ModuleList(
            nn.Conv1d(*pair, size, padding=size // 2) for pair in pairwise(sizes)
        )
        self.thin, self.activation = nn.Dropout(0.3), NormalizedReLU()
        self.classify = nn.Conv1d(widths[0], classes, 1)

    def forward(self, x):
        lengths = []
        for index, convolution in enumerate(self.convolutions):
            decodes = 2 * index >= len(self.convolutions)
            x = F.interpolate(x, size=lengths.pop()) if decodes else x
            x = self.activation(self.thin(convolution(x)))
            if not decodes:
                lengths.append(x.shape[2])
                x = F.max_pool1d(x, 2)
        return self.classify(x)


class GatedLayer(nn.Module):
    """WaveNet's gate, with an even kernel and channel dropout."""

    def __init__(self, dilation, width, size=4):
        super().__init__()
        self.reach, self.thin = (size - 1) * dilation, nn.Dropout1d(0.1)
        self.wide, self.narrow = (
            nn.Conv1d(width, 2 * width, size, dilation=dilation),
            dilated(width, 1, 1),
        )

    def forward(self, x):
        a, b = self.wide(F.pad(x, (self.reach, 0))).chunk(2, 1)
        return x + self.narrow(self.thin(torch.tanh(a) * torch.sigmoid(b)))


class BothWays(Plain):
    """DLC2Action: one layer's weights look back and then ahead."""

    def __init__(self, dilation, width):
        super().__init__(dilation, width, padding=0)
        self.reach = 2 * dilation

    def forward(self, x):
        for sides in ((self.reach, 0), (0, self.reach)):
            x = x + self.thin(self.branch(F.pad(x, sides)))
        return x
