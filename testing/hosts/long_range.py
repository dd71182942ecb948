"""DiffAct, LTContext and UVAST, written from their formulas in the manner of research code."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from testing.hosts.convolutional import dilated


class TapLayer(nn.Module):
    """DiffAct's: dropout first, then a convolution beside attention over its own taps."""

    softness = 1e-6

    def __init__(self, dilation, width, taps=5, condition=0, rate=0.5):
        super().__init__()
        self.dilation, self.width, self.reach = dilation, width, taps // 2 * dilation
        self.wide = nn.Sequential(dilated(width, dilation, taps))
        self.q, self.k = (nn.Conv1d(width + condition, width, 1) for _ in range(2))
        self.v = nn.Conv1d(width, width, 1)
        self.feed = nn.Sequential(nn.Conv1d(width, width, 1), nn.ReLU(), nn.Conv1d(width, width, 1))
        self.thin, self.norm = nn.Dropout(rate), nn.InstanceNorm1d(width)
        self.table = None

    def make_table(self, frames, device):
        rows = [list(range(t, t + 2 * self.reach + 1, self.dilation)) for t in range(frames)]
        self.table = torch.from_numpy(np.array(rows)).long().to(device)

    def attend(self, source, u):
        frames = u.shape[2]
        if self.table is None or self.table.shape[0] < frames:
            self.make_table(frames, u.device)
        table = self.table[:frames]
        q, k, v = self.q(source), self.k(source), self.v(u)
        k, v = (
            torch.index_select(F.pad(z, (self.reach, self.reach)), 2, table.reshape(-1))
            for z in (k, v)
        )
        k, v = (z.reshape(z.shape[0], z.shape[1], frames, table.shape[1]) for z in (k, v))
        real = torch.logical_and(table >= self.reach, table < frames + self.reach).unsqueeze(0)
        scores = torch.einsum("bct,bctn->btn", q, k) / np.sqrt(self.width)
        weights = F.softmax(scores + torch.log(real + self.softness), 2) * real
        return torch.einsum("btn,bctn->bct", weights, v)

    def mix(self, x, source, u):
        return x + self.feed(self.norm(self.wide(u) + self.attend(source, u)))

    def forward(self, x):
        u = self.thin(x)
        return self.mix(x, u, u)


class ConditionedTapLayer(TapLayer):
    def forward(self, x, condition):
        u = self.thin(x)
        return self.mix(x, torch.cat([u, self.thin(condition)], 1), u)


class TapEncoder(nn.Module):
    def __init__(self, inputs, classes, width, depth, taps, tapped):
        super().__init__()
        self.channels, self.frames, self.tapped = nn.Dropout2d(), nn.Dropout2d(), tapped
        self.head, self.tail = nn.Conv1d(inputs, width, 1), nn.Conv1d(width, classes, 1)
        self.layers = nn.ModuleList(TapLayer(2**i, width, taps) for i in range(depth))

    def forward(self, x):
        x = self.channels(x.unsqueeze(3)).squeeze(3)
        x = self.frames(x.unsqueeze(3).transpose(1, 2)).transpose(1, 2).squeeze(3)
        x, features = self.head(x), []
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index in self.tapped:
                features.append(x)
        return self.tail(x), torch.cat(features, 1)


class TapDecoder(nn.Module):
    def __init__(self, condition, classes, width, depth, taps, embedding):
        super().__init__()
        self.embedding, sizes = embedding, (embedding, embedding, width)
        self.time = nn.ModuleList(nn.Linear(embedding, size) for size in sizes)
        self.head, self.tail = nn.Conv1d(classes, width, 1), nn.Conv1d(width, classes, 1)
        self.layers = nn.ModuleList(
            ConditionedTapLayer(2**i, width, taps, condition, 0.1) for i in range(depth)
        )

    def forward(self, condition, step, noisy):
        half = self.embedding // 2
        angles = step[:, None] * 10_000 ** (-torch.arange(half, device=step.device) / (half - 1))
        time = self.time[0](torch.cat([angles.sin(), angles.cos()], 1))
        for linear in self.time[1:]:
            time = linear(time * torch.sigmoid(time))
        x = self.head(noisy) + time[:, :, None]
        for layer in self.layers:
            x = layer(x, condition)
        return self.tail(x)


class DiffAct(nn.Module):
    """Gives the encoder's logits and the decoder's. `widths` and `depths` are of those two."""

    def __init__(
        self, inputs=5, classes=4, widths=(16, 8), depths=(3, 2), taps=(5, 7), tapped=(1, 2),
        embedding=8,
    ):  # fmt: skip
        super().__init__()
        self.encoder = TapEncoder(inputs, classes, widths[0], depths[0], taps[0], tapped)
        condition = len(tapped) * widths[0]
        self.decoder = TapDecoder(condition, classes, widths[1], depths[1], taps[1], embedding)

    def forward(self, x, step=None, noisy=None):
        logits, condition = self.encoder(x)
        step = x.new_full(x.shape[:1], 500) if step is None else step
        noisy = logits.detach().softmax(1) if noisy is None else noisy
        return torch.stack([logits, self.decoder(condition, step, noisy)])


