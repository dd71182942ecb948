from dataclasses import dataclass, replace
from typing import Any

from dass.errors import DassError, check_choice
from dass.video.flow import DIS, METHODS, TV_L1

FLOW, TRAJECTORY = STACKINGS = ("flow", "trajectory")
_NORMS = ("lrn", "batch")
# The pools of a smaller crop have nothing left.
_MIN_CROP = 59


@dataclass(frozen=True)
class Config:
    """The defaults are the published ones."""

    short_side: int = 256
    crop: int = 224
    # Of the five convolutions and the two full layers.
    widths: tuple[int, ...] = (96, 256, 512, 512, 512, 4096, 2048)
    norm: str = "lrn"
    flow: str = TV_L1
    length: int = 10  # flow fields in a stack
    stacking: str = FLOW
    bidirectional: bool = False
    subtract_mean: bool = True
    spatial_dropout: float = 0.5
    temporal_dropout: float = 0.9
    batch_size: int = 256
    steps: int = 80_000
    learning_rate: float = 0.01
    weight_decay: float = 5e-4
    seed: int = 0
    svm: bool = True
    group_by: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("stacking", STACKINGS), ("flow", METHODS), ("norm", _NORMS)):
            check_choice(name, getattr(self, name), choices)
        for name, least in (("length", 1), ("steps", 1), ("batch_size", 2), ("seed", 0)):
            if getattr(self, name) < least:
                raise DassError(f"{name} must be {least} or more, not {getattr(self, name)}")
        if not _MIN_CROP <= self.crop <= self.short_side:
            raise DassError(f"crop must be from {_MIN_CROP} to short_side, not {self.crop}")
        if self.bidirectional and self.length % 2:
            raise DassError(f"a bidirectional stack needs an even length, not {self.length}")
        if not 0 < self.learning_rate < float("inf"):
            raise DassError(f"learning_rate must be positive, not {self.learning_rate}")

    @staticmethod
    def preset(name: str = "small", **changes: Any) -> "Config":
        check_choice("preset", name, PRESETS)
        return replace(PRESETS[name], **changes)

    def rate_at(self, step: int) -> float:
        """It falls tenfold after 50,000 and 70,000 of every 80,000 steps."""
        return self.learning_rate * 0.1 ** sum(8 * step >= n * self.steps for n in (5, 7))


PRESETS = {
    "published": Config(),
    "small": Config(
        short_side=88,
        crop=80,
        widths=(24, 48, 64, 64, 64, 256, 128),
        norm="batch",
        flow=DIS,
        spatial_dropout=0.25,
        temporal_dropout=0.25,
        batch_size=32,
        steps=1500,
        learning_rate=0.03,
    ),
}
