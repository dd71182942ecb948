"""What a segmentation run stores: its settings with every default filled in, and its data."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from dass.data.dataset import Video
from dass.data.origins import Extraction, mismatch
from dass.data.poses import PoseRecipe
from dass.errors import DassError
from dass.metrics.labelling import Labelling
from dass.metrics.segments import segments
from dass.models.registry import build, resolve_options, spec_of
from dass.models.segmenter import Recipe, Segmenter
from dass.runs.config import FORMAT_VERSION, TEST, TrainConfig, migrated_config
from dass.runs.folder import BaseRecord, RunFolder

RECIPE_SETTINGS = [f.name for f in fields(Recipe) if f.name in TrainConfig.__dataclass_fields__]
# Paths and folds may change on resume, since digests are compared instead. A step may be
# divided into batches differently, as long as it has the same number of videos.
_FREE_ON_RESUME = (
    "data",
    "epochs",
    "folds",
    "group_by",
    "labelled",
    "batch_size",
    "accumulate",
    "init",
)


def recipe_for(config: TrainConfig) -> Recipe:
    """The model's recipe, with whatever `config` overrides."""
    recipe = spec_of(config.model).recipe
    if callable(recipe):
        recipe = recipe(resolve_options(config.model, config.options), config.epochs)
    if config.pretrain_epochs and not recipe.pretrain_rate:
        raise DassError(f"{config.model} is not pretrained, so it takes no pretrain_epochs")
    given = {name: getattr(config, name) for name in RECIPE_SETTINGS}
    return replace(recipe, **{name: value for name, value in given.items() if value is not None})


def resolve_config(config: TrainConfig) -> TrainConfig:
    """Fills in every default. A run stores the result, so later defaults cannot change it."""
    options, recipe = resolve_options(config.model, config.options), recipe_for(config)
    return replace(config, options=options, **{n: getattr(recipe, n) for n in RECIPE_SETTINGS})


def label_digest(video: Video, classes: Sequence[str]) -> str:
    names = Labelling(classes, video.labels).names()
    runs = segments(tuple(sorted(own)) if isinstance(own, tuple) else own for own in names)
    text = "".join(f"{label}\t{end}\n" for label, _, end in runs)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def feature_digests(videos: Iterable[Video]) -> dict[str, str]:
    return {video.name: video.stored.digest for video in videos}


def same_videos(now: dict[str, str], stored: dict[str, str]) -> bool:
    """Compares digests of the form "old:new". Runs of 0.5.0 store only the old part."""
    return now.keys() == stored.keys() and all(now[n].startswith(own) for n, own in stored.items())


def was_seen(name: str, digest: str, stored: dict[str, str]) -> bool:
    """Whether a video is among `stored`, by its content after the colon, or else as in 0.5.0."""
    old, content = digest.split(":")
    return stored.get(name) == old or any(own.endswith(f":{content}") for own in stored.values())


def best_epoch(scores: list[dict[str, float]]) -> int | None:
    """The first epoch with the highest sum of scores, counted from 1."""
    sums = [sum(epoch.values()) for epoch in scores]
    return sums.index(max(sums)) + 1 if sums else None


@dataclass(frozen=True)
class Seen:
    """The videos that a model has learned from. Each has digests of its labels and features."""

    how: str  # completes "the run was … on this video"
    labels: dict[str, str]
    features: dict[str, str]


