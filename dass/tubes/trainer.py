"""The detector and its optimiser, a part of the steps at a time."""

from collections.abc import Generator
from contextlib import closing

import torch
from torch import Tensor

from dass.runs.trainer import StepTrainer
from dass.tubes.config import LIGHT, Config
from dass.tubes.loss import yowo_loss
from dass.tubes.network import Yowo
from dass.tubes.sampling import Sampler
from dass.video.pipeline import ahead


class Trainer(StepTrainer):
    def __init__(self, network: Yowo, sampler: Sampler, config: Config) -> None:
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        optimizer = (
            torch.optim.Adam(
                weights, betas=(0.9, 0.99), weight_decay=config.weight_decay, fused=True
            )
            if config.network == LIGHT
            else torch.optim.SGD(weights, momentum=0.9, weight_decay=config.weight_decay)
        )
        super().__init__(network, optimizer, config)
        self.sampler, self.anchors, self.box_weight = sampler, network.anchors, config.box_weight

    def losses_of(self, steps: range) -> Generator[Tensor, None, None]:
        with closing(ahead(map(self.sampler.batch, steps))) as batches:
            for clips, truths in batches:
                raw = self.network(torch.from_numpy(clips).to(self.anchors.device))
                yield yowo_loss(raw, self.anchors, truths, self.box_weight)
