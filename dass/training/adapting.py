"""Fits a recipe to the training videos, by a few smooth rules. docs/accuracy.md scores them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dass.data.dataset import Video
from dass.models.registry import merge_options, resolve_options
from dass.runs.config import TrainConfig
from dass.runs.record import recipe_for
from dass.training.batches import in_windows
from dass.training.fingerprint import Lengths, measure_lengths, measure_redundancy
from dass.training.tracks import numbered_combinations

# After subsampling, a brief segment keeps this many frames, and a video this many.
_BRIEF_FRAMES, _VIDEO_FRAMES = 25, 1000
# Each measure takes its factor from 0 to 1 as it crosses the range.
_SPREAD, _SEGMENT_FRAMES = (0.2, 0.35), (4, 12)
_VARIANCE_KEPT, _INFORMATION_KEPT = (0.6, 0.75), (0.65, 0.8)
_INPUT_DROPOUT, _CROP = 0.5, 0.4
_FULL_AUGMENTATION = {"swap": 0.5, "warp": 0.5, "class_noise": 2.2}
_STEPS, _FEWEST_EPOCHS = 3200, 15
# Past this many frames, a larger batch is hardly faster.
_BATCH_FRAMES = 4096
# A window holds this many frames, or this many median segments if that is more.
_WINDOW_FRAMES, _WINDOW_SEGMENTS = 4096, 20
# The most epochs, without crops and with the usual share of them. Both take about as long.
_MOST_EPOCHS = (60, 80)


class Choice(NamedTuple):
    value: Any
    reason: str


def adapt(config: TrainConfig, videos: Sequence[Video]) -> tuple[TrainConfig, dict[str, str]]:
    """Fills in what `config` leaves open. Also gives the reason for each chosen value."""
    recipe, options = recipe_for(config), resolve_options(config.model, config.options)
    if not recipe.adapt:
        return config, {}
    if config.multi_label:
        videos, _ = numbered_combinations(videos)
    choices = {"subsample": _subsampling(measure_lengths(videos), bool(options.get("causal")))}
    videos = [video.every(config.subsample or choices["subsample"].value) for video in videos]
    lengths = measure_lengths(videos)
    if window := _window(lengths, recipe_for(replace(config, max_frames=None)).max_frames):
        choices["max_frames"] = window
    most = window.value if window and config.max_frames is None else recipe.max_frames
    videos = in_windows(videos, most)
    if (batch := _batch(len(videos), lengths, config.accumulate)).value > 1:
        choices["batch_size"] = batch
    variation, why = _variation(lengths)
    choices |= {
        n: Choice(round(variation * full, 2), why) for n, full in _FULL_AUGMENTATION.items()
    }
    if config.multi_label:
        choices["class_noise"] = Choice(0.0, "the classes may overlap")
    choices["crop"] = _crop(lengths)
    crop = choices["crop"].value if config.crop is None else config.crop
    per_step = config.batch_size or max(batch.value, recipe.batch_size)
    choices["epochs"] = _epochs(len(videos), per_step * config.accumulate, crop)
    unset = {name: own.value for name, own in choices.items() if getattr(config, name) is None}

    chosen = {"first_dilation": Choice(1, "sparse sampling blurs boundaries and brief actions")}
    if "input_dropout" in options:
        chosen = {"input_dropout": _input_dropout(videos, variation, why)} | chosen
    chosen = {name: choice for name, choice in chosen.items() if name in options}
    options = merge_options({name: own.value for name, own in chosen.items()}, config.options)
    config = replace(config, **unset, options=options)
    final = config.as_dict() | resolve_options(config.model, options)
    return config, {
        name: own.reason for name, own in (choices | chosen).items() if final[name] == own.value
    }


def _ramp(value: float, ends: tuple[float, float]) -> float:
    return float(np.interp(value, ends, (0, 1)))


def _subsampling(lengths: Lengths, is_causal: bool) -> Choice:
    if is_causal:
        return Choice(1, "a causal model should answer at every frame")
    step = min(lengths.brief_segment / _BRIEF_FRAMES, lengths.median_video / _VIDEO_FRAMES)
    reason = (
        f"brief segments last {lengths.brief_segment:.0f} frames, and the median video "
        f"{lengths.median_video:.0f}"
    )
    return Choice(max(1, int(step)), reason)


def _window(lengths: Lengths, most: int) -> Choice | None:
    """Where videos must be cut anyway, shorter windows give more steps for the same work."""
    if lengths.longest_video <= most:
        return None
    size = min(most, max(_WINDOW_FRAMES, round(_WINDOW_SEGMENTS * lengths.median_segment)))
    return Choice(size, f"the longest video has {lengths.longest_video:,} frames")


def _batch(videos: int, lengths: Lengths, accumulate: int) -> Choice:
    """Short videos share a step, as far as the fewest epochs still have all their steps."""
    size = min(_BATCH_FRAMES / lengths.median_video, videos * _FEWEST_EPOCHS / _STEPS) / accumulate
    return Choice(
        int(size), f"there are {videos:,} videos of about {lengths.median_video:.0f} frames"
    )


def _variation(lengths: Lengths) -> tuple[float, str]:
    """How much to augment. Varying a stereotyped action, or one of a few frames, only spoils it."""
    varied, long = _ramp(lengths.spread, _SPREAD), _ramp(lengths.median_segment, _SEGMENT_FRAMES)
    if long < varied:
        return varied * long, _median_segment(lengths)
    percent = 100 * (np.exp(lengths.spread) - 1)
    return varied * long, f"the length of an action varies by about {percent:.0f}%"


def _crop(lengths: Lengths) -> Choice:
    if (long := _ramp(lengths.median_segment, _SEGMENT_FRAMES)) < 1:
        return Choice(round(long * _CROP, 2), _median_segment(lengths))
    return Choice(_CROP, "a recording may be shorter than these, or start elsewhere")


def _median_segment(lengths: Lengths) -> str:
    return f"the median segment lasts {lengths.median_segment:.0f} frames"


def _input_dropout(videos: Sequence[Video], variation: float, why: str) -> Choice:
    """It helps where channels repeat one another, and harms where each one counts."""
    if variation == 0:
        return Choice(0.0, why)
    variance, information = measure_redundancy(videos)
    share = min(_ramp(variance, _VARIANCE_KEPT), _ramp(information, _INFORMATION_KEPT))
    reason = (
        f"with half of the features dropped, {variance:.0%} of their variance and "
        f"{information:.0%} of their class information remain"
    )
    return Choice(round(_INPUT_DROPOUT * share * variation, 2), reason)


def _epochs(videos: int, videos_per_step: int, crop: float) -> Choice:
    steps = -(-videos // videos_per_step)
    most = np.interp(crop, (0, _CROP), _MOST_EPOCHS)
    epochs = 5 * round(np.clip(_STEPS / steps, _FEWEST_EPOCHS, most) / 5)
    return Choice(epochs, f"an epoch has {steps} step{'s' * (steps > 1)}")
