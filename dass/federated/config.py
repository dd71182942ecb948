"""The settings of a federation, which the server decides for every site."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from dass.errors import DassError
from dass.runs.config import TrainConfig
from dass.settings import (
    MODEL_FLAGS,
    TRAINING_FLAGS,
    BelowOne,
    Count,
    Positive,
    Settings,
    Whole,
    same_as,
    seed_setting,
    setting,
)

if TYPE_CHECKING:
    from dass.models.segmenter import Recipe

FEDAVG, BACKCE, FEDSEG = METHODS = ("fedavg", "backce", "fedseg")
IMAGE_MODEL = "unet"
_IMAGE_DEFAULTS: dict[str, Any] = {"learning_rate": 2e-3, "batch_size": 8}
# The server's momentum lengthens each step, which makes the `dass` recipe's rate too high.
_MAX_DEFAULT_RATE = 1e-3


@dataclass(frozen=True)
class Config(Settings):
    """The method, the model and its training. Each field's text describes it."""

    method: str = setting(
        BACKCE,
        "fedavg trains on labelled frames only, backce learns from the others too, and fedseg "
        "adds a contrastive loss.",
        TRAINING_FLAGS,
        choices=METHODS,
    )
    rounds: Count = setting(100, "How many times the sites train and are averaged.", TRAINING_FLAGS)
    local_epochs: Count = setting(1, "A site's passes over its data in a round.", TRAINING_FLAGS)
    sites_per_round: Count | None = setting(
        None, "How many sites are drawn at random for a round. By default all.", TRAINING_FLAGS
    )
    contrast_weight: Positive = setting(0.1, "The weight of the contrastive loss.", TRAINING_FLAGS)
    server_momentum: BelowOne = setting(
        0.7, "The share of the last round's change that is added again.", TRAINING_FLAGS
    )
    model: str | None = setting(
        None, "As for `dass train`, and by default dass. For images, unet.", MODEL_FLAGS
    )
    options: dict[str, Any] = same_as(TrainConfig, "options")
    learning_rate: Positive | None = same_as(TrainConfig, "learning_rate")
    batch_size: Count | None = setting(None, "By default 1 video, or 8 images.", TRAINING_FLAGS)
    subsample: Count = setting(1, "Run the model on every Nth frame.", TRAINING_FLAGS)
    seed: Whole = seed_setting()

    @property
    def takes_images(self) -> bool:
        return self.model == IMAGE_MODEL

    def resolved(self, images: bool) -> "Config":
        """Fills in every default, for images or for videos."""
        config = replace(self, model=self.model or (IMAGE_MODEL if images else "dass"))
        if config.takes_images != images:
            raise DassError(f"{config.model} is not a model for {'images' if images else 'videos'}")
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
        """These settings as those of `dass train`, with a round for each epoch."""
        # Imported here, so that the command line can read the settings without torch.
        from dass.runs.record import resolve_config

        return resolve_config(
            TrainConfig(
                "",
                model=str(self.model),
                options=self.options,
                epochs=self.rounds,
                seed=self.seed,
                learning_rate=self.learning_rate,
                batch_size=self.batch_size or 1,
                max_frames=0,
                subsample=self.subsample,
                adapt=False,
            )
        )

    def recipe(self) -> "Recipe":
        from dass.models.segmenter import Recipe
        from dass.runs.record import recipe_for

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
