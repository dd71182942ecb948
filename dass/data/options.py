from dataclasses import dataclass, fields, replace
from typing import Any

from dass.errors import DassError, check_choice

CHANNELS_FIRST, FRAMES_FIRST = LAYOUTS = ("channels-first", "frames-first")
# Frames count from 0 and end before `end`; or end on it; or count from 1 and end on it.
FRAMES, INCLUSIVE, FROM_ONE, SECONDS = UNITS = (
    "frames",
    "frames-inclusive",
    "frames-from-1",
    "seconds",
)


@dataclass(frozen=True)
class ReadOptions:
    """What the files cannot tell."""

    layout: str | None = None
    key: str | None = None  # of the array, in a file that holds several
    fill_gaps: bool = False
    fps: float | None = None
    units: str | None = None
    tracks: list[str] | None = None  # ELAN's tiers, or BORIS's subjects
    background: list[str] | None = None  # the first labels the frames between segments
    folds: int | None = None
    group_by: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("layout", LAYOUTS), ("units", UNITS)):
            if (value := getattr(self, name)) is not None:
                check_choice(name, value, choices)
        if self.fps is not None and not 0 < self.fps < float("inf"):
            raise DassError(f"fps must be positive, not {self.fps}")
        if self.folds is not None and self.folds < 2:
            raise DassError(f"folds must be 2 or more, not {self.folds}")

    def overridden(self, given: dict[str, Any]) -> "ReadOptions":
        """By those that are not None."""
        return replace(self, **{name: value for name, value in given.items() if value is not None})

    @staticmethod
    def among(settings: Any) -> "ReadOptions":
        """From any object that has these attributes."""
        return ReadOptions(**{f.name: getattr(settings, f.name) for f in fields(ReadOptions)})
