import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dass.models.segmenter import Output


def _block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    # Batch statistics would differ from site to site.
    return nn.Sequential(convolution, nn.GroupNorm(outputs // 8, outputs), nn.ReLU(inplace=True))


def _resized(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear")


class UNet(nn.Module):
    """Down to an eighth and back to a half of the resolution, with a second head at a quarter."""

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
        """`pixels` is uint8 (batch, channels, height, width). Both heads give that size."""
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
