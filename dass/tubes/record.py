"""What a run stores beside its weights, and the network that follows from it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from dass.runs.folder import BaseRecord
from dass.runs.record import SegmentationFolder
from dass.tubes.backbones import Darknet19, Motion, ResNet, ResNeXt101
from dass.tubes.config import LIGHT, Config, Source
from dass.tubes.network import Yowo

_LIGHT_WIDTH, _PUBLISHED_WIDTH = 128, 1024
# The objectness starts low, so a short training need not learn that most cells are empty.
_LIGHT_OBJECTNESS = -3.0


@dataclass(frozen=True)
class Record(BaseRecord):
    TASK = "tubes"

    config: Config
    source: Source
    classes: list[str]
    training_videos: dict[str, str]  # a digest of each video's tubes, by name
    stages: list[tuple[int, int]]  # the shape of the light network's ResNet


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
