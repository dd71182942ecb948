"""Both networks and their optimiser, a part of the steps at a time."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import torch
from torch import Tensor

from dass.runs.trainer import StepTrainer
from dass.video.backbone import channels_first
from dass.video.pipeline import ahead
from dass.video.two_stream.config import Config
from dass.video.two_stream.network import TwoStream, multi_task_loss
from dass.video.two_stream.sampling import Class, draw_batch


class Trainer(StepTrainer):
    def __init__(self, network: TwoStream, classes: list[Class], config: Config) -> None:
        weights = network.parameters()
        optimizer = torch.optim.SGD(weights, momentum=0.9, weight_decay=config.weight_decay)
        super().__init__(network, optimizer, config)
        self.classes, self.config = classes, config

    def losses_of(self, steps: range) -> Generator[Tensor, None, None]:
        config, device = self.config, next(self.network.parameters()).device
        with (
            # On a CPU the cores are the networks'.
            ThreadPoolExecutor(torch.get_num_threads() if device.type == "cuda" else 1) as pool,
            closing(ahead(draw_batch(self.classes, config, n, pool.map) for n in steps)) as batches,
        ):
            for batch, chosen in batches:
                tasks, labels = torch.tensor([each[:2] for each in chosen], device=device).T
                logits = self.network(*(channels_first(x, device) for x in batch))
                yield multi_task_loss(logits, tasks, labels)
