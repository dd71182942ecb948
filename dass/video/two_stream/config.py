"""The settings of a Two-Stream run."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from annotated_types import Ge, Le

from dass.errors import DassError
from dass.settings import (
    MODEL_FLAGS,
    TRAINING_FLAGS,
    Count,
    NonNegative,
    Positive,
    Settings,
    Whole,
    seed_setting,
    setting,
)

FLOW, TRAJECTORY = STACKINGS = ("flow", "trajectory")

_Rate = Annotated[float, Ge(0), Le(1)]


@dataclass(frozen=True)
class Config(Settings):
    """The two networks and their training. The defaults are the published ones."""

    short_side: Count = 256  # frames are scaled to this shorter side, in pixels
    crop: Annotated[int, Ge(59)] = 224  # the pooling layers leave nothing of a smaller crop
    # The widths of the five convolutions and the two fully connected layers.
    widths: tuple[Count, ...] = (96, 256, 512, 512, 512, 4096, 2048)
    norm: str = setting("lrn", choices=("lrn", "batch"))
    flow: str = setting("tv-l1", choices=("dis", "tv-l1"))
    length: Count = setting(10, "Flow fields in a stack.", MODEL_FLAGS)
    stacking: str = setting(
        FLOW,
        "Stack the flow at fixed pixels (flow), or along their motion (trajectory).",
        MODEL_FLAGS,
        choices=STACKINGS,
    )
    bidirectional: bool = setting(False, "Make half of a stack backward flow.", MODEL_FLAGS)
    subtract_mean: bool = setting(
        True, "Subtract each flow field's mean, to cancel camera motion.", MODEL_FLAGS
    )
    spatial_dropout: _Rate = 0.5
    temporal_dropout: _Rate = 0.9
    batch_size: Annotated[int, Ge(2)] = setting(256, "Clips in a step.", TRAINING_FLAGS)
    steps: Count = setting(80_000, "Optimiser steps.", TRAINING_FLAGS)
    learning_rate: Positive = setting(0.01, "The learning rate before it decays.", TRAINING_FLAGS)
    weight_decay: NonNegative = 5e-4
    seed: Whole = seed_setting()
    svm: bool = setting(
        True, "Fit an SVM that fuses the streams, on a held-out fifth of the clips.", TRAINING_FLAGS
    )
    group_by: str | None = setting(
        None,
        "Holds whole subjects out for the SVM. Give a regular expression that finds the subject in "
        "a clip's name, or a .csv file of clips and subjects.",
        TRAINING_FLAGS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop > self.short_side:
            raise DassError(f"crop must be at most short_side, {self.short_side}, not {self.crop}")
        if self.bidirectional and self.length % 2:
            raise DassError(f"a bidirectional stack needs an even length, not {self.length}")

    @classmethod
    def preset(cls, name: str = "small", **changes: Any) -> Self:
        """A preset's settings, with any changes.

        Args:
            name: "small", for a CPU, or "published".
            **changes: Any other settings.
        """
        return cls.from_preset(PRESETS, name, changes)

    def rate_at(self, step: int) -> float:
        """The learning rate falls tenfold after 50,000 and 70,000 of every 80,000 steps."""
        return self.learning_rate * 0.1 ** sum(8 * step >= n * self.steps for n in (5, 7))


PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(
        short_side=88,
        crop=80,
        widths=(24, 48, 64, 64, 64, 256, 128),
        norm="batch",
        flow="dis",
        spatial_dropout=0.25,
        temporal_dropout=0.25,
        batch_size=32,
        steps=1500,
        learning_rate=0.03,
    ),
    "published": {},
}
