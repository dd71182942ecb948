"""The settings of a moments run, and where its data is."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from annotated_types import Ge, Gt, Le

from dass.data.options import ReadOptions
from dass.errors import DassError, check_choice
from dass.settings import (
    DATA_FLAGS,
    DATA_FOLDER,
    MODEL_FLAGS,
    TRAINING_FLAGS,
    BelowOne,
    Count,
    Positive,
    Settings,
    Whole,
    seed_setting,
    setting,
)

GROUNDER, DETECTOR = MODELS = ("2d-tan", "s-2d-tan")
BINS = 256

_Width = Annotated[int, Gt(0), Le(4096)]
_Share = Annotated[float, Ge(0), Le(1)]


@dataclass(frozen=True)
class Source(Settings):
    """A data set, with files of sentences or else with segmentation labels."""

    data: str = field(metadata=DATA_FOLDER)
    split: Whole = setting(1, "Which split of a labelled data set to use.", DATA_FLAGS)
    train_sentences: str | None = setting(
        None,
        "Sentences, in the format of Charades-STA, ActivityNet Captions or TACoS.",
        DATA_FLAGS,
        is_path=bool,
    )
    test_sentences: str | None = setting(
        None, "The sentences of the test videos, in the same format.", DATA_FLAGS, is_path=bool
    )
    durations: list[str] = setting(
        [],
        "For Charades-STA: a table with the columns id and length. Repeatable.",
        DATA_FLAGS,
        is_path=bool,
    )
    reading: ReadOptions = field(default_factory=ReadOptions)


@dataclass(frozen=True)
class Config(Settings):
    """The network and its training. The defaults are those published for TACoS."""

    model: str = setting(
        GROUNDER, "2d-tan finds sentences; s-2d-tan detects actions.", MODEL_FLAGS, choices=MODELS
    )
    # A video is divided into this many clips. With None, training chooses from the true spans.
    clips: Count | None = 128
    dense: Annotated[int, Le(BINS)] = 16  # every span of up to this many clips is a candidate
    width: _Width = 512
    span_features: str = setting("pool", choices=("pool", "conv"))
    kernel: Annotated[int, Gt(0), Le(31)] = 5
    layers: Annotated[int, Gt(0), Le(32)] = 8
    # A candidate's target rises from 0 to 1 as its IoU with the truth goes from `low` to `high`.
    low: _Share = 0.3
    high: _Share = 0.7
    nms: BelowOne = 0.4  # a span is dropped if its IoU with a better one exceeds this
    thresholds: tuple[BelowOne, ...] = (0.1, 0.3, 0.5)  # the IoUs at which recall is scored
    text_layers: Annotated[int, Gt(0), Le(8)] = 3
    word_width: _Width = 300
    glove: str | None = setting(
        None, "A file of word vectors. Without one they are learned.", MODEL_FLAGS
    )
    text_encoder: str | None = setting(
        None, "A sentence encoder's name on the Hugging Face hub, or its folder.", MODEL_FLAGS
    )
    epochs: Annotated[Count, Le(10**6)] = setting(100, "Passes over the data.", TRAINING_FLAGS)
    batch_size: Annotated[Count, Le(10**6)] = setting(32, "Examples in a step.", TRAINING_FLAGS)
    learning_rate: Positive = setting(1e-4, "Adam's learning rate.", TRAINING_FLAGS)
    seed: Whole = seed_setting()
    # These three are not in the paper.
    positions: bool = False
    unit_scale: bool = False
    dropout: BelowOne = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clips is not None and (self.clips < 2 or BINS % self.clips):
            raise DassError(f"clips must be a power of two from 2 to {BINS}, not {self.clips}")
        if self.dense < 2 or not math.log2(self.dense).is_integer():
            raise DassError(f"dense must be a power of two from 2, not {self.dense}")
        if self.kernel % 2 == 0:
            raise DassError(f"kernel must be odd, not {self.kernel}")
        if self.low >= self.high:
            raise DassError(f"low must be below high, not {self.low} and {self.high}")
        if self.glove and self.text_encoder:
            raise DassError("pass --glove or --text-encoder, not both")
        if self.model == DETECTOR and (self.glove or self.text_encoder):
            raise DassError(f"{DETECTOR} reads no text, so takes no --glove or --text-encoder")

    @property
    def chosen_clips(self) -> int:
        """`clips`, which a run's settings always have."""
        if self.clips is None:
            raise DassError(
                "clips is not chosen yet; set it, or take the settings of a trained run"
            )
        return self.clips

    @classmethod
    def preset(cls, name: str = "small", /, model: str | None = None, **changes: Any) -> Self:
        """A preset's settings, with any changes.

        Args:
            name: "small", for a CPU. Or a published one: "charades", "activitynet" or "tacos" for
                2d-tan, and "published" for s-2d-tan.
            model: "2d-tan", the default, or "s-2d-tan".
            **changes: Any other settings.
        """
        check_choice("model", model or GROUNDER, MODELS)
        changes |= {"model": model} if model else {}
        return cls.from_preset(PRESETS[model or GROUNDER], name, changes)


_SMALL: dict[str, Any] = dict(
    clips=None,
    width=48,
    kernel=3,
    layers=3,
    thresholds=(0.3, 0.5, 0.7),
    text_layers=1,
    word_width=48,
    learning_rate=2e-3,
    positions=True,
    unit_scale=True,
)
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    GROUNDER: {
        "small": dict(_SMALL, epochs=15, batch_size=16, dropout=0.3),
        "charades": dict(clips=16, low=0.5, high=1, nms=0.45, thresholds=(0.5, 0.7)),
        "activitynet": dict(
            clips=64, kernel=9, layers=4, low=0.5, high=1, nms=0.5, thresholds=(0.3, 0.5, 0.7)
        ),
        "tacos": {},
    },
    DETECTOR: {
        "small": dict(_SMALL, dense=32, low=0.4, high=0.9, epochs=40, batch_size=2, dropout=0.6),
        "published": dict(clips=256, dense=64, kernel=9, layers=4, low=0.5, high=1),
    },
}
