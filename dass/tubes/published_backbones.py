"""YOWO's own two branches. Each gives a grid of a 32nd of the frame."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_POOL = "pool"
# A negative width is a 1×1 convolution, and the others are 3×3.
_TO_TAP = (32, _POOL, 64, _POOL, 128, -64, 128, _POOL, 256, -128, 256, _POOL, *(512, -256) * 2, 512)
_PAST_TAP = (_POOL, 1024, -512, 1024, -512, 1024, 1024, 1024)


def _normed(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv3d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            _normed(inputs, inner, 1),
            nn.ReLU(inplace=True),
            _normed(inner, inner, 3, stride, groups=32),
            nn.ReLU(inplace=True),
            _normed(inner, 2 * inner, 1),
        )
        is_same = stride == 1 and inputs == 2 * inner
        self.shortcut = nn.Identity() if is_same else _normed(inputs, 2 * inner, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.path(x) + self.shortcut(x))


class ResNeXt101(nn.Sequential):
    channels = 2048

    def __init__(self) -> None:
        super().__init__(
            nn.Conv3d(3, 64, 7, (1, 2, 2), 3, bias=False),
            nn.BatchNorm3d(64),
            nn.ReLU(inplace=True),
            nn.MaxPool3d(3, 2, 1),
        )
        inputs = 64
        for stage, (inner, blocks) in enumerate(((128, 3), (256, 4), (512, 23), (1024, 3))):
            for block in range(blocks):
                self.append(_Bottleneck(inputs, inner, 2 if stage and not block else 1))
                inputs = 2 * inner


def _darknet_layers(inputs: int, widths: tuple[int | str, ...]) -> nn.Sequential:
    layers = nn.Sequential()
    for width in widths:
        if isinstance(width, str):
            layers.append(nn.MaxPool2d(2))
            continue
        convolution = nn.Conv2d(inputs, abs(width), 1 if width < 0 else 3, 1, "same", bias=False)
        inputs = abs(width)
        layers.extend([convolution, nn.BatchNorm2d(inputs), nn.LeakyReLU(0.1, inplace=True)])
    return layers


class Darknet19(nn.Module):
    """With YOLOv2's head."""

    channels = 425

    def __init__(self) -> None:
        super().__init__()
        self.to_tap, self.past_tap = _darknet_layers(3, _TO_TAP), _darknet_layers(512, _PAST_TAP)
        self.from_tap = _darknet_layers(512, (-64,)).append(nn.PixelUnshuffle(2))
        self.head = _darknet_layers(1280, (1024,)).append(nn.Conv2d(1024, self.channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        tap = self.to_tap(x)
        features: Tensor = self.head(torch.cat([self.from_tap(tap), self.past_tap(tap)], 1))
        return features
