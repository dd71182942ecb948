"""Holds clips out for the SVM, and draws the training batches from the others."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dass.data.splits import deal, read_groups
from dass.errors import DassError
from dass.video.pipeline import Batch, as_batch
from dass.video.two_stream.clips import Clip, Sample
from dass.video.two_stream.config import Config

_PARTS = 5
_JITTER_LEVELS = 10


def held_out(root: Path, classes: dict[str, list[Path]], config: Config) -> set[Path]:
    """Picks about a fifth of the clips for the SVM, as scores on training clips are too high."""
    if not config.svm:
        return set()
    if config.group_by is None:
        choices = [{p for paths in classes.values() for p in paths[1::_PARTS]}]
    else:
        paths = [path for own in classes.values() for path in own]
        subjects = read_groups(config.group_by, sorted({path.stem for path in paths}))
        parts = deal({str(path): subjects[path.stem] for path in paths}, _PARTS)
        choices = [set(map(Path, part)) for part in parts]
    for choice in choices:
        if all(0 < len(choice.intersection(own)) < len(own) for own in classes.values()):
            return choice
    raise DassError(
        f"{root}: too few clips or subjects to hold out some of every class for the SVM; add "
        "more, or pass --no-svm"
    )


class ClassClips(NamedTuple):
    task: int  # the index of the data set, from 0
    label: int
    clips: list[Clip]


def draw_batch(
    classes: Sequence[ClassClips],
    config: Config,
    step: int,
    each: Callable[..., Iterable[Any]] = map,
) -> tuple[Batch, list[ClassClips]]:
    """Draws a batch whose class counts differ by at most one. `each` may be a parallel map."""
    random = np.random.default_rng([config.seed, step])
    order = np.resize(random.permutation(len(classes)), config.batch_size)
    chosen = [classes[index] for index in order.tolist()]
    return as_batch(list(each(_draw, chosen, random.spawn(len(chosen))))), chosen


def _draw(chosen: ClassClips, random: np.random.Generator) -> Sample:
    clip = chosen.clips[random.integers(len(chosen.clips))]
    sample, side = clip.sample(clip.starts[random.integers(len(clip.starts))]), clip.config.crop
    top, left = (int(random.integers(size - side + 1)) for size in sample.picture.shape[:2])
    sample = sample.cropped(top, left, side)
    sample = sample.mirrored() if random.random() < 0.5 else sample
    tinted = sample.picture + random.normal(0, _JITTER_LEVELS, 3).astype(np.int16)
    return sample._replace(picture=tinted.clip(0, 255).astype(np.uint8))
