"""Augments each training video anew in each epoch: swapped segments, time warps and noise."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dass.metrics.segments import segments
from dass.models.priors import typical_length
from dass.models.recipe import Recipe
from dass.training.batches import Example, Examples, Span
from dass.training.class_noise import ClassNoise

# An augmented video is at most this many times the longest one, which bounds a step's memory.
_MAX_GROWTH = 1.25


class _Plan(NamedTuple):
    spans: list[Span]
    frames: NDArray[np.int64]  # which frames to take from the concatenated spans
    noise_seed: int


class Augmenter:
    """An epoch depends on its seed alone, so every process and every resumed run agrees on it."""

    def __init__(self, examples: Examples, n_classes: int, recipe: Recipe) -> None:
        self.examples, self.swap, self.warp = examples, recipe.swap, recipe.warp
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
            for number, (_, start, stop) in enumerate(runs):
                takes = alike[tuple(order[number : number + 3])]
                takes.append(Span(video, start, stop))
                self.segments[video].append((takes[-1], takes))

        self.noise = ClassNoise(examples, n_classes, recipe.class_noise, self.typical)

    def epoch(self, seed: Sequence[int]) -> "AugmentedEpoch":
        seeds = np.random.SeedSequence(seed).spawn(len(self.segments))
        return AugmentedEpoch(self, seeds)

    def plan(self, video: int, seed: np.random.SeedSequence) -> _Plan:
        random = np.random.default_rng(seed)
        spans: list[Span] = []
        for span, takes in self.segments[video]:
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
        return _Plan(spans, frames, int(random.integers(2**63)))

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
