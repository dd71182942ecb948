"""What a configuration comes to on a data set, and whether a stored run is that same run."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from dass.data.dataset import DataSet, Video
from dass.data.origins import difference
from dass.data.partial_labels import (
    hide_labels,
    labelled_by_video,
    learnable_classes,
    open_sets,
)
from dass.data.splits import deal, names_a_table
from dass.errors import DassError
from dass.inference.predictor import build_model
from dass.models import Segmenter
from dass.models.long_videos import check_length
from dass.runs.config import TEST, VALIDATION, TrainConfig
from dass.runs.folder import RunFolder, RunRecord
from dass.training.batches import label_digest
from dass.training.recipes import resolve_config

# Where the data is, and how it was cut, show in the videos themselves.
_FREE_ON_RESUME = ("data", "epochs", "folds", "group_by", "labelled", "batch_size", "accumulate")


class Videos(NamedTuple):
    train: list[Video]
    # Those whose scores choose the epoch, if any do.
    selection_videos: list[Video]
    test: list[Video]


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    def absolute(text: str) -> str:
        return str(Path(text).resolve()) if names_a_table(text) else text

    return dataclasses.replace(
        config,
        data=str(Path(config.data).resolve()),
        group_by=config.group_by and absolute(config.group_by),
        labelled=config.labelled and list(map(absolute, config.labelled)),
    )


def plan_run(config: TrainConfig, data: DataSet, processes: int = 1) -> tuple[RunRecord, Videos]:
    config = resolve_config(dataclasses.replace(config, fps=data.fps))
    data.classes.background(config.background)
    split, held_out = data.split(config.split), []
    train = split.train
    if config.choose_epoch == VALIDATION:
        held_out = _validation_videos(train, data, config.validation_share)
        train = [video for video in train if not any(video is other for other in held_out)]

    def digests(videos: Sequence[Video]) -> dict[str, str]:
        return {video.name: label_digest(video, data.classes.names) for video in videos}

    labelled = labelled_by_video(config.labelled, train, data) if config.labelled else None
    record = RunRecord(
        config,
        learnable_classes(data.classes.names, labelled) if labelled else data.classes.names,
        data.channels,
        digests(train),
        validation_videos=digests(held_out),
        columns=data.columns,
        processes=processes,
        extraction=data.extraction,
        labelled=labelled,
    )
    selection_videos = split.test if config.choose_epoch == TEST else held_out
    if labelled:
        if selection_videos and open_sets(record.classes, labelled):
            raise DassError("--choose-epoch needs the same labelled classes in every video")
        train = hide_labels(train, data.classes.names, record.classes, labelled)
        alike = dict.fromkeys((video.name for video in selection_videos), labelled[train[0].name])
        selection_videos = hide_labels(selection_videos, data.classes.names, record.classes, alike)
    return record, Videos(train, selection_videos, split.test)


def _validation_videos(videos: list[Video], data: DataSet, share: float) -> list[Video]:
    """Whole subjects, and the same ones for every seed and model."""
    groups = {video.name: data.groups[video.name] for video in videos}
    count = len(set(groups.values()))
    if count < 2:
        raise DassError(f"{data.root}: validation needs two or more training videos or subjects")
    # Enough parts to come near any share, of which every so-manieth is taken.
    parts = deal(groups, min(count, 100))
    wanted = max(1, round(share * len(parts)))
    names = {
        name for n in range(wanted) for name in parts[(2 * n + 1) * len(parts) // (2 * wanted)]
    }
    return [video for video in videos if video.name in names]


def tried_model(record: RunRecord, device: torch.device) -> Segmenter:
    """Runs one frame, because the ops check their options when they are called."""
    try:
        model = build_model(record).to(device)
        with torch.no_grad():
            model(torch.zeros(1, record.channels, 1, device=device))
    except (ValueError, TypeError) as error:
        raise DassError(f"bad option for {record.config.model}: {error}") from error
    return model


def check_lengths(model: Segmenter, videos: Iterable[Video], subsample: int) -> None:
    longest = max(videos, key=lambda video: len(video.labels))
    check_length(model, longest.stored.every(subsample).frames, longest.path)


def checked_model(record: RunRecord, videos: Videos, device: torch.device) -> Segmenter:
    model = tried_model(record, device)
    check_lengths(model, (video for part in videos for video in part), record.config.subsample)
    return model


def check_same_run(folder: RunFolder, record: RunRecord) -> None:
    stored = folder.read_record()
    if stored.imported_from is not None:
        raise DassError(f"{folder.record}: cannot resume imported weights")
    if (stored.federation is None) != (record.federation is None):
        maker = "dass federate" if stored.federation else "dass train"
        raise DassError(f"{folder.record}: cannot resume with this command; {maker} began it")
    settings = dataclasses.asdict(record.config) | (record.federation or {})
    began = dataclasses.asdict(resolve_config(stored.config)) | (stored.federation or {})
    for name, before in began.items():
        now = settings.get(name)
        if before != now and name not in _FREE_ON_RESUME:
            raise DassError(f"{folder.record}: cannot resume with {name} {now}; it was {before}")
    if stored.videos_per_step != record.videos_per_step:
        raise DassError(
            f"{folder.record}: cannot resume with {record.videos_per_step} videos a step "
            f"(batch_size × accumulate × processes); it was {stored.videos_per_step}"
        )
    for name in ("classes", "channels", *(["columns"] if stored.columns else [])):
        if getattr(stored, name) != getattr(record, name):
            raise DassError(f"{folder.record}: cannot resume; the data set's {name} have changed")
    if stored.labelled != record.labelled:
        raise DassError(f"{folder.record}: cannot resume; other classes are labelled now")
    extractors = [r.extraction.extractor if r.extraction else {} for r in (record, stored)]
    if difference(*extractors):
        raise DassError(f"{folder.record}: cannot resume; the features were made another way")
    for name in ("training_videos", "validation_videos"):
        if list(getattr(stored, name).items()) != list(getattr(record, name).items()):
            raise DassError(
                f"{folder.record}: cannot resume; the {name.replace('_', ' ')} have changed"
            )
