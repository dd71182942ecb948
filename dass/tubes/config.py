import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dass.data.splits import names_a_table
from dass.errors import DassError, check_choice

LIGHT, PUBLISHED = "light", "published"
ALL, ANNOTATED = FRAMES = ("all", "annotated")
_SIZES = range(64, 1025, 32)
_MAX_COUNT = 64


@dataclass(frozen=True)
class Config:
    """The defaults are the published ones."""

    network: str = PUBLISHED
    backbone: str | None = None  # the light network's pretrained ResNet
    size: int = 224  # frames are stretched to a square
    length: int = 16  # frames in a clip, which ends at the key frame
    anchors: int = 5
    steps: int = 70_000
    batch_size: int = 24
    learning_rate: float = 1e-4
    weight_decay: float = 5e-4
    warmup_steps: int = 0
    box_weight: float = 1.0  # of the smooth-L1 loss
    most_frame_step: int = 2  # a training clip takes every frame, up to every so-manieth
    # The bank has disjoint clips of that length, and averages that many.
    bank_length: int = 8
    bank_clips: int = 8
    frames: str = ALL  # those that are trained on and scored
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("network", self.network, (LIGHT, PUBLISHED))
        check_choice("frames", self.frames, FRAMES)
        if self.size not in _SIZES:
            raise DassError(f"size must be a multiple of 32 from 64 to 1024, not {self.size}")
        for name in ("length", "bank_length", "bank_clips", "anchors", "most_frame_step"):
            least = 2 if name.endswith("length") else 1
            if not least <= (value := getattr(self, name)) <= _MAX_COUNT:
                raise DassError(f"{name} must be from {least} to {_MAX_COUNT}, not {value}")
        for name, least in (("steps", 1), ("batch_size", 2), ("seed", 0), ("warmup_steps", 0)):
            if getattr(self, name) < least:
                raise DassError(f"{name} must be {least} or more, not {getattr(self, name)}")
        for name in ("learning_rate", "box_weight"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise DassError(f"{name} must be positive, not {value}")
        if self.backbone and self.network == PUBLISHED:
            raise DassError("only the light network takes a backbone")

    @staticmethod
    def preset(name: str = LIGHT, **changes: Any) -> "Config":
        check_choice("preset", name, PRESETS)
        return replace(PRESETS[name], **changes)

    def rate_at(self, step: int) -> float:
        """It halves after 30,000, 40,000, 50,000 and 60,000 of every 70,000 steps."""
        halvings = sum(7 * step >= n * self.steps for n in (3, 4, 5, 6))
        return self.learning_rate * min(1, (step + 1) / (self.warmup_steps + 1)) * 0.5**halvings


PRESETS = {
    LIGHT: Config(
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
    PUBLISHED: Config(),
}


@dataclass(frozen=True)
class Source:
    """A data set and a split. `folds` and `group_by` are for one that lists no splits."""

    data: str
    split: int = 1
    folds: int | None = None
    group_by: str | None = None

    def absolute(self) -> "Source":
        table = self.group_by if names_a_table(self.group_by) else None
        group_by = str(Path(table).resolve()) if table else self.group_by
        return replace(self, data=str(Path(self.data).resolve()), group_by=group_by)
