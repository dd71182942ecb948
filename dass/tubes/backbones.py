"""The detector's 2D and 3D branches: a light pair for CPUs, and YOWO's published pair."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dass.errors import DassError
from dass.pretrained import load_model, loading, measure_processor

# The width and the number of blocks of each of the three stages.
Stages = Sequence[tuple[int, int]]
RESNET_18 = ((64, 2), (128, 2), (256, 2))
# ImageNet's channel statistics, for a ResNet that comes without an image processor.
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_POOL = "pool"
# Darknet-19 before and after YOLOv2's passthrough tap. A negative width means 1×1, others 3×3.
_TO_TAP = (32, _POOL, 64, _POOL, 128, -64, 128, _POOL, 256, -128, 256, _POOL, *(512, -256) * 2, 512)
_PAST_TAP = (_POOL, 1024, -512, 1024, -512, 1024, 1024, 1024)


def conv_norm(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, dims: int = 2
) -> nn.Sequential:
    """A 2D or 3D convolution with "same" padding, and then batch norm."""
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
    convolution = conv(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, norm(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.shortcut = conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.first, self.second = (
            conv_norm(inputs, outputs, 3, stride),
            conv_norm(outputs, outputs, 3),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    """The first three stages of a ResNet, with a stride of 16.

    They are our own modules, so that a run opens without the hub. If the network is `pretrained`,
    only its last stage is trained.
    """

    def __init__(self, stages: Stages, pretrained: bool) -> None:
        super().__init__()
        self.channels, self.pretrained = stages[0][0], pretrained
        parts = [conv_norm(3, self.channels, 7, 2).extend([nn.ReLU(), nn.MaxPool2d(3, 2, 1)])]
        for stage, (width, blocks) in enumerate(stages):
            first = _Block(self.channels, width, 2 if stage else 1)
            parts.append(
                nn.Sequential(first, *(_Block(width, width, 1) for _ in range(blocks - 1)))
            )
            self.channels = width
        self.early, self.last = nn.Sequential(*parts[:-1]), parts[-1]
        self.early.requires_grad_(not pretrained)
        self.mean, self.deviation = (
            nn.Buffer(torch.tensor(values).view(3, 1, 1)) for values in (_MEAN, _DEVIATION)
        )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.early.train(mode and not self.pretrained)
        return self

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.last(self.early((x - self.mean) / self.deviation))
        return features


def load_resnet(name: str) -> tuple[ResNet, Stages]:
    """Copies a pretrained ResNet from the Hugging Face hub or from a local folder."""
    model, found, revision = load_model(name, None)
    config, unfit = model.config, f"{name}: must be a ResNet of basic blocks, such as 18 or 34"
    if config.model_type != "resnet" or config.layer_type != "basic" or len(config.depths) < 3:
        raise DassError(unfit)
    stages = list(zip(config.hidden_sizes[:3], config.depths[:3], strict=True))
    ours, probe = ResNet(stages, pretrained=True).eval(), torch.rand(1, 3, 32, 32)

    def layers(network: nn.Module) -> list[nn.Module]:
        return [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)]

    try:
        # Match the layers by order, because libraries rename their keys.
        for own, other in zip(layers(ours), layers(model), strict=False):
            own.load_state_dict(other.state_dict())
        with torch.no_grad():
            output = model((probe - ours.mean) / ours.deviation, output_hidden_states=True)
            torch.testing.assert_close(ours(probe), output.hidden_states[3], rtol=1e-3, atol=1e-3)
    except (RuntimeError, AssertionError) as error:
        raise DassError(unfit) from error
    with loading(name) as transformers:
        has_processor = transformers.utils.cached_file(
            found,
            "preprocessor_config.json",
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
        )
    if has_processor:
        (channels, mean, deviation), _ = measure_processor(found, revision, 224)
        # The first convolution takes over the order of the channels, so a run needs no processor.
        order, first = torch.tensor(channels).argsort(), layers(ours)[0].get_parameter("weight")
        first.data = first.data[:, order]
        for buffer, levels in ((ours.mean, mean), (ours.deviation, deviation)):
            buffer.copy_(torch.tensor(levels)[order].view(3, 1, 1) / 255)
    return ours, stages


class Motion(nn.Module):
    """The light 3D branch, with a stride of 16. It sees grey frames and their differences."""

    channels = 128

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs, kernel, stride, padding in (
            (2, 32, (2, 6, 6), (2, 4, 4), (0, 1, 1)),
            (32, 48, 3, (1, 2, 2), 1),
            (48, 64, 3, (2, 2, 2), 1),
            (64, 96, 3, (2, 1, 1), 1),
            (96, self.channels, 3, (2, 1, 1), 1),
        ):
            convolution = nn.Conv3d(inputs, outputs, kernel, stride, padding, bias=False)
            self.layers.extend([convolution, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True)])

    def forward(self, clips: Tensor) -> Tensor:
        # With the key frame first, the strides drop the oldest frames.
        grey = clips.mean(1).flip(1)
        changes = grey.diff(dim=1, append=grey[:, -1:])
        features: Tensor = self.layers(torch.stack([grey, 4 * changes], -1).movedim(-1, 1))
        return features


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            conv_norm(inputs, inner, 1, dims=3),
            nn.ReLU(inplace=True),
            conv_norm(inner, inner, 3, stride, groups=32, dims=3),
            nn.ReLU(inplace=True),
            conv_norm(inner, 2 * inner, 1, dims=3),
        )
        is_same = stride == 1 and inputs == 2 * inner
        self.shortcut = (
            nn.Identity() if is_same else conv_norm(inputs, 2 * inner, 1, stride, dims=3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.path(x) + self.shortcut(x))


class ResNeXt101(nn.Sequential):
    """The published 3D branch, with a stride of 32."""

    channels = 2048

    def __init__(self) -> None:
        stem = nn.Conv3d(3, 64, 7, (1, 2, 2), 3, bias=False)
        super().__init__(stem, nn.BatchNorm3d(64), nn.ReLU(inplace=True), nn.MaxPool3d(3, 2, 1))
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
        layers.extend(conv_norm(inputs, abs(width), 1 if width < 0 else 3))
        layers.append(nn.LeakyReLU(0.1, inplace=True))
        inputs = abs(width)
    return layers


class Darknet19(nn.Module):
    """The published 2D branch: Darknet-19 with YOLOv2's head, with a stride of 32."""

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
