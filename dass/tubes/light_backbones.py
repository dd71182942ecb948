"""Two branches that train on a CPU. Each gives a grid of a 16th of the frame."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dass.errors import DassError
from dass.pretrained import load_model

# The width and the number of blocks of each of the three stages.
Stages = Sequence[tuple[int, int]]
RESNET_18 = ((64, 2), (128, 2), (256, 2))
# ImageNet's.
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.shortcut = _normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.first, self.second = _normed(inputs, outputs, 3, stride), _normed(outputs, outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    """Its first three stages, in modules of our own so that a run needs no hub to open.

    If it is `pretrained`, only the last one learns.
    """

    def __init__(self, stages: Stages, pretrained: bool) -> None:
        super().__init__()
        self.channels, self.pretrained = stages[0][0], pretrained
        parts = [_normed(3, self.channels, 7, 2).extend([nn.ReLU(), nn.MaxPool2d(3, 2, 1)])]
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
    """From the Hugging Face hub, or a folder like one there."""
    model, _, _ = load_model(name, None)
    config, unfit = model.config, f"{name}: must be a ResNet of basic blocks, such as 18 or 34"
    if config.model_type != "resnet" or config.layer_type != "basic" or len(config.depths) < 3:
        raise DassError(unfit)
    stages = list(zip(config.hidden_sizes[:3], config.depths[:3], strict=True))
    ours, probe = ResNet(stages, pretrained=True).eval(), torch.rand(1, 3, 32, 32)

    def layers(network: nn.Module) -> list[nn.Module]:
        return [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)]

    try:
        # By their order, since libraries rename their keys.
        for own, other in zip(layers(ours), layers(model), strict=False):
            own.load_state_dict(other.state_dict())
        with torch.no_grad():
            output = model((probe - ours.mean) / ours.deviation, output_hidden_states=True)
            torch.testing.assert_close(ours(probe), output.hidden_states[3], rtol=1e-3, atol=1e-3)
    except (RuntimeError, AssertionError) as error:
        raise DassError(unfit) from error
    return ours, stages


class Motion(nn.Module):
    """3D convolutions over the clip in grey, and its changes from frame to frame."""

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
