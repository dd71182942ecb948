"""ED-TCN, following its PyTorch version. DASS can also use it as a stage."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dass_kernels as dk
from dass.models.chunks import FrameSource, convolve, labels_of, on_disk, reach, sweep
from dass.models.loss import median_frequency_weights
from dass.models.segmenter import Output, Segmenter
from dass.models.spec import ModelSpec, Options, PeerFormat, StateDict, has_key, out_channels
from dass_kernels.nn import DilatedConv1d, Projection
from dass_kernels.nn.children import call
from dass_kernels.reference.padding import frame_counts

KERNEL_SIZE, MID_CHANNELS = 25, (128, 160)


class EncoderDecoder(nn.Module):
    """Two convolutions that each halve the frames, and two that bring them back."""

    def __init__(
        self,
        in_channels: int,
        n_classes: int,
        kernel_size: int = KERNEL_SIZE,
        mid_channels: Sequence[int] = MID_CHANNELS,
        *,
        dropout: float = 0.3,
        input_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        outer, inner = mid_channels
        if min(outer, inner, kernel_size) < 1:
            raise ValueError("kernel_size and both mid_channels must be positive")
        self.dropout, self.input_dropout = dropout, input_dropout
        self.enc1 = DilatedConv1d(in_channels, outer, kernel_size)
        self.enc2 = DilatedConv1d(outer, inner, kernel_size)
        self.dec1 = DilatedConv1d(inner, inner, kernel_size)
        self.dec2 = DilatedConv1d(inner, outer, kernel_size)
        self.conv_out = Projection(outer, n_classes)
        for convolution in (self.enc1, self.enc2, self.dec1, self.dec2, self.conv_out):
            assert convolution.bias is not None
            nn.init.xavier_normal_(convolution.weight)
            nn.init.zeros_(convolution.bias)

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        if self.training and self.input_dropout:
            x = dk.dropout_add(x, dropout=self.input_dropout, training=True, lengths=lengths)
        frames, whole = x.shape[2], frame_counts(x, lengths)
        x, half = _pool(self.block(self.enc1, x, whole), whole)
        half_frames = x.shape[2]
        x, quarter = _pool(self.block(self.enc2, x, half), half)
        x = self.block(self.dec1, _resize(x, quarter, half, half_frames), half)
        x = self.block(self.dec2, _resize(x, half, whole, frames), whole)
        return call(self.conv_out, x, lengths)

    def block(self, convolution: DilatedConv1d, x: Tensor, lengths: Tensor | None) -> Tensor:
        x = call(convolution, x, lengths)
        x = dk.dropout_add(x, dropout=self.dropout, training=self.training, relu=True)
        return x / (x.amax(1, keepdim=True) + 1e-5)

    def in_chunks(self, x: FrameSource) -> FrameSource:
        def block(convolution: DilatedConv1d, x: FrameSource) -> FrameSource:
            return on_disk(
                sweep(lambda u: self.block(convolution, u, None), [x], reach(convolution))
            )

        def pooled(x: FrameSource) -> FrameSource:
            return FrameSource(x.frames // 2, lambda a, b: F.max_pool1d(x.read(2 * a, 2 * b), 2))

        half = pooled(block(self.enc1, x))
        decoded = block(self.dec1, resized(pooled(block(self.enc2, half)), half.frames))
        return convolve(self.conv_out, block(self.dec2, resized(decoded, x.frames)))


def _pool(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The maximum of each pair of frames. An odd last frame is dropped, unless it is alone."""
    # torch's pooling, or a branch, would fix an exported model's length or whether that is odd.
    even = 2 * torch.arange(torch.sym_max(x.shape[2] // 2, 1), device=x.device)
    x = torch.maximum(
        x.index_select(2, even), x.index_select(2, (even + 1).clamp(max=x.shape[2] - 1))
    )
    return x, torch.where(lengths == 1, 1, lengths // 2)


def _resize(x: Tensor, lengths: Tensor, new_lengths: Tensor, frames: int) -> Tensor:
    sources = nearest_frames(torch.arange(frames, device=x.device), lengths, new_lengths)
    return x.gather(2, sources[:, None].expand(-1, x.shape[1], -1))


def nearest_frames(targets: Tensor, lengths: Tensor, new_lengths: Tensor) -> Tensor:
    """Each video's source frame for each target frame. The ratio is float32, as in torch."""
    ratios = lengths.float() / new_lengths.clamp(min=1).float()
    return (targets * ratios[:, None]).long().minimum(lengths[:, None] - 1).clamp(min=0)


def resized(x: FrameSource, frames: int) -> FrameSource:
    """Nearest-neighbour resizing. A read takes in all the source frames that it spans."""

    def read(start: int, stop: int) -> Tensor:
        sizes = torch.tensor([x.frames]), torch.tensor([frames])
        sources = nearest_frames(torch.arange(start, stop), *sizes)[0]
        part = x.read(int(sources[0]), int(sources[-1]) + 1)
        return part[..., (sources - sources[0]).to(part.device)]

    return FrameSource(frames, read)


class EDTCN(Segmenter):
    def __init__(self, in_channels: int, n_classes: int, **options: Any) -> None:
        super().__init__()
        self.stage1 = EncoderDecoder(in_channels, n_classes, **options)
        self.class_weight = nn.Buffer(torch.ones(n_classes))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Output:
        return Output([self.stage1(x, lengths=lengths)], lengths)

    def fit_loss_weights(self, videos: Sequence[Tensor]) -> None:
        self.class_weight.copy_(median_frequency_weights(videos, len(self.class_weight)))

    def loss(self, output: Output, labels: Tensor) -> Tensor:
        options: Any = {"class_weights": self.class_weight, "over": "frames"}
        return dk.segmentation_loss(output.stages, labels, lengths=output.lengths, **options)

    def run_in_chunks(self, x: FrameSource) -> tuple[FrameSource, Tensor]:
        logits = self.stage1.in_chunks(x)
        return logits, labels_of(logits, self.likeliest)


def read_encoder_decoder(state: StateDict, stage: str) -> Options:
    return {
        "kernel_size": state[f"{stage}.enc1.weight"].shape[2],
        "mid_channels": [
            out_channels(state, f"{stage}.enc1"),
            out_channels(state, f"{stage}.enc2"),
        ],
    }


SPEC = ModelSpec(
    EDTCN,
    {"kernel_size": KERNEL_SIZE, "mid_channels": list(MID_CHANNELS), "dropout": 0.3},
    peer=PeerFormat(
        # With later stages, it is a DASS model whose first stage is an ED-TCN.
        lambda keys: has_key(keys, r"(stage1\.)?enc1\.") and not has_key(keys, r"stages\."),
        [(r"^(enc[12]|dec[12]|conv_out)\.", r"stage1.\1.")],
        lambda state: read_encoder_decoder(state, "stage1"),
    ),
)
