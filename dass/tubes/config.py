"""The settings of a tubes run, and where its data is."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from annotated_types import Ge, Le, MultipleOf

from dass.data.options import FOLD_FLAGS, GROUP_BY_HELP, ReadOptions
from dass.errors import DassError
from dass.files import names_a_table
from dass.settings import (
    DATA_FLAGS,
    DATA_FOLDER,
    MODEL_FLAGS,
    TRAINING_FLAGS,
    Count,
    NonNegative,
    Positive,
    Settings,
    Whole,
    same_as,
    seed_setting,
    setting,
)

LIGHT, PUBLISHED = "light", "published"
ALL, ANNOTATED = FRAMES = ("all", "annotated")
FRAMES_HELP = "all, or only those with a true box (annotated), as YOWO's authors do."

_Few = Annotated[int, Ge(1), Le(64)]
_ClipLength = Annotated[int, Ge(2), Le(64)]


@dataclass(frozen=True)
class Config(Settings):
    """The detector and its training. The defaults are the published ones."""

    network: str = setting(PUBLISHED, choices=(LIGHT, PUBLISHED))
    backbone: str | None = setting(
        None,
        "The light network's ResNet-18 or 34: its name on the Hugging Face hub, or its folder.",
        MODEL_FLAGS,
    )
    size: Annotated[int, Ge(64), Le(1024), MultipleOf(32)] = setting(
        224, "Frames are stretched to a square with this side, in pixels.", MODEL_FLAGS
    )
    length: _ClipLength = setting(16, "Frames in a clip, which ends at the key frame.", MODEL_FLAGS)
    anchors: _Few = 5
    steps: Count = setting(70_000, "Optimiser steps.", TRAINING_FLAGS)
    batch_size: Annotated[int, Ge(2)] = setting(24, "Clips in a step.", TRAINING_FLAGS)
    learning_rate: Positive = setting(1e-4, "The learning rate before it decays.", TRAINING_FLAGS)
    weight_decay: NonNegative = 5e-4
    warmup_steps: Whole = 0
    box_weight: Positive = 1.0  # the weight of the boxes' smooth-L1 loss
    most_frame_step: _Few = 2  # a training clip's frame stride is random, from 1 to this
    # The feature bank averages `bank_clips` clips that do not overlap, of `bank_length` frames.
    bank_length: _ClipLength = 8
    bank_clips: _Few = 8
    frames: str = setting(
        ALL, f"The frames to train on and score: {FRAMES_HELP}", TRAINING_FLAGS, choices=FRAMES
    )
    seed: Whole = seed_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backbone and self.network == PUBLISHED:
            raise DassError("only the light network takes a backbone")

    @classmethod
    def preset(cls, name: str = LIGHT, **changes: Any) -> Self:
        """A preset's settings, with any changes.

        Args:
            name: "light", for a CPU, or "published".
            **changes: Any other settings.
        """
        return cls.from_preset(PRESETS, name, changes)

    def rate_at(self, step: int) -> float:
        """The learning rate, which halves after 3, 4, 5 and 6 sevenths of the steps."""
        halvings = sum(7 * step >= n * self.steps for n in (3, 4, 5, 6))
        return self.learning_rate * min(1, (step + 1) / (self.warmup_steps + 1)) * 0.5**halvings


PRESETS: dict[str, dict[str, Any]] = {
    LIGHT: dict(
        network=LIGHT,
        backbone="microsoft/resnet-18",
        size=128,
        length=12,
        anchors=3,
        steps=1000,
        batch_size=8,
        learning_rate=1e-3,
        warmup_steps=20,
        box_weight=3.0,
        most_frame_step=1,
        bank_clips=3,
    ),
    PUBLISHED: {},
}


@dataclass(frozen=True)
class Source(Settings):
    """A data set and a split. `folds` and `group_by` are for a data set that lists no splits."""

    data: str = field(metadata=DATA_FOLDER)
    split: Whole = setting(1, "Which split's test videos to use.", DATA_FLAGS)
    folds: Annotated[int, Ge(2)] | None = same_as(ReadOptions, "folds")
    group_by: str | None = setting(None, GROUP_BY_HELP, FOLD_FLAGS, is_path=names_a_table)
