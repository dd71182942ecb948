import numpy as np

from dass.tubes.boxes import Floats, box_iou

_MAX_ITERATIONS = 100


def shape_iou(sides: Floats, anchors: Floats) -> Floats:
    """Of each width and height with each anchor's, about one centre."""
    first, second = (np.concatenate([np.zeros_like(own), own], 1) for own in (sides, anchors))
    return box_iou(first[:, None], second)


def fit_anchors(sides: Floats, count: int) -> Floats:
    """k-means with 1 − IoU as the distance, from equal shares by area. Smallest first."""
    by_area = sides[sides.prod(1).argsort(kind="stable")]
    anchors = by_area[((np.arange(count) + 0.5) * len(sides) / count).astype(int)]
    owners = None
    for _ in range(_MAX_ITERATIONS):
        before, owners = owners, shape_iou(sides, anchors).argmax(1)
        if before is not None and (owners == before).all():
            break
        for anchor in np.unique(owners):
            anchors[anchor] = sides[owners == anchor].mean(0)
    return np.asarray(anchors[anchors.prod(1).argsort(kind="stable")])
