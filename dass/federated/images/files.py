"""A folder with mapping.txt, and train.npz and test.npz that hold `images` and `labels`."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dass.data.classes import read_mapping
from dass.data.readers.arrays import read_container
from dass.errors import DassError
from dass.federated.images.data import VOID, Images

_MAX_CHANNELS = 4


def holds_images(root: Path) -> bool:
    return not (root / "features").exists() and any(
        (root / f"{part}.npz").is_file() for part in ("train", "test")
    )


def read_pixels(path: Path) -> NDArray[np.uint8]:
    """(images, channels, height, width), from that or with the channels last or left out."""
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
            f"{path}: has the label {unknown[0]}; labels count the classes of {classes.source} "
            f"from 0, and {VOID} is void"
        )
    if (labels == VOID).all():
        raise DassError(f"{path}: all its labels are void")
    return Images(path, classes.names, pixels, labels.astype(np.uint8))
