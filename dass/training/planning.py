"""Works out a run's record and videos from its settings and data set, and checks its model."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from dass.data.dataset import DataSet, Video
from dass.data.options import BY_TIME
from dass.data.partial_labels import (
    hide_labels,
    labelled_by_video,
    learnable_classes,
    open_sets,
)
from dass.data.splits import deal
from dass.errors import DassError
from dass.metrics.labelling import known_frames
from dass.models import Segmenter
from dass.models.stages import check_length
from dass.runs.config import TEST, VALIDATION, TrainConfig
from dass.runs.record import RunRecord, feature_digests, label_digest, resolve_config
from dass.training.adapting import adapt


class Videos(NamedTuple):
    train: list[Video]
    # The videos whose scores choose the epoch. Empty if the last epoch is kept.
    selection_videos: list[Video]
    test: list[Video]


def plan_run(
    config: TrainConfig, data: DataSet, processes: int = 1, validated: Collection[str] = ()
) -> tuple[RunRecord, Videos]:
    """A resumed run passes the videos that it `validated` on, and keeps them."""
    poses = data.poses is not None if config.poses is None else config.poses
    config = dataclasses.replace(config, fps=data.fps, poses=poses)
    if data.division.parts:
        config = dataclasses.replace(config, group_by=BY_TIME, folds=data.division.parts)
    if data.poses and config.standardize is None:
        config = dataclasses.replace(config, standardize=True)
    data.mapping.background(config.background)
    split, held_out = data.split(config.split), []
    train, where = with_labels(split.train, data.root), f"{data.root}, split {config.split}"
    if split.test:
        with_labels(split.test, where, "test")
    elif config.choose_epoch == TEST:
        raise DassError(f"{where}: has no test videos to choose the epoch on")
    if config.labelled and config.multi_label:
        raise DassError(
            "--labelled is for one class a frame; with --multi-label, give a class that was not "
            "annotated a column of -1"
        )
    if config.choose_epoch == VALIDATION:
        held_out = [video for video in train if video.name in validated]
        held_out = held_out or _validation_videos(train, data, config.validation_share)
        train = [video for video in train if not any(video is other for other in held_out)]

    def digests(videos: Sequence[Video]) -> dict[str, str]:
        return {video.name: label_digest(video, data.classes.names) for video in videos}

    labelled = labelled_by_video(config.labelled, train, data) if config.labelled else None
    classes = learnable_classes(data.classes.names, labelled) if labelled else data.classes.names
    visible = hide_labels(train, data.classes.names, classes, labelled) if labelled else train
    config, choices = adapt(config, visible)
    record = RunRecord(
        resolve_config(config),
        classes,
        data.channels,
        digests(train),
        validation_videos=digests(held_out),
        columns=data.columns,
        processes=processes,
        extraction=data.extraction,
        labelled=labelled,
        features=feature_digests([*split.train, *split.test]),
        additions=data.division.additions,
        choices=choices,
        poses=data.poses,
    )
    selection_videos = split.test if config.choose_epoch == TEST else held_out
    if labelled:
        if selection_videos and open_sets(record.classes, labelled):
            raise DassError("--choose-epoch needs the same labelled classes in every video")
        alike = dict.fromkeys((video.name for video in selection_videos), labelled[train[0].name])
        selection_videos = hide_labels(selection_videos, data.classes.names, record.classes, alike)
    return record, Videos(visible, selection_videos, split.test)


def with_labels(videos: Sequence[Video], where: object, part: str = "training") -> list[Video]:
    """Without the videos whose every frame is unknown, which have nothing to teach."""
    if not (found := [video for video in videos if known_frames(video.labels).any()]):
        raise DassError(f"{where}: every frame of its {part} videos is unknown")
    return found


def _validation_videos(videos: list[Video], data: DataSet, share: float) -> list[Video]:
    """Holds out whole subjects, and the same ones for every seed and model."""
    groups = {video.name: data.division.groups[video.name] for video in videos}
    count = len(set(groups.values()))
    if count < 2:
        raise DassError(
            f"{data.root}: validation needs two or more training videos or subjects; pass "
            "--choose-epoch last"
        )
    # Deal the subjects into enough parts to come near any share, and take evenly spaced parts.
    parts = deal(groups, min(count, 100))
    wanted = max(1, round(share * len(parts)))
    names = {
        name for n in range(wanted) for name in parts[(2 * n + 1) * len(parts) // (2 * wanted)]
    }
    return [video for video in videos if video.name in names]


def tried_model(record: RunRecord, device: torch.device) -> Segmenter:
    """Builds the model and runs one frame, because ops check their options when called."""
    try:
        model = record.build_model().to(device)
        with torch.no_grad():
            model(torch.zeros(1, record.channels, 1, device=device))
    except (ValueError, TypeError) as error:
        if isinstance(error, DassError):
            raise
        raise DassError(f"bad option for {record.config.model}: {error}") from error
    return model


def check_lengths(model: Segmenter, videos: Iterable[Video], subsample: int) -> None:
    longest = max(videos, key=lambda video: len(video.labels))
    check_length(model, longest.stored.every(subsample).frames, longest.path)


def checked_model(record: RunRecord, videos: Videos, device: torch.device) -> Segmenter:
    model = tried_model(record, device)
    if not any(known_frames(video.labels[:: record.subsample]).any() for video in videos.train):
        raise DassError(f"{videos.train[0].path}: --subsample skips every labelled frame")
    check_lengths(model, (video for part in videos for video in part), record.subsample)
    return model
