"""How a model is trained by default."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Recipe:
    """`TrainConfig` describes the fields that have no comment here, and can override them."""

    epochs: int = 50
    learning_rate: float = 5e-4
    weight_decay: float = 0.0
    standardize: bool = False
    warmup_epochs: int = 0
    average: bool = False
    swap: float = 0.0
    warp: float = 0.0
    class_noise: float = 0.0
    pretrain_epochs: int = 0
    pretrain_rate: float = 0.0  # zero for a model that has no pretraining
    halve_on_plateau: bool = False
    decay_after: int | None = None  # after this many epochs, the rate is multiplied by 0.3
    frozen_epochs: int = 0  # the second parameter group does not train for this many epochs

    def rates(self, losses: Sequence[float]) -> tuple[float, float]:
        """Both parameter groups' learning rates for the epoch after those with these losses.

        They follow from the losses alone, so a resumed run needs no scheduler's state.
        """
        rate = self.learning_rate
        if self.halve_on_plateau:
            rate = _after_plateaus(rate, losses)
        if len(losses) < self.warmup_epochs:
            rate /= 4
        if self.decay_after is not None and len(losses) >= self.decay_after:
            rate *= 0.3
        return rate, 0.0 if len(losses) < self.frozen_epochs else rate / 10


def _after_plateaus(rate: float, losses: Sequence[float]) -> float:
    optimizer = torch.optim.SGD([torch.zeros(())], rate)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)
    for loss in losses:
        scheduler.step(loss)
    return float(optimizer.param_groups[0]["lr"])
