"""Each epoch's own version of each training video: other takes, another pace, and confusions."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dass.metrics.segments import segments
from dass.models.priors import typical_length
from dass.training.batches import Example, Examples, Span
from dass.training.class_noise import ClassNoise
from dass.training.recipes import Recipe

# Of the longest video. It bounds a step's memory, and is the largest CUDA graph's length.
_MAX_GROWTH = 1.25


class _Plan(NamedTuple):
    spans: list[Span]
    frames: NDArray[np.int64]  # of the spans laid end to end
    noise_seed: int


class Augmenter:
    """`versions` depend on its argument alone, so every process and every resumed run agrees."""

    def __init__(self, examples: Examples, n_classes: int, recipe: Recipe) -> None:
        self.examples, self.swap, self.warp = examples, recipe.swap, recipe.warp
        labels = [video.labels for video in examples.videos]
        self.typical = typical_length(map(torch.from_numpy, labels))
        longest = max(map(len, labels))
        self.most_frames = int(longest * _MAX_GROWTH) if self.swap or self.warp else longest

        # Each segment, with all that have its class and its neighbours' classes.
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

    def versions(self, seed: Sequence[int]) -> "AugmentedEpoch":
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
        # Sampling is even in a time whose speed changes over about two segments.
        total = sum(span.stop - span.start for span in spans)
        knots = np.linspace(0, total, 2 + int(total / (2 * self.typical)))
        pace = np.interp(np.arange(total), knots, random.uniform(-1, 1, len(knots)))
        ends = np.exp(self.warp * pace).cumsum()
        count = min(max(1, round(ends[-1])), self.most_frames)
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
