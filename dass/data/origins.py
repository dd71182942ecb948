"""The record of how `dass extract` made a feature file. docs/video.md describes its format."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.errors import DassError
from dass.files import read_text, write_atomically

ENDING = ".dass.json"
_FORMAT_VERSION = 2
# The versions of the colour conversion. They differ only for HDR video, which the old one clips,
# and for HD video without colour tags, which it reads as BT.601.
OLD_COLOURS, COLOURS = 1, 2
_UPGRADE = "to upgrade, extract every video again with --overwrite, and train a new run"
# Frame rates within 2% count as equal: 29.97 and 30 do, 24 and 25 do not.
_RATE_TOLERANCE = 1.02
# These keys only locate the weights, so they are not compared. The digest identifies the weights.
_LOCATIONS = ("backbone", "revision", "weights")


@dataclass(frozen=True, eq=False)
class Origin:
    """The extractor, source video and frame times of one feature file."""

    extractor: dict[str, Any]
    video_digest: str
    channels: int
    # In seconds: the start of each of the video's frames, and the end of the last.
    times: NDArray[np.float64]
    # The video's frame that each feature vector was computed from.
    picked: NDArray[np.int64]
    resampled_to: float | None
    # The version of the colour conversion. None if every version gives this video the same colours.
    colours: int | None = None

    @property
    def video_frames(self) -> int:
        return len(self.times) - 1

    @property
    def video_fps(self) -> float:
        return round(self.video_frames / float(self.times[-1] - self.times[0]), 3)

    @property
    def fps(self) -> float:
        return self.resampled_to or self.video_fps

    @cached_property
    def edges(self) -> NDArray[np.int64]:
        """The video's frame at the start of each feature vector, and at the last one's end."""
        return np.append(self.picked, self.video_frames)

    def vector_of_each_frame(self) -> NDArray[np.intp]:
        return self.picked.searchsorted(np.arange(self.video_frames), "right") - 1


def origin_path(features: Path) -> Path:
    return features.with_name(features.stem + ENDING)


def write_origin(features: Path, origin: Origin) -> None:
    content = {"format_version": _FORMAT_VERSION, **asdict(origin), "times": origin.times.tolist()}
    content["picked"] = origin.picked.tolist() if origin.resampled_to else None
    write_atomically(origin_path(features), json.dumps(content) + "\n")


def read_origin(features: Path) -> Origin | None:
    if not (path := origin_path(features)).exists():
        return None
    text = read_text(path)
    try:
        content = json.loads(text)
        if (version := content.pop("format_version")) in (1, _FORMAT_VERSION):
            # Format 1 does not say whether the conversion mattered for its video.
            if content.setdefault("colours", OLD_COLOURS) not in (None, OLD_COLOURS, COLOURS):
                raise ValueError("its colours are unknown")
            times, picked = np.array(content.pop("times"), np.float64), content.pop("picked")
            if not (times[-1] > times[0] and (np.diff(times) >= 0).all()):
                raise ValueError("its times do not increase")
            picked = np.array(picked or range(len(times) - 1), np.int64)
            return Origin(dict(content.pop("extractor")), times=times, picked=picked, **content)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DassError(f"{path}: damaged, or not written by dass: {error!r}") from error
    raise DassError(f"{path}: has format version {version}; upgrade dass")


def difference(extractor: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    """Describes how two extractors' settings differ. None if they give equal features."""
    if extractor.get("digest") != wanted.get("digest"):
        own, other = (each.get("backbone") or "a model in a folder" for each in (extractor, wanted))
        return f"other weights of {own}" if own == other else f"{own}, not {other}"
    if ("scaling" in extractor) != ("scaling" in wanted):
        own, other = "the model's own preprocessing", "the guessed preprocessing of dass 0.5.0"
        own, other = (own, other) if "scaling" in extractor else (other, own)
        return f"{own}, not {other} ({_UPGRADE})"
    for key in sorted({*extractor, *wanted} - {*_LOCATIONS}):
        if extractor.get(key) != wanted.get(key):
            return f"{key} {extractor.get(key)}, not {wanted.get(key)}"
    return None


