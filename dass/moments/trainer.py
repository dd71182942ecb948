"""2D-TAN or S-2D-TAN and its optimiser, an epoch at a time."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dass.data.features import Scratch
from dass.errors import DassError
from dass.inference.predictor import restore_weights
from dass.metrics.spans import Instance, iou
from dass.moments.corpus import Annotated
from dass.moments.networks import Detector, Grounder
from dass.moments.record import Record
from dass.moments.videos import binned
from dass.runs.folder import Checkpoint, RunFiles
from dass.runs.optimizers import FlatAdam

_MAX_GRADIENT = 10.0

# A video's number, and one of its sentences or all of its actions.
_Example = tuple[int, list[Instance]]


class Trainer:
    """Draws from torch's generators; the caller forks them."""

    def __init__(
        self, network: Grounder | Detector, record: Record, videos: list[Annotated]
    ) -> None:
        self.network, self.config, self.videos = network, record.config, videos
        self.device, scratch = network.video.spans.device, Scratch()
        self.labels = {name: index for index, name in enumerate(record.classes)}
        self.bins = [scratch.store(binned(v.features), v.features.source) for v in videos]
        self.examples: list[_Example] = [(n, video.truths) for n, video in enumerate(videos)]
        if isinstance(network, Grounder):
            self.examples = [(n, [truth]) for n, truths in self.examples for truth in truths]
        self.names: dict[Tensor, str] = {
            p: n for n, p in network.named_parameters() if p.requires_grad
        }
        self.optimizer = FlatAdam([self.names], self.config.learning_rate)
        self.losses: list[float] = []

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.examples) / self.config.batch_size)

    def run_epoch(self, after_step: Callable[[], None]) -> None:
        epoch, losses = len(self.losses) + 1, []
        random = np.random.default_rng([self.config.seed, epoch])
        torch.manual_seed(int(random.integers(2**63)))
        self.network.train()
        for batch in np.array_split(random.permutation(len(self.examples)), self.steps_per_epoch):
            self.optimizer.zero_grad()
            loss = self._loss([self.examples[index] for index in batch])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.names, _MAX_GRADIENT)
            self.optimizer.step()
            losses.append(loss.detach())
            after_step()
        if not self.optimizer.groups[0].weights.isfinite().all():
            raise DassError(f"the weights became NaN in epoch {epoch}; try a lower --learning-rate")
        self.losses.append(float(torch.stack(losses).mean()))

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

    def curves(self, epoch: int) -> dict[str, float]:
        return {"train/loss": self.losses[epoch - 1]}

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(
            self.losses, self.network.state_dict(), self.optimizer.state(self.names), {}
        )

    def restore(self, checkpoint: Checkpoint, folder: RunFiles) -> None:
        restore_weights(self.network, checkpoint.model, folder)
        self.optimizer.restore(checkpoint.optimizer, self.names)
        self.losses = checkpoint.losses

    def snapshot(self) -> Callable[[], None]:
        undo_steps, losses = self.optimizer.snapshot(), list(self.losses)

        def go_back() -> None:
            undo_steps()
            self.losses = losses

        return go_back
