"""Reads, batches and scores images with a label for each pixel."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dass.data.classes import read_mapping
from dass.data.readers.arrays import read_container
from dass.errors import DassError
from dass.federated.config import Config, Plan
from dass.federated.site_data import FeatureSchema
from dass.inference.inputs import Normalization
from dass.models.partial_loss import back_cross_entropy
from dass.models.segmenter import Output
from dass.training.batches import Batch
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL

VOID = 255
# The largest random shift, as a fraction of the image's side.
_MAX_SHIFT = 1 / 8
_MAX_CHANNELS = 4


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
        """A digest of all pixels and labels, as 0.5.0 stored it, and then one of each image."""
        whole = hashlib.sha256(self.pixels.tobytes() + self.labels.tobytes())
        each = [hashlib.sha256(image.tobytes()) for image in self.pixels]
        return ":".join(own.hexdigest()[:16] for own in [whole, *each])

    def refuse_seen(self, training: str | None) -> None:
        """Refuses an image that the `training` digest has. Blank images are alike by chance."""
        (whole, *each), seen = self.digest().split(":"), set((training or "").split(":"))
        if whole in seen:
            raise DassError(f"{self.source}: the run was trained on these images")
        for index, own in enumerate(each):
            if own in seen and np.ptp(self.pixels[index], axis=(1, 2)).any():
                raise DassError(
                    f"{self.source}: the image at index {index} is a training image too; remove it"
                )

    def occurring(self) -> list[str]:
        return [self.names[label] for label in np.unique(self.labels) if label != VOID]

    def channel_stats(self, config: Config) -> None:
        return None

    def loader(
        self, plan: Plan, table: NDArray[np.int64], labelled: Tensor, normalization: Normalization
    ) -> "ImageLoader":
        full = np.pad(table, (0, VOID + 1 - len(table)), constant_values=IGNORED_LABEL)
        return ImageLoader(self, full, labelled, plan.config.batch_size or 1)


@dataclass(frozen=True)
class ImageLoader:
    images: Images
    table: NDArray[np.int64]
    labelled: Tensor
    batch_size: int

    def in_order(self) -> Iterator[Batch]:
        return map(self._batch, self._groups(np.arange(len(self.images))))

    def shuffled(
        self, seed: Sequence[int], pseudo: Sequence[Tensor]
    ) -> Iterator[tuple[Batch, Tensor | None]]:
        random = np.random.default_rng(seed)
        for group in self._groups(random.permutation(len(self.images))):
            pixels, labels, _ = self._batch(group)
            down, right = (
                int(n * random.uniform(-_MAX_SHIFT, _MAX_SHIFT)) for n in labels.shape[1:]
            )
            flips = torch.from_numpy(random.random(len(group)) < 0.5).to(labels.device)
            move = partial(_moved, down, right, flips)
            batch_pseudo = move(torch.stack([pseudo[n] for n in group])) if pseudo else None
            yield Batch(move(pixels, 0), move(labels), None), batch_pseudo

    def loss(self, output: Output, labels: Tensor) -> Tensor:
        losses = [back_cross_entropy(logits, labels, self.labelled) for logits in output.stages]
        return torch.stack(losses).sum()

    def _groups(self, order: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        return np.array_split(order, -(-len(order) // self.batch_size))

    def _batch(self, group: NDArray[np.int64]) -> Batch:
        arrays = self.images.pixels[group], self.table[self.images.labels[group]]
        pixels, labels = (torch.from_numpy(array).to(self.labelled.device) for array in arrays)
        return Batch(pixels, labels, None)


def _moved(down: int, right: int, flips: Tensor, maps: Tensor, fill: int = IGNORED_LABEL) -> Tensor:
    shifted = F.pad(maps, (right, -right, down, -down), value=fill)
    return torch.where(flips.view(-1, *[1] * (maps.dim() - 1)), shifted.flip(-1), shifted)


def holds_images(root: Path) -> bool:
    return not (root / "features").exists() and any(
        (root / f"{part}.npz").is_file() for part in ("train", "test")
    )


def read_pixels(path: Path) -> NDArray[np.uint8]:
    """Returns (images, channels, height, width). The file may have channels last, or none."""
    pixels = read_container(path, "images")
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels
    if pixels.ndim == 4 and pixels.shape[1] > _MAX_CHANNELS:
        pixels = np.moveaxis(pixels, 3, 1)
    fits = pixels.ndim == 4 and pixels.size and pixels.shape[1] <= _MAX_CHANNELS
    if pixels.dtype != np.uint8 or not fits:
        raise DassError(
            f"{path}: images must be uint8 (images, channels, height, width) with 1 to "
            f"{_MAX_CHANNELS} channels, not {pixels.dtype} {pixels.shape}"
        )
    return np.ascontiguousarray(pixels)


def read_images(root: Path, part: str) -> Images:
    """Reads `part`.npz, which holds `images` and `labels`, with the classes of mapping.txt."""
    path, classes = root / f"{part}.npz", read_mapping(root / "mapping.txt")
    if len(classes.names) > VOID:
        raise DassError(f"{classes.source}: past the limit of {VOID} classes for images")
    pixels, labels = read_pixels(path), read_container(path, "labels")
    shape = (len(pixels), *pixels.shape[2:])
    if labels.shape != shape or labels.dtype.kind not in "iu":
        raise DassError(
            f"{path}: labels must be integers {shape}, not {labels.dtype} {labels.shape}"
        )
    if (unknown := labels[((labels < 0) | (labels >= len(classes.names))) & (labels != VOID)]).size:
        raise DassError(
            f"{path}: has the label {unknown[0]}; labels must index the classes of "
            f"{classes.source} from 0, and {VOID} is void"
        )
    if (labels == VOID).all():
        raise DassError(f"{path}: all its labels are void")
    return Images(path, classes.names, pixels, labels.astype(np.uint8))


@dataclass(frozen=True)
class ImageScores:
    """Scores in percent, from one confusion matrix over all pixels that are not void."""

    accuracy: float
    mean_iou: float
    iou: dict[str, float]  # for each class that occurs in the truth or the prediction
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def score_pixels(
    truth: NDArray[np.uint8], prediction: NDArray[np.uint8], classes: list[str]
) -> ImageScores:
    counted, size = truth != VOID, len(classes)
    pairs = truth[counted].astype(np.int64) * size + prediction[counted]
    confusion = np.bincount(pairs, minlength=size**2).reshape(size, size)
    hits = confusion.diagonal()
    unions = confusion.sum(0) + confusion.sum(1) - hits
    iou = {classes[n]: float(100 * hits[n] / unions[n]) for n in np.flatnonzero(unions)}
    return ImageScores(float(100 * hits.sum() / len(pairs)), sum(iou.values()) / len(iou), iou)
