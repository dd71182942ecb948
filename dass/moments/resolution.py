"""How many true spans the candidates can match at all, and the number of clips that this needs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import dass_kernels as dk
from dass.metrics.spans import THRESHOLDS, iou
from dass.moments.config import BINS, DETECTOR, GROUNDER, Config
from dass.moments.corpus import Annotated
from dass.progress import Monitor

# A ceiling below this percentage is low.
_ENOUGH = 90
_FEWEST_CLIPS = {GROUNDER: 64, DETECTOR: 128}
# A step's time and memory grow with batch_size · clips² · width · layers, which stays below this.
_MOST_VALUES = 2**28
# The detector's scores go up to an IoU of 0.95, which few spans reach on any grid of clips.
_DETECTOR_IOU = 0.75


def ceiling(config: Config, videos: Sequence[Annotated]) -> dict[str, float]:
    """For each scored IoU, the percentage of the true spans that some candidate matches."""
    shares = dk.candidate_spans(config.chosen_clips, config.dense).numpy() / config.chosen_clips
    best = np.array(
        [
            iou(spans, truth[1:3]).max()
            for video in videos
            for spans in [shares * video.features.frames]
            for truth in video.truths
        ]
    )
    # Each comparison is that of the model's own scores.
    matches = np.greater_equal if config.model == DETECTOR else np.greater
    thresholds = THRESHOLDS if config.model == DETECTOR else (*config.thresholds, _highest(config))
    return {_name(config, m): 100 * float(matches(best, m).mean()) for m in thresholds}


def _name(config: Config, threshold: float) -> str:
    return f"IoU{'>=' if config.model == DETECTOR else '>'}{threshold:g}"


def _highest(config: Config) -> float:
    """The IoU at which the ceiling should be high."""
    return (
        _DETECTOR_IOU if config.model == DETECTOR else max(config.thresholds, default=config.high)
    )


def choose_clips(config: Config, videos: Sequence[Annotated], monitor: Monitor) -> int:
    """The fewest clips whose ceiling on these videos is enough, or else the most that fit."""
    clips, key = _FEWEST_CLIPS[config.model], _name(config, _highest(config))
    while (share := ceiling(replace(config, clips=clips), videos)[key]) < _ENOUGH:
        values = config.batch_size * (2 * clips) ** 2 * config.width * config.layers
        if clips == BINS or values > _MOST_VALUES:
            break
        clips *= 2
    monitor.noted(
        f"Chose {clips} clips, with which {share:.1f}% of the training spans can reach {key}. "
        "Fewer, set by --option clips=N, train faster."
    )
    return clips


def describe_ceiling(config: Config, reached: dict[str, float]) -> str:
    share = reached[key := _name(config, _highest(config))]
    if share >= _ENOUGH:
        return f"The ceiling is the share of test spans that {config.clips} clips can match at all."
    remedy = "Cut the videos into shorter ones"
    if config.chosen_clips < BINS:
        remedy = f"Train with --option clips={2 * config.chosen_clips}, or cut up the videos"
    return (
        f"The ceiling is low: with {config.clips} clips, no candidate reaches {key} for "
        f"{100 - share:.1f}% of the test spans, so they count as misses. {remedy}."
    )
