"""ASFormer's attention as its forks write it, and LTAM by unfolding."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from testing.hosts.convolutional import Plain, Stage, dilated


class BlockAttention(nn.Module):
    """`cut` is how windows are made: "loop" as released, by Python slices ordered by block, or
    "unfold", which is the fastest plain form and keeps videos apart."""

    activation, softness = staticmethod(F.relu), 1e-6

    def __init__(self, width, block, decodes, corrected=False, asserts=True, cut="loop"):
        super().__init__()
        self.q, self.k, self.v = (nn.Conv1d(width, width // 2, 1) for _ in range(3))
        self.out = nn.Conv1d(width // 2, width, 1)
        self.block, self.decodes, self.asserts, self.cut = block, decodes, asserts, cut
        self.window = self.make_window(corrected)

    def make_window(self, corrected):
        window = torch.zeros(1, self.block, self.block + self.block // 2 * 2)
        for i in range(self.block):
            window[:, i if corrected else slice(None), i : i + self.block] = 1
        return window

    def windows(self, u, spare):
        half, span = self.block // 2, self.window.shape[2]
        before, after = (torch.zeros(*u.shape[:2], n).to(u.device) for n in (half, spare + half))
        u = torch.cat([before, u, after], dim=-1)
        if self.cut == "unfold":
            return u.unfold(2, span, self.block).transpose(1, 2).flatten(0, 1)
        starts = range(0, u.size(2) - 2 * half, self.block)
        return torch.cat([u[:, :, start : start + span] for start in starts])

    def forward(self, x, memory, mask):
        q, k = self.q(x), self.k(x)
        if self.decodes:
            assert memory is not None
        v = self.v(memory if self.decodes else x)
        videos, width, frames = q.size()
        assert videos == 1 or not self.asserts
        spare = -frames % self.block
        if spare != 0:
            q = F.pad(q, (0, spare))
        q = q.reshape(videos, width, -1, self.block).transpose(1, 2).flatten(0, 1)
        allowed = self.window.to(x.device) * self.windows(mask[:, 0:1, :], spare)
        scores = torch.bmm(q.permute(0, 2, 1), self.windows(k, spare)) / math.sqrt(width)
        weights = F.softmax(scores + torch.log(allowed + self.softness), dim=-1) * allowed
        y = self.out(self.activation(torch.bmm(self.windows(v, spare), weights.permute(0, 2, 1))))
        y = y.reshape(videos, -1, 2 * width, self.block).permute(0, 2, 1, 3).flatten(2)
        return y[:, :, 0:frames] * mask[:, 0:1, :]


class GatheredAttention(BlockAttention):
    """Pads by assignment, and cuts its windows with indices that it makes at each call."""

    def windows(self, u, spare):
        half, frames = self.block // 2, u.shape[2]
        padded = u.new_zeros(*u.shape[:2], frames + spare + 2 * half)
        padded[:, :, half : half + frames] = u
        starts = torch.arange(0, frames + spare, self.block)
        index = (starts[:, None] + torch.arange(self.window.shape[2])).clamp(min=0)
        return padded[:, :, index].transpose(1, 2).flatten(0, 1)


class AttentionLayer(nn.Module):
    def __init__(self, block, width, alpha=1.0, decodes=False, attention=BlockAttention, **options):
        super().__init__()
        self.feed = nn.Sequential(dilated(width, block), nn.ReLU())
        self.norm = nn.InstanceNorm1d(width)
        self.attention = attention(width, block, decodes, **options)
        self.narrow, self.thin, self.alpha = nn.Conv1d(width, width, 1), nn.Dropout(), alpha

    def forward(self, x, memory, mask):
        out = self.feed(x)
        out = self.alpha * self.attention(self.norm(out), memory, mask) + out
        return (x + self.thin(self.narrow(out))) * mask[:, 0:1, :]


class AttentionStage(Stage):
    def forward(self, x, memory, mask):
        x = self.head(x)
        for layer in self.layers:
            x = layer(x, memory, mask)
        return self.tail(x) * mask[:, 0:1, :], x


class ASFormer(nn.Module):
    def __init__(self, inputs=5, classes=4, stages=2, **options):
        super().__init__()
        self.channel_dropout = nn.Dropout1d(0.3)
        self.stages = nn.ModuleList(
            AttentionStage(
                AttentionLayer,
                classes if s else inputs,
                classes=classes,
                alpha=math.exp(-3 * max(s - 1, 0)),
                decodes=s > 0,
                **options,
            )
            for s in range(stages)
        )

    def forward(self, x, mask):
        x, memory, outputs = self.channel_dropout(x), None, []
        for stage in self.stages:
            out, memory = stage(x, memory, mask)
            outputs.append(out)
            x, memory = F.softmax(out, dim=1) * mask[:, 0:1, :], memory * mask[:, 0:1, :]
        return torch.stack(outputs)


class UnfoldedLtam(nn.Module):
    """As DASS's description lists it: for one video, with every window copied out."""

    def __init__(self, n_features, win_size):
        super().__init__()
        self.n_features, self.win_size = n_features, win_size
        self.unfold = nn.Unfold((1, win_size), padding=(0, win_size // 2))

    def forward(self, x):
        frames = x.shape[2]
        windows = self.unfold(x.unsqueeze(2)).view(self.n_features, self.win_size, frames)
        windows = windows.permute(0, 2, 1).reshape(-1, self.win_size)
        weights = F.softmax(x.reshape(1, -1) @ windows / (64 * self.win_size), dim=1)
        return (x + (windows @ weights.T).view(1, self.n_features, frames)) / 2


class EinsumLtam(nn.Module):
    """For any batch and width."""

    def __init__(self, window, mean=False, mode="constant"):
        super().__init__()
        self.window, self.mean, self.mode = window, mean, mode

    def forward(self, x):
        windows = F.pad(x, [self.window // 2] * 2, self.mode).unfold(2, self.window, 1)
        divisor = x.size(1) * x.size(2) if self.mean else 64 * self.window
        weights = (torch.einsum("bct,bctw->bw", x, windows) / divisor).softmax(1)
        return 0.5 * x + 0.5 * torch.einsum("bw,bctw->bct", weights, windows)


class SqueezedLtam(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window = window

    def forward(self, x):
        u, radius = x[0], self.window // 2
        padded = torch.zeros(len(u), u.size(1) + 2 * radius).to(x.device)
        padded[:, radius:-radius] = u
        windows = padded.unfold(1, self.window, 1)
        scores = (u.unsqueeze(2).repeat(1, 1, self.window) * windows).sum(0).sum(0)
        weights = F.softmax(scores / 64 / self.window, 0)
        return torch.stack([u, (windows * weights).sum(2)]).mean(0).unsqueeze(0)


class Positions(nn.Module):
    def __init__(self, width):
        super().__init__()
        angles = torch.arange(10_000) / 10_000 ** (torch.arange(0, width, 2)[:, None] / width)
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], 1).flatten(0, 1))
        self.thin = nn.Dropout()

    def forward(self, x):
        return self.thin(x + self.pe[:, : x.size(2)])


class DASS(nn.Module):
    def __init__(self, inputs=5, classes=4, stages=2, width=16, depth=3, window=9):
        super().__init__()
        self.thin, self.head = nn.Dropout(), nn.Conv1d(inputs, width, 1)
        self.layers = nn.ModuleList(Plain(2**i, width) for i in range(depth))
        self.pe, self.local = Positions(width), UnfoldedLtam(width, window)
        self.tail = nn.Conv1d(width, classes, 1)
        self.stages = nn.ModuleList(
            Stage(Plain, classes, width, classes, depth) for _ in range(stages - 1)
        )

    def forward(self, x):
        z = h = self.head(self.thin(x) if self.training else x)
        for layer in self.layers:
            z = layer(z)
        outputs = [self.tail(z + self.local(z + self.pe(h)))]
        for stage in self.stages:
            outputs.append(stage(F.softmax(outputs[-1], dim=1)))
        return outputs
