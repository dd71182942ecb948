"""A run on images: the server's side of it, and predicting and scoring with it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from dass.data.classes import ClassNames
from dass.data.partial_labels import class_names
from dass.data.video_files import read_picture
from dass.errors import DassError
from dass.federated.config import Config
from dass.federated.images.data import (
    VOID,
    Images,
    ImageScores,
    read_images,
    read_pixels,
    score_pixels,
)
from dass.federated.network import UNet
from dass.federated.site_data import FeatureSchema
from dass.files import refuse_existing, replacing
from dass.report.colours import class_levels
from dass.runs.folder import IMAGES, BaseRecord, RunFolder

_PIXELS_IN_A_BATCH = 2**17


@dataclass(frozen=True)
class ImageRecord(BaseRecord):
    TASK, LENGTH = IMAGES, "rounds"

    config: Config
    classes: list[str]
    channels: int
    source: str | None  # the folder of the test images
    training_images: str | None  # their digest, in a simulation
    partition: dict[str, Any]

    def changed_data(self, stored: Self) -> list[str]:
        now, before = ((own.training_images or "").partition(":")[0] for own in (self, stored))
        return [n for n in super().changed_data(stored) if n != "training_images" or now != before]


class ImageModel:
    """A trained run on images. By default it uses a GPU if there is one."""

    def __init__(self, run: Path | str, device: str | torch.device | None = None) -> None:
        self.network, self.record, checkpoint = RunFolder(run, ImageRecord).load(
            lambda record: UNet(record.channels, len(record.classes)), device
        )
        self.device = next(self.network.parameters()).device
        self.classes, self.channels = self.record.classes, self.record.channels
        self.notes = self.record.notes(len(checkpoint.losses))

    @torch.no_grad()
    def predict(self, pixels: NDArray[np.uint8], source: object = "images") -> NDArray[np.uint8]:
        """Class indices as (images, height, width), for uint8 (images, channels, height, width)."""
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[1] != self.channels:
            raise DassError(
                f"{source}: the model takes uint8 images of {self.channels} channels, not "
                f"{pixels.dtype} {pixels.shape}"
            )
        batches = torch.tensor(pixels).split(max(1, _PIXELS_IN_A_BATCH // pixels[0, 0].size))
        labels = [self.network(batch.to(self.device)).logits.argmax(1).byte() for batch in batches]
        return torch.cat(labels).cpu().numpy()

    def score(self, images: Images) -> ImageScores:
        images.refuse_seen(self.record.training_images)
        known, table = ClassNames(self.classes, "the run's classes"), np.full(VOID + 1, VOID)
        for label, name in enumerate(images.names):
            (own,) = class_names([name], known, str(images.source))
            table[label] = self.classes.index(own)
        prediction = self.predict(images.pixels, images.source)
        scores = score_pixels(table.astype(np.uint8)[images.labels], prediction, self.classes)
        return replace(scores, notes=self.notes)


@dataclass(frozen=True)
class ImageRun:
    folder: RunFolder[ImageRecord]
    classes: list[str]
    device: torch.device
    test: Images | None = None
    training_images: str | None = None
    partition: dict[str, Any] = field(default_factory=dict)

    @property
    def schema(self) -> FeatureSchema | None:
        return self.test.schema if self.test else None

    def stored_schema(self) -> FeatureSchema:
        return FeatureSchema(True, self.folder.read_record().channels)

    def score(self, notes: list[str]) -> ImageScores | None:
        if self.test is None:
            return None
        return replace(ImageModel(self.folder.path, self.device).score(self.test), notes=notes)

    def record(self, config: Config, schema: FeatureSchema) -> ImageRecord:
        source = str(self.test.source.resolve().parent) if self.test else None
        return ImageRecord(
            config, self.classes, schema.channels, source, self.training_images, self.partition
        )


def predict_file(model: ImageModel, source: Path, out: Path, overwrite: bool = False) -> None:
    """Predicts each pixel's class, and writes the result.

    Args:
        model: The trained run.
        source: One picture, or an .npz file with the array `images`.
        out: For a picture, a .png file whose palette indices are the classes. For an .npz file, an
            .npz file with `labels` (images, height, width) and the names of the `classes`.
        overwrite: Replace `out` if it exists.
    """
    is_stack = source.suffix.lower() == ".npz"
    if out.suffix.lower() != (ending := ".npz" if is_stack else ".png"):
        raise DassError(f"{out}: for {source.name} the name must end in {ending}")
    refuse_existing(out, overwrite, source)
    if is_stack:
        pixels = read_pixels(source)
    else:
        picture = read_picture(source, mode={1: "L", 2: "LA", 4: "RGBA"}.get(model.channels, "RGB"))
        pixels = np.moveaxis(np.atleast_3d(picture), 2, 0)[None].copy()
    labels = model.predict(pixels, source)
    with replacing(out) as file:
        if is_stack:
            np.savez_compressed(file, labels=labels, classes=np.array(model.classes))
        else:
            image, colours = Image.fromarray(labels[0]), class_levels(model.classes)
            image.putpalette([level for name in model.classes for level in colours[name]])
            image.save(file, "PNG")


def evaluate(model: ImageModel, data: Path | None = None) -> ImageScores:
    """Scores a run on test images.

    Args:
        model: The trained run.
        data: A folder with mapping.txt and test.npz. The default is the run's own.

    Returns:
        The pixel accuracy, the mean IoU and each class's IoU, in percent.
    """
    root = data or Path(model.record.source or "")
    if not data and not (model.record.source and root.is_dir()):
        raise DassError("the run has no test images, or they have moved; pass --data")
    return model.score(read_images(root, "test"))
