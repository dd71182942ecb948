import math
from dataclasses import dataclass, field, replace
from typing import Any

from dass.errors import DassError, check_choice
from dass.runs.config import TrainConfig
from dass.training.recipes import Recipe, recipe_for, resolve_config

FEDAVG, BACKCE, FEDSEG = METHODS = ("fedavg", "backce", "fedseg")
IMAGE_MODEL = "unet"
_IMAGE_DEFAULTS: dict[str, Any] = {"learning_rate": 2e-3, "batch_size": 8}
# The server's momentum lengthens each step, and the `dass` recipe's rate is then too high.
_MAX_DEFAULT_RATE = 1e-3


@dataclass(frozen=True)
class Config:
    """What the server decides for every site. None stands for the model's recipe."""

    method: str = BACKCE
    rounds: int = 100
    local_epochs: int = 1
    sites_per_round: int | None = None
    contrast_weight: float = 0.1
    server_momentum: float = 0.7
    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    learning_rate: float | None = None
    batch_size: int | None = None
    subsample: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        counts = ("rounds", "local_epochs", "sites_per_round", "batch_size", "subsample")
        for name in (*counts, "contrast_weight", "learning_rate"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise DassError(f"{name} must be positive, not {value}")
        if not 0 <= self.server_momentum < 1:
            raise DassError(
                f"server_momentum must be from 0 to below 1, not {self.server_momentum}"
            )
        if self.seed < 0:
            raise DassError(f"seed must be zero or more, not {self.seed}")

    @property
    def takes_images(self) -> bool:
        return self.model == IMAGE_MODEL

    def resolved(self, images: bool) -> "Config":
        """With every default filled in, for images or for videos."""
        config = replace(self, model=self.model or (IMAGE_MODEL if images else "dass"))
        if config.takes_images != images:
            raise DassError(f"{config.model} is no model for {'images' if images else 'videos'}")
        if images:
            if self.options or self.subsample != 1:
                raise DassError(f"{IMAGE_MODEL} takes no options and no subsample")
            return replace(config, **{k: getattr(self, k) or v for k, v in _IMAGE_DEFAULTS.items()})
        training = config.as_training()
        if "priors" in training.options and self.options.get("priors"):
            raise DassError("priors need every frame's class, which no site has")
        # No site sees which class follows which.
        options = training.options | ({"priors": False} if "priors" in training.options else {})
        return replace(
            config,
            options=options,
            learning_rate=self.learning_rate
            or min(config.recipe().learning_rate, _MAX_DEFAULT_RATE),
            batch_size=training.batch_size,
        )

    def as_training(self) -> TrainConfig:
        """Of a model for videos. A round stands for an epoch."""
        return resolve_config(
            TrainConfig(
                "",
                model=str(self.model),
                options=self.options,
                epochs=self.rounds,
                seed=self.seed,
                learning_rate=self.learning_rate,
                batch_size=self.batch_size or 1,
                subsample=self.subsample,
            )
        )

    def recipe(self) -> Recipe:
        if self.takes_images:
            return Recipe(self.rounds, self.learning_rate or 0, warmup_epochs=1, average=True)
        return recipe_for(self.as_training())


@dataclass(frozen=True)
class Plan:
    """All that a site needs to build the model."""

    config: Config
    classes: list[str]
    channels: int
    columns: list[str] | None = None
