"""YOWO (Köpüklü, Wei and Rigoll, arXiv 1911.06644)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dass.tubes.light_backbones import Motion, ResNet
from dass.tubes.published_backbones import Darknet19, ResNeXt101

# A box this many times its anchor's size is none, and would overflow.
_MAX_LOG_SIZE = 10.0


class Raw(NamedTuple):
    """Each is (batch, anchors, rows, columns, ...)."""

    offsets: Tensor  # σ(tx), σ(ty)
    log_sizes: Tensor  # tw, th
    objectness: Tensor  # σ(to)
    logits: Tensor


class GramAttention(nn.Module):
    """F + γ·softmax(FFᵀ)F, where F has a row for each channel."""

    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(2)
        return x + self.gamma * ((rows @ rows.mT).softmax(2) @ rows).view(x.shape)


def _convolved(inputs: int, outputs: int, size: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Yowo(nn.Module):
    def __init__(
        self,
        temporal: ResNeXt101 | Motion,
        spatial: Darknet19 | ResNet,
        width: int,
        anchors: int,
        classes: int,
        objectness_bias: float = 0.0,
    ) -> None:
        super().__init__()
        self.temporal, self.spatial, self.objectness_bias = temporal, spatial, objectness_bias
        self.fusion = nn.Sequential(
            _convolved(temporal.channels + spatial.channels, width, 1),
            _convolved(width, width, 3),
            GramAttention(),
            _convolved(width, width, 3),
            nn.Dropout2d(0.1),
            nn.Conv2d(width, width, 1),
        )
        self.head = nn.Conv2d(width, anchors * (5 + classes), 1, bias=False)
        # Widths and heights, as shares of the frame.
        self.anchors = nn.Buffer(torch.ones(anchors, 2))

    def forward(self, clips: Tensor) -> Raw:
        """`clips` is uint8 (batch, frames, size, size, RGB), and each ends at its key frame."""
        return self.detect(self.motion(clips), clips[:, -1])

    def motion(self, clips: Tensor) -> Tensor:
        features: Tensor = self.temporal(clips.movedim(-1, 1) / 255)
        return features.mean(2)

    def detect(self, motion: Tensor, key_frames: Tensor) -> Raw:
        features = torch.cat([motion, self.spatial(key_frames.movedim(-1, 1) / 255)], 1)
        raw = self.head(self.fusion(features)).unflatten(1, (len(self.anchors), -1)).movedim(2, -1)
        objectness = (raw[..., 4] + self.objectness_bias).sigmoid()
        return Raw(raw[..., :2].sigmoid(), raw[..., 2:4], objectness, raw[..., 5:])


def decode_boxes(raw: Raw, anchors: Tensor) -> Tensor:
    """Corners, as shares of the frame."""
    grid = raw.offsets.shape[2]
    steps = torch.arange(grid, device=anchors.device)
    cells = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    centres = (cells + raw.offsets) / grid
    halves = anchors[:, None, None] * raw.log_sizes.clamp(max=_MAX_LOG_SIZE).exp() / 2
    return torch.cat([centres - halves, centres + halves], -1)
