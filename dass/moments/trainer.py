"""Trains 2D-TAN or S-2D-TAN, an epoch at a time."""

import math
from collections.abc import Generator, Sequence

import numpy as np
import torch
from torch import Tensor

from dass.data.features import Scratch
from dass.devices import seeded
from dass.metrics.spans import Instance, iou
from dass.moments.corpus import Annotated, binned
from dass.moments.networks import Detector, Grounder
from dass.moments.record import Record
from dass.runs.optimizers import FlatAdam
from dass.runs.trainer import NetworkTrainer

# A video's number, and one of its sentences or all of its actions.
_Example = tuple[int, list[Instance]]


class Trainer(NetworkTrainer[FlatAdam]):
    network: Grounder | Detector
    max_gradient_norm = 10.0

    def __init__(
        self, network: Grounder | Detector, record: Record, videos: list[Annotated]
    ) -> None:
        self.config, self.videos, scratch = record.config, videos, Scratch()
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        super().__init__(
            network, FlatAdam([weights], self.config.learning_rate), self.config.epochs
        )
        self.labels = {name: index for index, name in enumerate(record.classes)}
        self.bins = [scratch.store(binned(v.features), v.features.source) for v in videos]
        self.examples: list[_Example] = [(n, video.truths) for n, video in enumerate(videos)]
        if isinstance(network, Grounder):
            self.examples = [(n, [truth]) for n, truths in self.examples for truth in truths]

    def steps_in(self, epochs: int) -> int:
        return epochs * math.ceil(len(self.examples) / self.config.batch_size)

    def step_losses(self, epoch: int) -> Generator[Tensor, None, None]:
        order = seeded([self.config.seed, epoch], self.device).permutation(len(self.examples))
        for batch in np.array_split(order, self.steps_in(1)):
            yield self._loss([self.examples[index] for index in batch])

    def _loss(self, batch: Sequence[_Example]) -> Tensor:
        def placed(arrays: Sequence[np.typing.ArrayLike], dtype: torch.dtype) -> Tensor:
            return torch.from_numpy(np.stack(arrays)).to(self.device, dtype)

        videos = list(dict.fromkeys(video for video, _ in batch))
        bins = placed([self.bins[video]() for video in videos], torch.float32)
        # The empty span stands for a video without actions, and overlaps nothing.
        overlaps = [
            iou(
                self.network.video.shares * self.videos[video].features.frames,
                [t[1:3] for t in truths] or [(0, 0)],
            )
            for video, truths in batch
        ]
        best = placed([own.max(1) for own in overlaps], torch.float32)
        if isinstance(self.network, Detector):
            labels = [
                np.array([self.labels[str(t.label)] for t in truths] or [0])[own.argmax(1)]
                for (_, truths), own in zip(batch, overlaps, strict=True)
            ]
            return self.network.loss(bins, best, placed(labels, torch.long))
        owners = torch.tensor([videos.index(video) for video, _ in batch], device=self.device)
        candidates = self.network.candidates(bins).index_select(0, owners)
        sentences = self.network.text([truths[0].label for _, truths in batch])
        return self.network.span_loss(self.network(candidates, sentences), best)
