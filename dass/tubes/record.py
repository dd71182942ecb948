"""What a run stores beside its weights, and the network that follows from it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from dass.runs.folder import RunFolder
from dass.training.task_folder import TaskFolder
from dass.tubes.config import LIGHT, Config, Source
from dass.tubes.light_backbones import Motion, ResNet
from dass.tubes.network import Yowo
from dass.tubes.published_backbones import Darknet19, ResNeXt101

_LIGHT_WIDTH, _PUBLISHED_WIDTH = 128, 1024
# Nearly every cell is empty, and a short training has no steps to spare for learning that.
_LIGHT_OBJECTNESS = -3.0


@dataclass(frozen=True)
class Record:
    config: Config
    source: Source
    classes: list[str]
    training_videos: dict[str, str]  # a digest of each one's tubes
    stages: list[tuple[int, int]]  # of the light network's ResNet


def run_folder(path: Path | str) -> TaskFolder[Record]:
    return TaskFolder(path, "tubes", Record)


def labeller_folder(run: Path) -> RunFolder:
    return RunFolder(run / "labeller")


def build_network(record: Record, resnet: ResNet | None = None) -> Yowo:
    """`resnet` is the record's, if that is loaded already."""
    config, head = record.config, (record.config.anchors, len(record.classes))
    if config.network == LIGHT:
        resnet = resnet or ResNet(record.stages, pretrained=bool(config.backbone))
        network = Yowo(Motion(), resnet, _LIGHT_WIDTH, *head, _LIGHT_OBJECTNESS)
    else:
        network = Yowo(ResNeXt101(), Darknet19(), _PUBLISHED_WIDTH, *head)
    # As the frames come, which spares each convolution a copy.
    for weight in network.parameters():
        if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.dim()):
            weight.data = weight.data.contiguous(memory_format=layout)
    return network
