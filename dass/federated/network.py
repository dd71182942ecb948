"""The networks that the sites train together, and FedSeg's embedding head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dass.devices import exclusive_generators
from dass.errors import DassError
from dass.federated.config import FEDSEG, Config, Plan
from dass.models import Segmenter
from dass.models.partial_loss import check_takes_partial_labels
from dass.models.segmenter import Output
from dass.runs.record import RunRecord
from dass.training.planning import tried_model

_EMBEDDING_WIDTH = 64


class Network(nn.Module):
    """The model and, for the method "fedseg", an embedding head on its last hidden layer."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        images = plan.config.takes_images
        self.model = UNet(plan.channels, len(plan.classes)) if images else build_segmenter(plan)
        self.embedder = None
        self._hidden: list[Tensor] = []
        if plan.config.method == FEDSEG:
            heads: list[Any] = [m for n, m in self.model.named_modules() if n.endswith("conv_out")]
            if not heads:
                raise DassError(
                    "fedseg needs a stage that is not an encoder-decoder; use --method backce"
                )
            width = heads[-1].weight.shape[1]
            heads[-1].register_forward_pre_hook(lambda _, inputs: self._hidden.append(inputs[0]))
            self.embedder = nn.Sequential(
                nn.Linear(width, width), nn.ReLU(), nn.Linear(width, _EMBEDDING_WIDTH)
            )

    def forward(self, x: Tensor, lengths: Tensor | None) -> tuple[Output, Tensor | None]:
        """Returns the output and, with an embedding head, the hidden layer (batch, ..., width)."""
        output = self.model(x, lengths)
        if not self._hidden:
            return output, None
        hidden = self._hidden.pop()
        # Pool images: neighbouring pixels slow the contrastive loss and add little to it.
        pooled = F.avg_pool2d(hidden, 2, ceil_mode=True) if hidden.dim() == 4 else hidden
        return output, pooled.movedim(1, -1)

    def embed(self, hidden: Tensor) -> Tensor:
        assert self.embedder is not None
        return F.normalize(self.embedder(hidden), dim=-1)


def check_buildable(config: Config, classes: list[str]) -> None:
    """Builds the network once, so that a bad option fails before the server waits for sites."""
    with exclusive_generators():
        Network(Plan(config, classes, channels=1))


def build_segmenter(plan: Plan) -> Segmenter:
    record = RunRecord(plan.config.as_training(), plan.classes, plan.channels, {})
    model = tried_model(record, torch.device("cpu"))
    check_takes_partial_labels(record.config.model)
    return model


def _block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    # Group norm, because batch statistics would differ from site to site.
    return nn.Sequential(convolution, nn.GroupNorm(outputs // 8, outputs), nn.ReLU(inplace=True))


def _resized(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear")


class UNet(nn.Module):
    """A small U-Net: down to 1/8 resolution and up to 1/2, with an auxiliary head at 1/4."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.to_half = nn.Sequential(_block(channels + 2, 24, 2), _block(24, 24))
        self.to_quarter = nn.Sequential(_block(24, 48, 2), _block(48, 48))
        self.to_eighth = nn.Sequential(
            _block(48, 64, 2), _block(64, 64), _block(64, 64, dilation=2), nn.Conv2d(64, 48, 1)
        )
        self.up_quarter = _block(48, 48)
        self.up_half = nn.Sequential(nn.Conv2d(48 + 24, 32, 1), nn.ReLU(), _block(32, 32))
        self.auxiliary, self.conv_out = nn.Conv2d(48, classes, 1), nn.Conv2d(32, classes, 1)

    def forward(self, pixels: Tensor, lengths: None = None) -> Output:
        """Takes uint8 (batch, channels, height, width). Both heads' logits have that size."""
        batch, _, height, width = pixels.shape
        axes = [torch.linspace(-1, 1, size, device=pixels.device) for size in (height, width)]
        places = torch.stack(torch.meshgrid(axes, indexing="ij")).expand(batch, -1, -1, -1)
        x = torch.cat([pixels / 64 - 1.75, places], 1).contiguous(memory_format=torch.channels_last)
        half = self.to_half(x)
        quarter = self.to_quarter(half)
        quarter = self.up_quarter(quarter + _resized(self.to_eighth(quarter), quarter))
        half = self.up_half(torch.cat([_resized(quarter, half), half], 1))
        heads = self.auxiliary(quarter), self.conv_out(half)
        return Output([_resized(logits, x).contiguous() for logits in heads])
