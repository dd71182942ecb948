"""YOWO's network and loss, built from a run's record.

It follows Köpüklü, Wei and Rigoll, arXiv 1911.06644.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from dass.data.options import BY_VIDEO
from dass.runs.folder import BaseRecord
from dass.runs.record import SegmentationFolder, same_videos
from dass.tubes.backbones import Darknet19, Motion, ResNet, ResNeXt101, conv_norm
from dass.tubes.boxes import Floats, box_iou, shape_iou
from dass.tubes.config import LIGHT, Config, Source

# Caps the log of a box's size relative to its anchor, so that exp cannot overflow.
_MAX_LOG_SIZE = 10.0
_OBJECT_WEIGHT = 5.0
# A prediction with more than this IoU with a true box is exempt from the no-object loss.
_IGNORE_IOU = 0.6
_LIGHT_WIDTH, _PUBLISHED_WIDTH = 128, 1024
# The objectness starts low, so a short training need not learn that most cells are empty.
_LIGHT_OBJECTNESS = -3.0


class GridOutput(NamedTuple):
    """The head's predictions. Each field has the shape (batch, anchors, rows, columns, ...)."""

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


def _conv_relu(inputs: int, outputs: int, size: int) -> nn.Module:
    return conv_norm(inputs, outputs, size).append(nn.ReLU(inplace=True))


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
            _conv_relu(temporal.channels + spatial.channels, width, 1),
            _conv_relu(width, width, 3),
            GramAttention(),
            _conv_relu(width, width, 3),
            nn.Dropout2d(0.1),
            nn.Conv2d(width, width, 1),
        )
        self.head = nn.Conv2d(width, anchors * (5 + classes), 1, bias=False)
        # Widths and heights, as fractions of the frame.
        self.anchors = nn.Buffer(torch.ones(anchors, 2))

    def forward(self, clips: Tensor) -> GridOutput:
        """`clips` is uint8 (batch, frames, size, size, RGB), and each ends at its key frame."""
        return self.detect(self.motion(clips), clips[:, -1])

    def motion(self, clips: Tensor) -> Tensor:
        features: Tensor = self.temporal(clips.movedim(-1, 1) / 255)
        return features.mean(2)

    def detect(self, motion: Tensor, key_frames: Tensor) -> GridOutput:
        features = torch.cat([motion, self.spatial(key_frames.movedim(-1, 1) / 255)], 1)
        raw = self.head(self.fusion(features)).unflatten(1, (len(self.anchors), -1)).movedim(2, -1)
        objectness = (raw[..., 4] + self.objectness_bias).sigmoid()
        return GridOutput(raw[..., :2].sigmoid(), raw[..., 2:4], objectness, raw[..., 5:])


def decode_boxes(raw: GridOutput, anchors: Tensor) -> Tensor:
    """Returns the boxes as x1, y1, x2, y2, in fractions of the frame."""
    grid = raw.offsets.shape[2]
    steps = torch.arange(grid, device=anchors.device)
    cells = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    centres = (cells + raw.offsets) / grid
    halves = anchors[:, None, None] * raw.log_sizes.clamp(max=_MAX_LOG_SIZE).exp() / 2
    return torch.cat([centres - halves, centres + halves], -1)


class Truth(NamedTuple):
    """The true boxes and classes of one key frame."""

    boxes: Floats  # as fractions of the frame
    classes: NDArray[np.int64]


