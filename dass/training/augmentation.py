"""Augments each training video anew in each epoch: swapped segments, warps, crops and noise."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dass.metrics.labelling import UNKNOWN
from dass.metrics.segments import segments
from dass.models.priors import typical_length
from dass.models.segmenter import Recipe
from dass.training.batches import Example, Examples, Span

# The noise grows from zero to full strength as the classes' separability, and the predictability
# of their order, each cross these ranges.
_SEPARABLE, _PREDICTABLE = (0.5, 0.85), (0.05, 0.2)
# This share of the videos gets no noise, so that the network still trusts good features.
_CLEAN_SHARE = 0.3
# An augmented video is at most this many times the longest one, which bounds a step's memory.
_MAX_GROWTH = 1.25
# A crop is at least this share of its video, and this many typical segments.
_LEAST_CROP, _SEGMENTS_IN_A_CROP = 0.1, 3


class ClassNoise:
    """Noise that slowly mixes other classes' mean features into a training video.

    A feature extractor that was tuned on the training videos hardly errs on them, so without noise
    a network would never learn to correct it from the order of the actions.
    """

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
            if UNKNOWN not in (first, second, label):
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


class _Plan(NamedTuple):
    spans: list[Span]
    frames: NDArray[np.int64]  # which frames to take from the concatenated spans
    noise_seed: int


class Augmenter:
    """An epoch depends on its seed alone, so every process and every resumed run agrees on it."""

    def __init__(self, examples: Examples, n_classes: int, recipe: Recipe) -> None:
        self.examples, self.swap, self.warp = examples, recipe.swap, recipe.warp
        self.crop = recipe.crop
        labels = [video.labels for video in examples.videos]
        self.typical = typical_length(map(torch.from_numpy, labels))
        longest = max(map(len, labels))
        self.max_frames = int(longest * _MAX_GROWTH) if self.swap or self.warp else longest

        # A segment may be swapped for any that has the same class, and the same neighbours.
        alike: dict[tuple[int, ...], list[Span]] = defaultdict(list)
        self.segments: list[list[tuple[Span, list[Span]]]] = [[] for _ in labels]
        for video, own in enumerate(labels):
            runs = segments(own.tolist())
            order = [-1, *(label for label, _, _ in runs), -1]
            for number, (label, start, stop) in enumerate(runs):
                takes = [] if label == UNKNOWN else alike[tuple(order[number : number + 3])]
                takes.append(Span(video, start, stop))
                self.segments[video].append((takes[-1], takes))

        self.noise = ClassNoise(examples, n_classes, recipe.class_noise, self.typical)

    def epoch(self, seed: Sequence[int]) -> "AugmentedEpoch":
        seeds = np.random.SeedSequence(seed).spawn(len(self.segments))
        return AugmentedEpoch(self, seeds)

    def plan(self, video: int, seed: np.random.SeedSequence) -> _Plan:
        random = np.random.default_rng(seed)
        spans: list[Span] = []
        own, labels = self.segments[video], self.examples.videos[video].labels
        known = [pair for pair in own if labels[pair[0].start] != UNKNOWN]
        # Side by side, the labelled segments show boundaries, which unknown neighbours hide.
        for span, takes in (
            known if 0 < len(known) < len(own) and random.random() < self.swap else own
        ):
            if random.random() < self.swap:
                span = takes[random.integers(len(takes))]
            if spans and (spans[-1].video, spans[-1].stop) == (span.video, span.start):
                span = span._replace(start=spans.pop().start)
            spans.append(span)
        # The pace changes smoothly, with a random value about every two segments.
        total = sum(span.stop - span.start for span in spans)
        knots = np.linspace(0, total, 2 + int(total / (2 * self.typical)))
        pace = np.interp(np.arange(total), knots, random.uniform(-1, 1, len(knots)))
        ends = np.exp(self.warp * pace).cumsum()
        count = min(max(1, round(ends[-1])), self.max_frames)
        frames = ends.searchsorted((np.arange(count) + 0.5) * (ends[-1] / count))
        noise_seed = int(random.integers(2**63))
        return _Plan(spans, self._cropped(frames, random), noise_seed)

    def _cropped(self, frames: NDArray[np.int64], random: np.random.Generator) -> NDArray[np.int64]:
        """A network that sees only whole videos learns to tell classes by their place in one."""
        least = max(_LEAST_CROP * len(frames), _SEGMENTS_IN_A_CROP * self.typical)
        if random.random() >= self.crop or least >= len(frames):
            return frames
        size = round(least * (len(frames) / least) ** random.random())
        # A crop may overhang either end, so that the first and last frames are seen as often.
        start = int(
            np.clip(random.integers(-size // 2, len(frames) - size // 2), 0, len(frames) - size)
        )
        return frames[start : start + size]

    def make(self, plan: _Plan) -> Example:
        example = self.examples.join(plan.spans, plan.frames)
        self.noise.add_to(example.features, np.random.default_rng(plan.noise_seed))
        return example


class AugmentedEpoch:
    """One epoch's videos. Each is planned once, and made when it is asked for."""

    def __init__(self, augmenter: Augmenter, seeds: list[np.random.SeedSequence]) -> None:
        self.augmenter = augmenter
        self.plan = functools.cache(lambda video: augmenter.plan(video, seeds[video]))

    def length(self, video: int) -> int:
        return len(self.plan(video).frames)

    def __getitem__(self, video: int) -> Example:
        return self.augmenter.make(self.plan(video))
