"""Noise that slowly mixes other classes' mean features into a training video.

A feature extractor that was tuned on the training videos hardly errs on them, so without noise a
network would never learn to correct it from the order of the actions.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dass.training.batches import Examples

# The noise grows from zero to full strength as the classes' separability, and the predictability
# of their order, each cross these ranges.
_SEPARABLE, _PREDICTABLE = (0.5, 0.85), (0.05, 0.2)
# This share of the videos gets no noise, so that the network still trusts good features.
_CLEAN_SHARE = 0.3


class ClassNoise:
    def __init__(self, examples: Examples, n_classes: int, most: float, pace: float) -> None:
        self.examples, self.pace = examples, pace
        orders = (torch.from_numpy(v.labels).unique_consecutive().tolist() for v in examples.videos)
        self.strength = most * float(np.interp(predictability(orders), _PREDICTABLE, (0, 1)))
        if self.strength:
            self.means, separability = measure_classes(examples, n_classes)
            self.strength *= float(np.interp(separability, _SEPARABLE, (0, 1)))

    def add_to(self, features: Tensor, random: np.random.Generator) -> None:
        """Adds each class's mean, scaled by a random curve with a knot every `pace` frames."""
        if not self.strength or random.random() < _CLEAN_SHARE:
            return
        classes, frames = self.means.shape[1], features.shape[1]
        shape = (1, classes, 3 + int(frames / self.pace))
        knots = self.examples.to_device(random.standard_normal(shape, np.float32))
        size = int((shape[2] - 1) * self.pace) + 1
        start = int(random.integers(size - frames + 1))
        curves = F.interpolate(knots, size, mode="linear", align_corners=True)[0]
        own = curves[:, start : start + frames]
        features.addmm_(self.means, own, alpha=self.strength / classes**0.5)


def predictability(orders: Iterable[list[int]]) -> float:
    """How much the two previous segments help to guess a segment's class, from 0 to 1.

    It is the share of errors that they remove, against always guessing the commonest class that
    can follow. Each segment is left out of the counts that guess it.
    """
    following: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    for order in orders:
        for first, second, label in zip([-1, -1, *order], [-1, *order], order, strict=False):
            following[first, second][label] += 1
    overall: Counter[int] = Counter()
    for counts in following.values():
        overall.update(counts)
    plain_errors = errors = 0
    for (_, previous), counts in following.items():
        plain = next(label for label, _ in overall.most_common(2) if label != previous)
        for label, count in counts.items():
            votes = {own: (counts[own] - (own == label), overall[own]) for own in (plain, *counts)}
            plain_errors += count * (plain != label)
            errors += count * (max(votes, key=votes.__getitem__) != label)
    return (plain_errors - errors) / max(1, plain_errors)


def measure_classes(examples: Examples, n_classes: int) -> tuple[Tensor, float]:
    """The centred means (channels, classes) of the classes that occur, and how well the nearest
    one tells a frame's class: 0 for chance, and 1 for always."""
    videos = range(len(examples.videos))
    sums = counts = torch.zeros(())
    for features, labels in map(examples.__getitem__, videos):
        members = (labels[:, None] == torch.arange(n_classes, device=labels.device)).float()
        sums, counts = sums + (features @ members).double(), counts + members.sum(0).double()
    present = counts.nonzero()[:, 0]
    centre = sums.sum(1, keepdim=True) / counts.sum()
    means, centre = (sums[:, present] / counts[present] - centre).float(), centre.float()
    offsets, right = means.square().sum(0)[:, None] / 2 + means.T @ centre, 0
    for features, labels in map(examples.__getitem__, videos):
        right += int((present[(means.T @ features - offsets).argmax(0)] == labels).sum())
    chance = 1 / max(2, len(present))
    return means, (right / float(counts.sum()) - chance) / (1 - chance)