class DotProduct(nn.Module):
    """On (groups, heads, frames, channels), with a mask of (groups, keys)."""

    def __init__(self, rate):
        super().__init__()
        self.thin = nn.Dropout(rate)

    def forward(self, q, k, v, mask):
        scores = torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(q.size(-1))
        scores = scores.masked_fill(~mask[:, None, None, :], float("-inf"))
        weights = F.softmax(scores, dim=-1)
        empty = ~mask.any(-1)
        if empty.any():
            weights = weights.clone()
            weights[empty] = 0
        return torch.matmul(self.thin(weights), v)


class GroupAttention(nn.Module):
    """On groups of frames that have already been cut out, as (groups, channels, frames)."""

    def __init__(self, width, heads=1, linear=False, rate=0.2):
        super().__init__()
        make = nn.Linear if linear else lambda ins, outs: nn.Conv1d(ins, outs, 1)
        self.q, self.k, self.v = (make(width, width // 2) for _ in range(3))
        self.out, self.core = make(width // 2, width), DotProduct(rate)
        self.heads, self.linear = heads, linear

    def project(self, projection, x):
        return projection(x.transpose(1, 2)).transpose(1, 2) if self.linear else projection(x)

    def forward(self, q, k, v, mask):
        q, k, v = (
            self.project(projection, x).unflatten(1, (self.heads, -1)).transpose(2, 3)
            for projection, x in ((self.q, q), (self.k, k), (self.v, v))
        )
        y = self.core(q, k, v, mask).transpose(2, 3).flatten(1, 2)
        return self.project(self.out, F.gelu(y))


class BlockedAttention(nn.Module):
    def __init__(self, width, block, overlap=None, **options):
        super().__init__()
        self.block, self.overlap = block, overlap or (block // 2, block // 2)
        self.attention = GroupAttention(width, **options)

    def cut(self, x, before, after):
        x = F.pad(x, (before, after + -x.shape[-1] % self.block))
        blocks = x.unfold(-1, before + self.block + after, self.block)
        return blocks.permute(0, 2, 1, 3).reshape(-1, x.shape[1], blocks.shape[-1])

    def forward(self, x, values, masks):
        videos, width, frames = x.shape
        real = torch.ones(videos, 1, frames).bool().to(x.device)
        mask = self.cut(real & masks.bool(), *self.overlap)[:, 0]
        k, v = (self.cut(u, *self.overlap) for u in (x, x if values is None else values))
        y = self.attention(self.cut(x, 0, 0), k, v, mask)
        y = y.reshape(videos, -1, width, self.block).permute(0, 2, 1, 3).reshape(videos, width, -1)
        return y[:, :, :frames] * masks


class StridedAttention(nn.Module):
    def __init__(self, width, stride, **options):
        super().__init__()
        self.stride, self.attention = stride, GroupAttention(width, **options)

    def cut(self, x):
        if x.shape[-1] % self.stride != 0:
            x = F.pad(x, (0, self.stride - x.shape[-1] % self.stride))
        groups = x.reshape(x.shape[0], x.shape[1], -1, self.stride).permute(0, 3, 1, 2)
        return groups.reshape(x.shape[0] * self.stride, x.shape[1], -1)

    def forward(self, x, values, masks):
        videos, width, frames = x.shape
        groups = self.cut(x)
        v = groups if values is None else self.cut(values)
        y = self.attention(groups, groups, v, self.cut(masks.bool())[:, 0])
        y = y.reshape(videos, self.stride, width, -1).permute(0, 2, 3, 1).reshape(videos, width, -1)
        return y[:, :, :frames] * masks


class ContextLayer(nn.Module):
    """LTContext's: a convolution, attention in blocks, and attention over every G-th frame."""

    def __init__(self, dilation, width, block=4, stride=3, normed=False, **options):
        super().__init__()
        self.wide, self.activation = dilated(width, dilation), nn.GELU()
        self.norm = nn.InstanceNorm1d(width) if normed else nn.Identity()
        self.near = BlockedAttention(width, block, **options)
        self.far = StridedAttention(width, stride, **options)
        self.narrow, self.thin = nn.Conv1d(width, width, 1), nn.Dropout(0.2)

    def forward(self, x, masks, previous=None):
        out = self.activation(self.wide(x)) * masks
        out = self.thin(self.near(self.norm(out), previous, masks)) + out
        out = self.thin(self.far(self.norm(out), previous, masks)) + out
        return (self.thin(self.narrow(out)) + x) * masks


class ContextStage(nn.Module):
    def __init__(self, inputs, width, classes, depth, **options):
        super().__init__()
        self.head, self.tail = nn.Conv1d(inputs, width, 1), nn.Conv1d(width, classes, 1)
        self.layers = nn.ModuleList(ContextLayer(2**i, width, **options) for i in range(depth))

    def forward(self, x, masks, previous=None):
        x = self.head(x)
        for layer in self.layers:
            x = layer(x, masks, previous)
        return self.tail(x) * masks, x


class LTContext(nn.Module):
    """`masks` is (videos, 1, frames). The stages after the first are half as wide."""

    def __init__(self, inputs=5, classes=4, stages=2, width=16, depth=2, **options):
        super().__init__()
        self.first = ContextStage(inputs, width, classes, depth, **options)
        self.reduce = nn.Conv1d(width, width // 2, 1)
        self.stages = nn.ModuleList(
            ContextStage(classes, width // 2, classes, depth, **options) for _ in range(stages - 1)
        )

    def forward(self, x, masks):
        out, features = self.first(x, masks)
        outputs, features = [out], self.reduce(features)
        for stage in self.stages:
            out, features = stage(F.softmax(out, dim=1) * masks, masks, features * masks)
            outputs.append(out)
        return torch.stack(outputs)


class RebuiltAttention(nn.Module):
    """ASFormer's released window, with its mask rebuilt at each call, and GELU."""

    def __init__(self, width, block):
        super().__init__()
        self.q, self.k, self.v = (nn.Conv1d(width, width // 2, 1) for _ in range(3))
        self.out, self.block = nn.Conv1d(width // 2, width, 1), block

    def windows(self, u, spare):
        half = self.block // 2
        before, after = (torch.zeros(*u.shape[:2], n).to(u.device) for n in (half, spare + half))
        u = torch.cat([before, u, after], dim=-1)
        return u.unfold(2, self.block + 2 * half, self.block).transpose(1, 2).flatten(0, 1)

    def forward(self, x, mask):
        q, k, v = self.q(x), self.k(x), self.v(x)
        videos, width, frames = q.size()
        spare = -frames % self.block
        window = torch.zeros(1, self.block, self.block + self.block // 2 * 2)
        for i in range(self.block):
            window[:, :, i : i + self.block] = 1
        q = F.pad(q, (0, spare)).reshape(videos, width, -1, self.block).transpose(1, 2)
        allowed = window.to(x.device) * self.windows(mask[:, 0:1, :], spare)
        scores = torch.bmm(q.flatten(0, 1).transpose(1, 2), self.windows(k, spare))
        weights = F.softmax(scores / math.sqrt(width) + torch.log(allowed + 1e-6), dim=-1) * allowed
        y = self.out(F.gelu(torch.bmm(self.windows(v, spare), weights.transpose(1, 2))))
        y = y.reshape(videos, -1, 2 * width, self.block).permute(0, 2, 1, 3).flatten(2)
        return y[:, :, :frames] * mask[:, 0:1, :]


class AdvancedLayer(nn.Module):
    """UVAST's."""

    def __init__(self, block, width, rate):
        super().__init__()
        self.rate = rate
        self.first, self.second = (
            nn.Sequential(dilated(width, block), nn.GELU()) for _ in range(2)
        )
        self.inner_norm, self.outer_norm = nn.InstanceNorm1d(width), nn.InstanceNorm1d(width)
        self.attention, self.narrow = RebuiltAttention(width, block), nn.Conv1d(width, width, 1)

    def forward(self, x, mask, is_training):
        out = self.first(x)
        out = out + self.attention(self.inner_norm(out), mask)
        out = F.dropout(self.narrow(out), self.rate, training=is_training)
        return self.outer_norm(x + self.second(out)) * mask[:, 0:1, :]


class UVAST(nn.Module):
    """Its encoder, which labels the frames."""

    def __init__(self, inputs=5, classes=4, width=16, depth=3, rate=0.5):
        super().__init__()
        self.channels = nn.Dropout1d(0.4)
        self.head, self.tail = nn.Conv1d(inputs, width, 1), nn.Conv1d(width, classes, 1)
        self.layers = nn.ModuleList(AdvancedLayer(2**i, width, rate) for i in range(depth))

    def forward(self, x, mask):
        x = self.head(self.channels(x))
        for layer in self.layers:
            x = layer(x, mask, self.training)
        return (self.tail(x) * mask[:, 0:1, :])[None]


# Beside `inputs` and `classes`. DiffAct's are for GTEA, and LTContext's for 50Salads.
PUBLISHED_SIZES = {
    DiffAct: {
        "widths": (64, 24), "depths": (10, 8), "taps": (5, 5), "tapped": (5, 7, 9), "embedding": 512
    },
    LTContext: {"stages": 4, "width": 64, "depth": 9, "block": 64, "stride": 64},
    UVAST: {"width": 64, "depth": 10},
}  # fmt: skip
