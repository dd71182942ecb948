"""Which clips train, which fit the SVM, and each step's batch."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dass.data.splits import deal, read_groups
from dass.errors import DassError
from dass.video.backbone import Batch
from dass.video.two_stream.clips import Clip
from dass.video.two_stream.config import Config
from dass.video.two_stream.stacking import Sample, as_batch

_PARTS = 5
_JITTER_LEVELS = 10


def held_out(root: Path, classes: dict[str, list[Path]], config: Config) -> set[Path]:
    """About a fifth, for the SVM: the networks' scores on their own training clips are too good."""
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
        f"{root}: too few clips or subjects to hold some of every class out for the SVM; add "
        "more, or pass --no-svm"
    )


class Class(NamedTuple):
    task: int  # from 0
    label: int
    clips: list[Clip]


def draw_batch(
    classes: Sequence[Class],
    config: Config,
    step: int,
    each: Callable[..., Iterable[Any]] = map,
) -> tuple[Batch, list[Class]]:
    """Every class comes equally often, to within one. `each` may work in parallel."""
    random = np.random.default_rng([config.seed, step])
    order = np.resize(random.permutation(len(classes)), config.batch_size)
    chosen = [classes[index] for index in order.tolist()]
    return as_batch(list(each(_draw, chosen, random.spawn(len(chosen))))), chosen


def _draw(chosen: Class, random: np.random.Generator) -> Sample:
    clip = chosen.clips[random.integers(len(chosen.clips))]
    sample, side = clip.sample(clip.starts[random.integers(len(clip.starts))]), clip.config.crop
    top, left = (int(random.integers(size - side + 1)) for size in sample.picture.shape[:2])
    sample = sample.cropped(top, left, side)
    sample = sample.mirrored() if random.random() < 0.5 else sample
    tinted = sample.picture + random.normal(0, _JITTER_LEVELS, 3).astype(np.int16)
    return sample._replace(picture=tinted.clip(0, 255).astype(np.uint8))
