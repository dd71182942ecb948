"""FedSeg's contrast of pixels or frames with regions, for any number of trailing dimensions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dass_kernels.ops.segmentation_loss import IGNORED_LABEL

TEMPERATURE = 0.07
CONFIDENCE = 0.8
MAX_DRAWN = 4096
_MAX_REGIONS_OF_A_CLASS = 256


def pseudo_labels(logits: Tensor, labels: Tensor, labelled: Tensor) -> Tensor:
    """The top class wherever it is confident, and −100 elsewhere.

    `labels` and `labelled` are as for `back_cross_entropy`, with one set. A guess that the labels
    rule out is dropped, so that of an unlabelled place lies outside the labelled classes.
    """
    confidence, guess = logits.softmax(1).max(1)
    is_possible = torch.where(labels == len(labelled), ~labelled[guess], guess == labels)
    return guess.where(is_possible & (confidence >= CONFIDENCE), IGNORED_LABEL)


class Regions(NamedTuple):
    vectors: Tensor  # (regions, width), of length 1
    classes: Tensor


def find_regions(embeddings: Tensor, labels: Tensor, classes: int) -> Regions:
    """The mean of `embeddings` (batch, ..., width) over each class in each image or video."""
    members = labels.flatten(1)[:, None] == torch.arange(classes, device=labels.device)[:, None]
    sums, is_there = members.to(embeddings.dtype) @ embeddings.flatten(1, -2), members.any(2)
    return Regions(F.normalize(sums[is_there], dim=1), is_there.nonzero()[:, 1])


class RegionBank:
    """A site's regions under the global model. It never leaves the site."""

    def __init__(self, parts: Sequence[Regions], classes: int) -> None:
        vectors, owners = (torch.cat(part) for part in zip(*parts, strict=True))
        kept = _draw(owners, _MAX_REGIONS_OF_A_CLASS)
        self.counts = owners[kept].bincount(minlength=classes)
        most = max(1, int(self.counts.max()))
        self.is_real = torch.arange(most, device=owners.device) < self.counts[:, None]
        self.vectors = vectors.new_zeros(classes, most, vectors.shape[1])
        self.vectors[self.is_real] = vectors[kept]

    def draw(self, labels: Tensor) -> Tensor:
        """Up to 4,096 places in the flattened `labels`: an equal quota for each class among
        them, skipping classes without a region."""
        labels, classes = labels.flatten(), len(self.counts)
        is_class = (labels >= 0) & (labels < classes)
        places = (is_class & (self.counts > 0)[labels.clamp(0, classes - 1)]).nonzero()[:, 0]
        present = max(1, len(labels[places].unique()))
        return places[_draw(labels[places], MAX_DRAWN // present)]

    def contrast(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """The mean cost of `embeddings` (places, width), of length 1, whose classes have regions.

        With E(r) = exp(v·r / 0.07), each region r of v's class costs
        −log(E(r) / (E(r) + ΣE over the other classes' regions)).
        """
        scores = (embeddings / TEMPERATURE) @ self.vectors.flatten(0, 1).T
        # Scores lie within ±15, so their exponentials need no shift.
        energies = scores.exp().unflatten(1, self.is_real.shape) * self.is_real
        is_own = F.one_hot(labels, len(self.counts)).bool()
        others = energies.sum(2).masked_fill(is_own, 0).sum(1, keepdim=True)
        rows = torch.arange(len(labels), device=labels.device)
        own = scores.unflatten(1, self.is_real.shape)[rows, labels]
        costs = (others * (-own).exp()).log1p() * self.is_real[labels]
        total: Tensor = (costs.sum(1) / self.counts[labels]).sum()
        return total / max(1, len(labels))


def _draw(labels: Tensor, quota: int) -> Tensor:
    """Random indices of at most `quota` of each label, in the labels' order."""
    shuffled = torch.randperm(len(labels), device=labels.device)
    ordered, order = labels[shuffled].sort(stable=True)
    rank = torch.arange(len(labels), device=labels.device) - torch.searchsorted(ordered, ordered)
    return shuffled[order[rank < quota]]