@dataclass(frozen=True)
class RunRecord(BaseRecord):
    TASK, FORMAT_VERSION, LENGTH = None, FORMAT_VERSION, "epochs"

    config: TrainConfig
    classes: list[str]
    channels: int
    # A digest of each video's labels, by name. It shows whether they have changed.
    training_videos: dict[str, str]
    imported_from: str | None = None  # the name of another code's checkpoint
    validation_videos: dict[str, str] = field(default_factory=dict)
    columns: list[str] | None = None  # the features' names, if they came as tables
    processes: int = 1
    extraction: Extraction | None = None  # how `dass extract` made the features, if it did
    # The classes that were annotated in each training video, for partly labelled data.
    labelled: dict[str, list[str]] | None = None
    federation: dict[str, Any] | None = None  # the settings of a run across sites
    # A digest of the features of each training, validation and test video. Empty before version 6.
    features: dict[str, str] = field(default_factory=dict)
    # The videos in use that were placed in generated splits after those were made.
    additions: list[str] = field(default_factory=list)
    # Before version 5, a run's fps could contradict the clock of its own training tables.
    fps_follows_clock: bool = True
    # Why each setting or model option that was chosen from the data has its value.
    choices: dict[str, str] = field(default_factory=dict)
    # How the `channels` are derived from the `columns`, if those are poses.
    poses: PoseRecipe | None = None
    # For a fine-tuned run, what the runs before it learned from.
    inherited: list[Seen] = field(default_factory=list)

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        config = migrated_config(content["config"], version)
        return {"fps_follows_clock": version >= 5} | content | {"config": config}

    @property
    def videos_per_step(self) -> int:
        return recipe_for(self.config).batch_size * self.config.accumulate * self.processes

    @property
    def input_channels(self) -> int:
        """The width of a feature file."""
        return len(self.columns) if self.columns else self.channels

    @property
    def subsample(self) -> int:
        return self.config.subsample or 1

    def chosen(self) -> dict[str, tuple[Any, str]]:
        """The value of each setting or option that was chosen from the data, and the reason."""
        values = self.config.as_dict() | self.config.options
        return {name: (values[name], reason) for name, reason in self.choices.items()}

    def learned_features(self) -> dict[str, str]:
        """The digests of the features that decided the weights or the epoch."""
        seen = self.training_videos | self.validation_videos
        takes_all = self.config.choose_epoch == TEST
        return {n: own for n, own in self.features.items() if n in seen or takes_all}

    def seen(self) -> list[Seen]:
        own = {"trained": self.training_videos, "validated": self.validation_videos}
        return self.inherited + [
            Seen(
                how, videos, {name: self.features[name] for name in videos if name in self.features}
            )
            for how, videos in own.items()
        ]

    def build_model(self) -> Segmenter:
        config, sizes = self.config, (self.channels, len(self.classes))
        return build(config.model, *sizes, multi_label=config.multi_label, **config.options)

    def notes(self, epochs_trained: int) -> list[str]:
        return super().notes(epochs_trained) if self.imported_from is None else []

    def fixed_settings(self) -> dict[str, Any]:
        command = "import" if self.imported_from else "federate" if self.federation else "train"
        settings = resolve_config(self.config).as_dict()
        if self.config.fps is None:
            # The files may now give a rate, which changes nothing that the run has learned.
            del settings["fps"]
        settings["poses"] = bool(settings["poses"])
        return {
            "the command": f"dass {command}",
            **{name: value for name, value in settings.items() if name not in _FREE_ON_RESUME},
            **(self.federation or {}),
            "batch_size × accumulate × processes": self.videos_per_step,
        }

    def changed_data(self, stored: Self) -> list[str]:
        def facts(record: RunRecord) -> dict[str, Any]:
            return {
                "classes": record.classes,
                "channels": record.channels,
                "columns": stored.columns and record.columns,
                "labelled classes": record.labelled,
                # Their order decides the batches.
                "training videos": list(record.training_videos.items()),
                "validation videos": list(record.validation_videos.items()),
            }

        changed = [name for name, value in facts(stored).items() if facts(self)[name] != value]
        now, before = self.learned_features(), stored.learned_features()
        if stored.features and (odd := dict(now.items() ^ before.items())):
            changed.append(f"features, as in {min(odd)}")
        own, other = self.extraction, stored.extraction
        differs = mismatch(own, other) if own and other else own != other
        return (["extraction settings"] if differs else []) + changed


class SegmentationFolder(RunFolder[RunRecord]):
    def __init__(self, path: Path | str) -> None:
        super().__init__(path, RunRecord)
        self.timeline = self.path / "timeline.png"
        self.predictions = self.path / "predictions"

    def prediction(self, video: str) -> Path:
        return self.predictions / Path(f"{video}.txt").name

    def probabilities(self, video: str) -> Path:
        """Kept for overlapping classes, whose mAP needs them."""
        return self.path / "probabilities" / Path(f"{video}.npy").name

    def outputs(self) -> list[Path]:
        videos = (self.read_results() or {}).get("test_videos", [])
        files = (*map(self.prediction, videos), *map(self.probabilities, videos))
        return [self.results, self.timeline, *files]
