"""YOWO's loss, summed over the batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dass.tubes.anchors import shape_iou
from dass.tubes.boxes import Floats, box_iou
from dass.tubes.network import Raw, decode_boxes

_OBJECT_WEIGHT = 5.0
# A prediction with more IoU than this is not told that it found nothing.
_NEAR = 0.6


class Truth(NamedTuple):
    """Of one key frame."""

    boxes: Floats  # as shares of the frame
    classes: NDArray[np.int64]


def yowo_loss(
    raw: Raw, anchors: Tensor, truths: Sequence[Truth], box_weight: float = 1.0
) -> Tensor:
    """Each true box goes to its centre's cell, and there to the free anchor of the likest shape."""
    predicted = decode_boxes(raw, anchors).detach().cpu().double().numpy()
    shapes, grid = anchors.cpu().double().numpy(), predicted.shape[2]
    is_empty = np.ones(predicted.shape[:-1], bool)
    # By (clip, anchor, row, column): the offsets, the log sizes, the IoU and the class.
    assigned: dict[tuple[int, ...], list[float]] = {}
    for clip, (boxes, classes) in enumerate(truths):
        overlaps = box_iou(predicted[clip, ..., None, :], boxes)
        is_empty[clip] = overlaps.max(-1, initial=0) <= _NEAR
        sides, centres = boxes[:, 2:] - boxes[:, :2], grid * (boxes[:, :2] + boxes[:, 2:]) / 2
        cells = centres.astype(int).clip(0, grid - 1)
        for n, likeness in enumerate(shape_iou(sides, shapes)):
            places = ((clip, int(a), *cells[n, ::-1].tolist()) for a in np.argsort(-likeness))
            if place := next((place for place in places if place not in assigned), None):
                log_sizes, iou = np.log(sides[n] / shapes[place[1]]), overlaps[(*place[1:], n)]
                assigned[place] = [*centres[n] - cells[n], *log_sizes, iou, classes[n]]
                is_empty[place] = False

    at = tuple(torch.tensor(list(assigned), dtype=torch.long, device=anchors.device).view(-1, 4).T)
    targets = raw.logits.new_tensor(np.array(list(assigned.values())).reshape(-1, 6))
    shape = torch.cat([raw.offsets[at], raw.log_sizes[at]], 1)
    log_p = -F.cross_entropy(raw.logits[at], targets[:, 5].long(), reduction="none")
    return (
        box_weight * F.smooth_l1_loss(shape, targets[:, :4], reduction="sum") / 2
        + _OBJECT_WEIGHT * (raw.objectness[at] - targets[:, 4]).square().sum() / 2
        + (raw.objectness * torch.from_numpy(is_empty).to(anchors.device)).square().sum() / 2
        - ((1 - log_p.exp()).square() * log_p).sum()
    )
