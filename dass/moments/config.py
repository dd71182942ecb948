import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pydantic

from dass.data.options import ReadOptions
from dass.data.splits import names_a_table
from dass.errors import DassError, check_choice

GROUNDER, DETECTOR = MODELS = ("2d-tan", "s-2d-tan")
BINS = 256


@dataclass(frozen=True)
class Source:
    """A data set, with files of sentences or else with the labels of segmentation."""

    data: str
    split: int = 1
    train_sentences: str | None = None
    test_sentences: str | None = None
    durations: list[str] = field(default_factory=list)  # Charades' tables
    reading: ReadOptions = field(default_factory=ReadOptions)

    def absolute(self) -> "Source":
        def resolved(path: str | None) -> str | None:
            return path and str(Path(path).resolve())

        group_by = self.reading.group_by
        return Source(
            str(Path(self.data).resolve()),
            self.split,
            resolved(self.train_sentences),
            resolved(self.test_sentences),
            [str(Path(path).resolve()) for path in self.durations],
            replace(
                self.reading, group_by=resolved(group_by) if names_a_table(group_by) else group_by
            ),
        )


@dataclass(frozen=True)
class Config:
    """The defaults are those published for TACoS."""

    model: str = GROUNDER
    clips: int = 128
    # Spans up to this many clips are all candidates.
    dense: int = 16
    width: int = 512
    span_features: str = "pool"
    kernel: int = 5
    layers: int = 8
    # IoUs that give targets of 0 and 1.
    low: float = 0.3
    high: float = 0.7
    nms: float = 0.4
    thresholds: tuple[float, ...] = (0.1, 0.3, 0.5)
    text_layers: int = 3
    word_width: int = 300
    glove: str | None = None
    text_encoder: str | None = None
    epochs: int = 100
    batch_size: int = 32
    learning_rate: float = 1e-4
    seed: int = 0
    # The rest is not in the paper.
    positions: bool = False
    unit_scale: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name, choices in (("model", MODELS), ("span_features", ("pool", "conv"))):
            check_choice(name, getattr(self, name), choices)
        limits = {"dense": BINS, "width": 4096, "kernel": 31, "layers": 32, "text_layers": 8}
        others = ("epochs", "batch_size", "learning_rate")
        for name, most in (limits | {"word_width": 4096} | dict.fromkeys(others, 1e6)).items():
            if not 0 < (value := getattr(self, name)) <= most:
                raise DassError(f"{name} must be above 0 and at most {most:g}, not {value}")
        if self.clips < 2 or BINS % self.clips:
            raise DassError(f"clips must be a power of two from 2 to {BINS}, not {self.clips}")
        if self.dense < 2 or not math.log2(self.dense).is_integer():
            raise DassError(f"dense must be a power of two from 2, not {self.dense}")
        if self.kernel % 2 == 0:
            raise DassError(f"kernel must be odd, not {self.kernel}")
        if not 0 <= self.low < self.high <= 1:
            raise DassError("low and high must rise within 0 to 1")
        if not all(0 <= value < 1 for value in (self.nms, self.dropout, *self.thresholds)):
            raise DassError("nms, dropout and thresholds must be from 0 and below 1")
        if self.seed < 0:
            raise DassError(f"seed must be zero or more, not {self.seed}")
        if self.glove and self.text_encoder:
            raise DassError("pass --glove or --text-encoder, not both")
        if self.model == DETECTOR and (self.glove or self.text_encoder):
            raise DassError(f"{DETECTOR} reads no text, so takes no --glove or --text-encoder")

    @staticmethod
    def preset(name: str = "small", /, model: str = GROUNDER, **changes: Any) -> "Config":
        presets = PRESETS[Config(model).model]
        if name not in presets:
            raise DassError(f"{model} has no preset {name!r}; choose from {', '.join(presets)}")
        settings = asdict(presets[name])
        if unknown := sorted(set(changes) - set(settings)):
            raise DassError(f"{unknown[0]} is no setting; they are {', '.join(settings)}")
        try:
            return pydantic.TypeAdapter(Config).validate_python(settings | changes)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            cause = first.get("ctx", {}).get("error") or f"{first['loc'][0]}: {first['msg']}"
            raise DassError(str(cause)) from error


_SMALL = Config(
    width=48,
    kernel=3,
    layers=3,
    thresholds=(0.3, 0.5, 0.7),
    text_layers=1,
    word_width=48,
    learning_rate=2e-3,
    positions=True,
    unit_scale=True,
    dropout=0.3,
)
PRESETS = {
    GROUNDER: {
        "small": replace(_SMALL, clips=64, epochs=15, batch_size=16),
        "charades": Config(clips=16, low=0.5, high=1, nms=0.45, thresholds=(0.5, 0.7)),
        "activitynet": Config(
            clips=64, kernel=9, layers=4, low=0.5, high=1, nms=0.5, thresholds=(0.3, 0.5, 0.7)
        ),
        "tacos": Config(),
    },
    DETECTOR: {
        "small": replace(
            _SMALL,
            model=DETECTOR,
            clips=128,
            dense=32,
            low=0.4,
            high=0.9,
            epochs=40,
            batch_size=2,
            dropout=0.6,
        ),
        "published": Config(DETECTOR, clips=256, dense=64, kernel=9, layers=4, low=0.5, high=1),
    },
}
