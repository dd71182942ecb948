"""How each model is trained: all but `dass` as published. A configuration overrides it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dass.models import resolve_options
from dass.runs.config import TrainConfig


@dataclass(frozen=True)
class Recipe:
    epochs: int = 50
    learning_rate: float = 5e-4
    weight_decay: float = 0.0
    standardize: bool = False
    warmup_epochs: int = 0  # at a quarter of the rate
    average: bool = False
    # See augmentation.py.
    swap: float = 0.0
    warp: float = 0.0
    class_noise: float = 0.0
    halve_on_plateau: bool = False
    decay_after: int | None = None  # epochs, after which the rate is 0.3 of itself
    # For BCN's barrier networks.
    pretrain_epochs: int = 0
    pretrain_rate: float = 0.0
    frozen_epochs: int = 0

    def rates(self, losses: Sequence[float]) -> tuple[float, float]:
        """The model's and its barrier network's, for the epoch after those with these losses.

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


_RECIPES = {
    "dass": Recipe(
        50,
        2e-3,
        standardize=True,
        warmup_epochs=1,
        average=True,
        swap=0.5,
        warp=0.5,
        class_noise=1.5,
    ),
    "mstcn2": Recipe(epochs=100),
    "asformer": Recipe(epochs=120, weight_decay=1e-5, halve_on_plateau=True),
}
_BCN_RECIPES = {
    "50salads": Recipe(
        50, 1e-3, decay_after=30, pretrain_epochs=300, pretrain_rate=1e-3, frozen_epochs=15
    ),
    "breakfast": Recipe(
        50, 5e-4, decay_after=30, pretrain_epochs=100, pretrain_rate=1e-4, frozen_epochs=20
    ),
    "gtea": Recipe(
        60, 5e-4, decay_after=20, pretrain_epochs=100, pretrain_rate=2e-4, frozen_epochs=18
    ),
}
CONFIGURABLE = (
    "epochs",
    "learning_rate",
    "weight_decay",
    "pretrain_epochs",
    "standardize",
    "warmup_epochs",
    "average",
    "swap",
    "warp",
    "class_noise",
)


def recipe_for(config: TrainConfig) -> Recipe:
    recipe = _RECIPES.get(config.model, Recipe())
    if config.model == "bcn":
        dataset = resolve_options(config.model, config.options)["dataset"]
        # Building the model names a data set that is unknown.
        recipe = _BCN_RECIPES.get(str(dataset), recipe)
        # A short trial should not wait for the whole published pretraining.
        share = min(1, (config.epochs or recipe.epochs) / recipe.epochs)
        epochs = math.ceil(round(share * recipe.pretrain_epochs, 6))
        recipe = dataclasses.replace(recipe, pretrain_epochs=epochs)
    given = {name: getattr(config, name) for name in CONFIGURABLE}
    return dataclasses.replace(recipe, **{k: v for k, v in given.items() if v is not None})


def resolve_config(config: TrainConfig) -> TrainConfig:
    """With every default filled in. A run stores this, so later defaults cannot change it."""
    options, recipe = resolve_options(config.model, config.options), recipe_for(config)
    values = {name: getattr(recipe, name) for name in CONFIGURABLE}
    return dataclasses.replace(config, options=options, **values)


def _after_plateaus(rate: float, losses: Sequence[float]) -> float:
    optimizer = torch.optim.SGD([torch.zeros(())], rate)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)
    for loss in losses:
        scheduler.step(loss)
    return float(optimizer.param_groups[0]["lr"])