def yowo_loss(
    raw: GridOutput, anchors: Tensor, truths: Sequence[Truth], box_weight: float = 1.0
) -> Tensor:
    """Computes YOWO's loss, summed over the batch.

    Each true box is assigned to the cell of its centre, and there to the free anchor with the most
    similar shape.
    """
    predicted = decode_boxes(raw, anchors).detach().cpu().double().numpy()
    shapes, grid = anchors.cpu().double().numpy(), predicted.shape[2]
    is_empty = np.ones(predicted.shape[:-1], bool)
    # By (clip, anchor, row, column): the offsets, the log sizes, the IoU and the class.
    assigned: dict[tuple[int, ...], list[float]] = {}
    for clip, (boxes, classes) in enumerate(truths):
        overlaps = box_iou(predicted[clip, ..., None, :], boxes)
        is_empty[clip] = overlaps.max(-1, initial=0) <= _IGNORE_IOU
        sides, centres = boxes[:, 2:] - boxes[:, :2], grid * (boxes[:, :2] + boxes[:, 2:]) / 2
        cells = centres.astype(int).clip(0, grid - 1)
        for n, shape_overlaps in enumerate(shape_iou(sides, shapes)):
            places = ((clip, int(a), *cells[n, ::-1].tolist()) for a in np.argsort(-shape_overlaps))
            if place := next((place for place in places if place not in assigned), None):
                log_sizes, iou = np.log(sides[n] / shapes[place[1]]), overlaps[(*place[1:], n)]
                assigned[place] = [*centres[n] - cells[n], *log_sizes, iou, classes[n]]
                is_empty[place] = False

    at = tuple(torch.tensor(list(assigned), dtype=torch.long, device=anchors.device).view(-1, 4).T)
    targets = raw.logits.new_tensor(np.array(list(assigned.values())).reshape(-1, 6))
    shape = torch.cat([raw.offsets[at], raw.log_sizes[at]], 1)
    log_p = -F.cross_entropy(raw.logits[at], targets[:, 5].long(), reduction="none")
    return (
        box_weight * F.smooth_l1_loss(shape, targets[:, :4], reduction="sum") / 2
        + _OBJECT_WEIGHT * (raw.objectness[at] - targets[:, 4]).square().sum() / 2
        + (raw.objectness * torch.from_numpy(is_empty).to(anchors.device)).square().sum() / 2
        - ((1 - log_p.exp()).square() * log_p).sum()
    )


@dataclass(frozen=True)
class Record(BaseRecord):
    TASK = "tubes"

    config: Config
    source: Source
    classes: list[str]
    training_videos: dict[str, str]  # a digest of each video's tubes and file, by name
    stages: list[tuple[int, int]]  # the shape of the light network's ResNet

    def changed_data(self, stored: Self) -> list[str]:
        is_same = same_videos(self.training_videos, stored.training_videos)
        return [n for n in super().changed_data(stored) if n != "training_videos" or not is_same]

    def grouped_as_begun(self, source: Source) -> Source:
        """Gives `source` the run's grouping if it has none. Release 0.5.0 made folds by video."""
        is_old = not any(":" in digest for digest in self.training_videos.values())
        own = self.source.group_by or (BY_VIDEO if is_old else None)
        return replace(source, group_by=source.group_by or own)

    def videos_of(self, source: Source) -> list[str]:
        """The training videos, if `source` asks for the run's own fold. Its folder may move."""
        own = replace(self.grouped_as_begun(self.source), data=source.data)
        return list(self.training_videos) if source == own else []


def labeller_folder(run: Path) -> SegmentationFolder:
    return SegmentationFolder(run / "labeller")


def build_network(record: Record, resnet: ResNet | None = None) -> Yowo:
    """Pass `resnet` if the record's pretrained backbone is loaded already."""
    config, head = record.config, (record.config.anchors, len(record.classes))
    if config.network == LIGHT:
        resnet = resnet or ResNet(record.stages, pretrained=bool(config.backbone))
        network = Yowo(Motion(), resnet, _LIGHT_WIDTH, *head, _LIGHT_OBJECTNESS)
    else:
        network = Yowo(ResNeXt101(), Darknet19(), _PUBLISHED_WIDTH, *head)
    # Frames come channels-last, and weights in that layout save each convolution a copy.
    for weight in network.parameters():
        if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.dim()):
            weight.data = weight.data.contiguous(memory_format=layout)
    return network
