"""The baselines: DASS as one would write it in plain PyTorch, sharing no code with the package."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WINDOW = 151
RADIUS = WINDOW // 2
SCALE = 1 / (64 * WINDOW)


def ltam_unfold(x: Tensor) -> Tensor:
    """As the model's description lists it, with every window copied out."""
    windows = F.pad(x, (RADIUS, RADIUS)).unfold(2, WINDOW, 1).reshape(len(x), -1, WINDOW)
    weights = (SCALE * x.reshape(len(x), 1, -1) @ windows).softmax(2)
    return (x + (windows @ weights.mT).view(x.shape)) / 2


def ltam_conv1d(x: Tensor) -> Tensor:
    videos, channels, _ = x.shape
    padded = F.pad(x, (RADIUS, RADIUS)).flatten(0, 1)[None]
    weights = (SCALE * F.conv1d(padded, x, groups=videos)[0]).softmax(1)
    taps = weights.repeat_interleave(channels, 0)[:, None]
    return (x + F.conv1d(padded, taps, groups=videos * channels).view(x.shape)) / 2


def ltam_fft(x: Tensor) -> Tensor:
    x, frames = x.float() if x.dtype == torch.bfloat16 else x, x.shape[2]
    size = _fast_size(frames + RADIUS)
    spectrum = torch.fft.rfft(x, size)
    power = (spectrum * spectrum.conj()).real.sum(1)
    scores = SCALE * torch.fft.irfft(power, size)[:, : RADIUS + 1]
    weights = torch.cat([scores[:, 1:].flip(1), scores], 1).softmax(1)
    response = torch.fft.rfft(F.pad(weights, (0, size - WINDOW)).roll(-RADIUS, 1)).real
    return (x + torch.fft.irfft(spectrum * response[:, None], size)[:, :, :frames]) / 2


def _fast_size(least: int) -> int:
    return min(odd << max(0, math.ceil(math.log2(least / odd))) for odd in (1, 3, 5, 9, 15))


LTAM_FORMS = {"unfold": ltam_unfold, "conv1d": ltam_conv1d, "FFT": ltam_fft}


class Layer(nn.Module):
    def __init__(self, dilation: int, channels: int) -> None:
        super().__init__()
        self.conv_dilated = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation)
        self.conv_in = nn.Conv1d(channels, channels, 1)
        self.dropout = nn.Dropout()

    def forward(self, x: Tensor) -> Tensor:
        return x + self.dropout(self.conv_in(F.relu(self.conv_dilated(x), inplace=True)))


class Stage(nn.Module):
    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.conv_in = nn.Conv1d(inputs, 64, 1)
        self.layers = nn.Sequential(*(Layer(2**layer, 64) for layer in range(10)))
        self.conv_out = nn.Conv1d(64, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv_out(self.layers(self.conv_in(x)))


class LocalStage(Stage):
    def __init__(self, inputs: int, classes: int, ltam: Callable[[Tensor], Tensor]) -> None:
        super().__init__(inputs, classes)
        self.ltam = ltam
        angles = torch.arange(60_000) / 10_000 ** (torch.arange(0, 64, 2)[:, None] / 64)
        table = torch.stack([angles.sin(), angles.cos()], 1).flatten(0, 1)
        self.positions = nn.Buffer(table, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv_in(F.dropout(x, 0.5, self.training))
        z = self.layers(h)
        u = z + F.dropout(h + self.positions[:, : x.shape[2]], 0.5, self.training)
        return self.conv_out(z + self.ltam(u))


class Model(nn.Module):
    """DASS with the given form of LTAM, or MS-TCN without one."""

    def __init__(self, inputs: int, classes: int, ltam: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.stage1 = LocalStage(inputs, classes, ltam) if ltam else Stage(inputs, classes)
        self.stages = nn.ModuleList(Stage(classes, classes) for _ in range(3))

    def forward(self, x: Tensor) -> list[Tensor]:
        logits = [self.stage1(x)]
        for stage in self.stages:
            logits.append(stage(logits[-1].softmax(1)))
        return logits

    def loss(self, stages: list[Tensor], labels: Tensor) -> Tensor:
        losses = []
        for logits in stages:
            logs = logits.log_softmax(1)
            jumps = (logs[:, :, 1:] - logs.detach()[:, :, :-1]).square()
            losses.append(F.nll_loss(logs, labels) + 0.15 * jumps.clamp(max=16).mean())
        return torch.stack(losses).sum()


def _block_windows(q: Tensor, k: Tensor, v: Tensor, block: int) -> tuple[Tensor, ...]:
    """ASFormer's released mask for one video, as (blocks, frames, channels), and its bias."""
    spare = -q.shape[2] % block

    def windows(u: Tensor) -> Tensor:
        halves = F.pad(u[0].T, (0, 0, block // 2, spare + block // 2)).unflatten(0, (-1, block))
        return torch.cat([halves[:-1], halves[1:]], 1)

    mask = windows(torch.ones_like(q[:, :1]))
    mask[:, -1] = 0
    queries = F.pad(q[0].T, (0, 0, 0, spare)).unflatten(0, (-1, block))
    return queries, windows(k), windows(v) * mask, (mask.mT + 1e-6).log()


def attention_bmm(q: Tensor, k: Tensor, v: Tensor, block: int) -> Tensor:
    queries, keys, values, bias = _block_windows(q, k, v, block)
    weights = torch.baddbmm(bias, queries, keys.mT, alpha=q.shape[1] ** -0.5).softmax(2)
    return (weights @ values).flatten(0, 1)[: q.shape[2]].T[None]


def attention_sdpa(q: Tensor, k: Tensor, v: Tensor, block: int) -> Tensor:
    heads = [tensor.contiguous()[:, None] for tensor in _block_windows(q, k, v, block)]
    return F.scaled_dot_product_attention(*heads).flatten(0, 2)[: q.shape[2]].T[None]


ATTENTION_FORMS = {"bmm": attention_bmm, "SDPA": attention_sdpa}


def asrf_class_loss(stages: list[Tensor], labels: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """As ASRF's code has it for one video, with the similarity computed again for each stage."""
    total = x.new_zeros(())
    for logits in stages:
        z, features = logits[0], x[0]
        similarity = (-(features[:, 1:] - features[:, :-1]).norm(dim=0) / 2).exp()
        jumps = F.mse_loss(z[:, 1:].log_softmax(1), z[:, :-1].log_softmax(1), reduction="none")
        total = total + F.cross_entropy(logits, labels, weights)
        total = total + (similarity * jumps.clamp(0, 16)).mean()
    return total
