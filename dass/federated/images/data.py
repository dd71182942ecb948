"""A site's images."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dass.federated.config import Config, Plan
from dass.federated.schema import FeatureSchema
from dass.inference.normalization import Normalization
from dass.models.partial_loss import back_cross_entropy
from dass.models.segmenter import Output
from dass.training.batches import Batch
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL

VOID = 255
# Of a side.
_MAX_SHIFT = 1 / 8


@dataclass(frozen=True)
class Images:
    source: Path
    names: list[str]
    pixels: NDArray[np.uint8]  # (images, channels, height, width)
    labels: NDArray[np.uint8]

    @property
    def schema(self) -> FeatureSchema:
        return FeatureSchema(True, self.pixels.shape[1])

    def __len__(self) -> int:
        return len(self.pixels)

    def digest(self) -> str:
        return hashlib.sha256(self.pixels.tobytes() + self.labels.tobytes()).hexdigest()[:16]

    def occurring(self) -> list[str]:
        return [self.names[label] for label in np.unique(self.labels) if label != VOID]

    def channel_stats(self, config: Config) -> None:
        return None

    def loader(
        self,
        plan: Plan,
        table: NDArray[np.int64],
        labelled: Tensor,
        normalization: Normalization,
        device: torch.device,
    ) -> "ImageLoader":
        full = np.pad(table, (0, VOID + 1 - len(table)), constant_values=IGNORED_LABEL)
        return ImageLoader(self, full, labelled, plan.config.batch_size or 1)


@dataclass(frozen=True)
class ImageLoader:
    images: Images
    table: NDArray[np.int64]
    labelled: Tensor
    size: int

    def in_order(self) -> Iterator[Batch]:
        return map(self._batch, self._groups(np.arange(len(self.images))))

    def shuffled(
        self, seed: Sequence[int], guesses: Sequence[Tensor]
    ) -> Iterator[tuple[Batch, Tensor | None]]:
        random = np.random.default_rng(seed)
        for group in self._groups(random.permutation(len(self.images))):
            pixels, labels, _ = self._batch(group)
            down, right = (
                int(n * random.uniform(-_MAX_SHIFT, _MAX_SHIFT)) for n in labels.shape[1:]
            )
            flips = torch.from_numpy(random.random(len(group)) < 0.5).to(labels.device)
            move = partial(_moved, down, right, flips)
            guessed = move(torch.stack([guesses[n] for n in group])) if guesses else None
            yield Batch(move(pixels, 0), move(labels), None), guessed

    def loss(self, output: Output, labels: Tensor) -> Tensor:
        losses = [back_cross_entropy(logits, labels, self.labelled) for logits in output.stages]
        return torch.stack(losses).sum()

    def _groups(self, order: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        return np.array_split(order, -(-len(order) // self.size))

    def _batch(self, group: NDArray[np.int64]) -> Batch:
        arrays = self.images.pixels[group], self.table[self.images.labels[group]]
        pixels, labels = (torch.from_numpy(array).to(self.labelled.device) for array in arrays)
        return Batch(pixels, labels, None)


def _moved(down: int, right: int, flips: Tensor, maps: Tensor, fill: int = IGNORED_LABEL) -> Tensor:
    shifted = F.pad(maps, (right, -right, down, -down), value=fill)
    return torch.where(flips.view(-1, *[1] * (maps.dim() - 1)), shifted.flip(-1), shifted)
