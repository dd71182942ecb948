"""The spatial and temporal networks of Two-Stream, and their multi-task loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dass.video.two_stream.config import Config

# Each convolution's kernel, stride and padding, and whether a pool follows. The paper gives no
# padding; this is that of Chatfield et al.'s CNN-M, which ends at 6 × 6.
_LAYERS = ((7, 2, 0, True), (5, 2, 1, True), (3, 1, 1, False), (3, 1, 1, False), (3, 1, 1, True))
# Flow is rescaled to a frame with this short side, which gives it about the range of the colours.
_FLOW_SIDE = 128


class Stream(nn.Module):
    """CNN-M, with a head for each data set."""

    def __init__(
        self, config: Config, inputs: int, classes: Sequence[int], dropout: float, lrn_layers: int
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        side, width = config.crop, inputs
        for index, (kernel, stride, padding, pooled) in enumerate(_LAYERS):
            layers.append(nn.Conv2d(width, config.widths[index], kernel, stride, padding))
            side, width = (side + 2 * padding - kernel) // stride + 1, config.widths[index]
            layers += [nn.BatchNorm2d(width)] if config.norm == "batch" else []
            layers.append(nn.ReLU(inplace=True))
            if config.norm == "lrn" and index < lrn_layers:
                layers.append(nn.LocalResponseNorm(5, alpha=5e-4, beta=0.75, k=2))
            if pooled:
                layers.append(nn.MaxPool2d(3, 2, ceil_mode=True))
                side //= 2
        layers.append(nn.Flatten())
        width *= side**2
        for outputs in config.widths[len(_LAYERS) :]:
            layers += [nn.Linear(width, outputs), nn.ReLU(inplace=True), nn.Dropout(dropout)]
            width = outputs
        self.trunk = nn.Sequential(*layers)
        self.heads = nn.ModuleList(nn.Linear(width, count) for count in classes)
        for layer in layers:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")


class TwoStream(nn.Module):
    def __init__(self, config: Config, classes: Sequence[int]) -> None:
        super().__init__()
        self.flow_scale = _FLOW_SIDE / config.short_side
        self.spatial = Stream(config, 3, classes, config.spatial_dropout, lrn_layers=2)
        self.temporal = Stream(
            config, 2 * config.length, classes, config.temporal_dropout, lrn_layers=1
        )

    def features(self, rgb: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        """Takes RGB (B, 3, crop, crop) in 0 to 255 and flow (B, 2·length, crop, crop) in pixels."""
        return self.spatial.trunk(rgb / 127.5 - 1), self.temporal.trunk(flow * self.flow_scale)

    def forward(self, rgb: Tensor, flow: Tensor) -> list[Tensor]:
        """Returns logits of shape (B, 2 streams, classes) for each data set."""
        still, moving = self.features(rgb, flow)
        heads = zip(self.spatial.heads, self.temporal.heads, strict=True)
        return [torch.stack([first(still), second(moving)], 1) for first, second in heads]


def multi_task_loss(logits: Sequence[Tensor], tasks: Tensor, labels: Tensor) -> Tensor:
    """Sums the cross-entropy of every head and stream, each on its own data set's samples."""
    losses = [
        2 * nn.functional.cross_entropy(own[mine].mT, labels[mine, None].expand(-1, 2))
        for task, own in enumerate(logits)
        if (mine := tasks == task).any()
    ]
    return torch.stack(losses).sum()
