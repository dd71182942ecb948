"""Teaches BCN's barrier networks where actions start and end, before the rest is trained."""

import math
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor, nn

from dass.errors import DassError
from dass.models.barriers import barrier_loss, barrier_targets
from dass.models.bcn import BCN
from dass.training.batches import Examples
from dass.training.recipes import Recipe

_WEIGHT_DECAY, _RESIZED_BATCH = 1e-4, 40

# Called with (epochs done, epochs in all).
OnEpoch = Callable[[int, int], None]


def pretrain_barriers(
    model: BCN,
    examples: Examples,
    background: Collection[int],
    recipe: Recipe,
    random: np.random.Generator,
    on_epoch: OnEpoch,
) -> None:
    device, post = next(model.parameters()).device, model.post_processor
    labels = [torch.from_numpy(video.labels) for video in examples.videos]

    def targets(cells: int | None) -> list[Tensor]:
        share = model.preset.box_share
        return [barrier_targets(v, background, cells or len(v), share).to(device) for v in labels]

    def features(video: int) -> Tensor:
        return examples[video].features[None].to(device)

    def frame_loss(batch: list[int]) -> Tensor:
        scores = model.barriers(features(batch[0])).sigmoid()
        return barrier_loss(scores[0, 0], frame_targets[batch[0]])

    def cell_loss(batch: list[int]) -> Tensor:
        assert post is not None
        scores = post(torch.cat([post.resize(features(video)) for video in batch])).sigmoid()
        return barrier_loss(scores[:, 0], torch.stack([cell_targets[video] for video in batch]))

    frame_targets = targets(None)
    learners = [_Learner(model.barriers, frame_loss, 1)]
    if post is not None:
        cell_targets = targets(post.cells)
        learners.append(_Learner(post, cell_loss, _RESIZED_BATCH))
    for epoch in range(recipe.pretrain_epochs):
        rate = recipe.pretrain_rate * 0.3 ** (3 * epoch // recipe.pretrain_epochs)
        for learner in learners:
            if not math.isfinite(learner.run_epoch(random.permutation(len(labels)).tolist(), rate)):
                raise DassError(
                    f"{examples.videos[0].path.parent}: the barriers' loss is not finite in "
                    f"pretraining epoch {epoch + 1}; try --standardize"
                )
        on_epoch(epoch + 1, recipe.pretrain_epochs)


class _Learner:
    def __init__(self, network: nn.Module, loss: Callable[[list[int]], Tensor], size: int) -> None:
        self.network, self.loss, self.batch_size = network, loss, size
        self.optimizer = torch.optim.Adam(
            network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True
        )

    def run_epoch(self, order: list[int], rate: float) -> float:
        """Returns the summed loss, and leaves the network as frozen or not as it was."""
        trainable = next(self.network.parameters()).requires_grad
        self.network.requires_grad_(True)
        self.optimizer.param_groups[0]["lr"] = rate
        losses = []
        for first in range(0, len(order), self.batch_size):
            loss = self.loss(order[first : first + self.batch_size])
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.detach())
        self.network.requires_grad_(trainable)
        return float(torch.stack(losses).sum())