def mismatch(own: "Origin | Extraction", wanted: "Origin | Extraction") -> str | None:
    """Describes why two kinds of features cannot be mixed. None if they can."""
    cause = difference(own.extractor, wanted.extractor)
    if not cause and {own.colours, wanted.colours} == {OLD_COLOURS, COLOURS}:
        return f"other colours, since dass 0.5.0 misread HDR and untagged HD video ({_UPGRADE})"
    return cause


@dataclass(frozen=True)
class Extraction:
    """How the features of a data set, and so of a run, were made."""

    extractor: dict[str, Any]
    lowest_fps: float
    highest_fps: float
    resampled_to: float | None
    # As in `Origin`. The default is for a run of 0.5.0, which does not store it.
    # `mismatch` compares it, since None fits any version.
    colours: int | None = field(default=OLD_COLOURS, compare=False)

    @staticmethod
    def shared_by(origins: Mapping[str, Origin | None]) -> "Extraction | None":
        """Combines the files' origins, which must share an extractor. None if no file has one."""
        known = {source: origin for source, origin in origins.items() if origin}
        if not known:
            return None
        # Compare with a file whose colours depend on the conversion, if there is one.
        name, first = max(known.items(), key=lambda item: item[1].colours is not None)
        for source, origin in origins.items():
            _check_made_like(first, origin, source, f"those of {Path(name).name}")
        rates, asked = [o.fps for o in known.values()], {o.resampled_to for o in known.values()}
        resampled_to = asked.pop() if len(asked) == 1 else None
        return Extraction(first.extractor, min(rates), max(rates), resampled_to, first.colours)

    def merged_with(self, other: "Extraction") -> "Extraction":
        return Extraction(
            self.extractor,
            min(self.lowest_fps, other.lowest_fps),
            max(self.highest_fps, other.highest_fps),
            self.resampled_to if self.resampled_to == other.resampled_to else None,
            self.colours or other.colours,
        )

    def without_paths(self) -> "Extraction":
        """Removes local paths, for sending to another machine. A name on the hub is kept."""
        if "weights" in self.extractor:
            return replace(self, extractor=self.extractor | {"weights": []})
        if Path(str(self.extractor.get("backbone"))).is_absolute():
            return replace(self, extractor=self.extractor | {"backbone": ""})
        return self

    @property
    def fps(self) -> float | None:
        """The videos' common frame rate, or None if their rates differ."""
        return self.highest_fps if self.highest_fps <= _RATE_TOLERANCE * self.lowest_fps else None

    def resampling(self, fps: float) -> float | None:
        """Returns the rate to resample a video to, or None if `fps` is in the training range."""
        if self.lowest_fps / _RATE_TOLERANCE <= fps <= self.highest_fps * _RATE_TOLERANCE:
            return None
        return self.lowest_fps if fps < self.lowest_fps else self.highest_fps

    def check(self, origin: Origin | None, source: str) -> None:
        """Refuses features from another extractor or at another frame rate than the run's."""
        _check_made_like(self, origin, source, "the run's")
        if origin and (fps := self.resampling(origin.fps)):
            raise DassError(
                f"{source}: has {origin.fps:g} frames a second, unlike the run's features; "
                f"extract it with --fps {fps:g}"
            )


def _check_made_like(
    wanted: Origin | Extraction, own: Origin | None, source: str, whose: str
) -> None:
    if own is None:
        raise DassError(
            f"{source}: has no {origin_path(Path(source)).name} beside it, so its features cannot "
            f"be compared with {whose}; keep that file, which dass extract wrote, beside them"
        )
    if cause := mismatch(own, wanted):
        raise DassError(f"{source}: its features were extracted differently from {whose}: {cause}")
