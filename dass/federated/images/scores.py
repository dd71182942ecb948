from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.federated.images.data import VOID


@dataclass(frozen=True)
class ImageScores:
    """In percent, from one confusion matrix over all pixels that are not void."""

    accuracy: float
    mean_iou: float
    iou: dict[str, float]  # of the classes that are in the truth or the prediction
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
