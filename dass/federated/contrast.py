"""FedSeg's contrastive loss between pixels or frames and class regions."""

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
    """Takes the most probable class as the label wherever its probability is at least 0.8.

    A guess that contradicts `labels` is dropped. So a labelled position keeps only its own class,
    and an unlabelled position only a class that the site does not label.

    Args:
        logits: The scores, of shape (batch, classes, ...).
        labels: Class indices of shape (batch, ...). The value `classes` means unlabelled.
        labelled: A (classes,) bool mask of the classes that the site labels.

    Returns:
        Class indices of shape (batch, ...), with −100 where there is no pseudo-label.
    """
    confidence, guess = logits.softmax(1).max(1)
    is_possible = torch.where(labels == len(labelled), ~labelled[guess], guess == labels)
    return guess.where(is_possible & (confidence >= CONFIDENCE), IGNORED_LABEL)


class Regions(NamedTuple):
    vectors: Tensor  # (regions, width), L2-normalised
    classes: Tensor


def find_regions(embeddings: Tensor, labels: Tensor, classes: int) -> Regions:
    """Averages `embeddings` (batch, ..., width) over each class in each image or video."""
    members = labels.flatten(1)[:, None] == torch.arange(classes, device=labels.device)[:, None]
    sums, is_there = members.to(embeddings.dtype) @ embeddings.flatten(1, -2), members.any(2)
    return Regions(F.normalize(sums[is_there], dim=1), is_there.nonzero()[:, 1])


class RegionBank:
    """A site's regions, embedded by the global model. The bank never leaves the site.

    A region is the mean embedding of one class in one image or video. At most 256 random regions of
    each class are kept.

    Args:
        parts: Pairs of L2-normalised vectors (regions, width) and their class indices (regions,),
            as `find_regions` returns them.
        classes: The number of classes.
    """

    def __init__(self, parts: Sequence[Regions], classes: int) -> None:
        vectors, owners = (torch.cat(part) for part in zip(*parts, strict=True))
        kept = _draw(owners, _MAX_REGIONS_OF_A_CLASS)
        self.counts = owners[kept].bincount(minlength=classes)
        most = max(1, int(self.counts.max()))
        self.is_real = torch.arange(most, device=owners.device) < self.counts[:, None]
        self.vectors = vectors.new_zeros(classes, most, vectors.shape[1])
        self.vectors[self.is_real] = vectors[kept]

    def draw(self, labels: Tensor) -> Tensor:
        """Samples up to 4,096 positions, with an equal quota for each class that is present.

        Args:
            labels: Class indices of any shape. Values that are not classes, and classes without a
                region, are skipped.

        Returns:
            A 1-D tensor of indices into `labels.flatten()`.
        """
        labels, classes = labels.flatten(), len(self.counts)
        is_class = (labels >= 0) & (labels < classes)
        places = (is_class & (self.counts > 0)[labels.clamp(0, classes - 1)]).nonzero()[:, 0]
        present = max(1, len(labels[places].unique()))
        return places[_draw(labels[places], MAX_DRAWN // present)]

    def contrast(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Computes the loss that pulls embeddings toward the regions of their class.

        Let E(r) = exp(v·r / 0.07). The loss of an embedding v is the mean, over the regions r of
        its class, of −log(E(r) / (E(r) + S)), where S sums E over all other classes' regions.

        Args:
            embeddings: L2-normalised vectors of shape (positions, width).
            labels: Their (positions,) class indices. Each class must have a region.

        Returns:
            The mean loss, as a scalar.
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
    """Picks random indices, at most `quota` for each label, and returns them sorted by label."""
    shuffled = torch.randperm(len(labels), device=labels.device)
    ordered, order = labels[shuffled].sort(stable=True)
    rank = torch.arange(len(labels), device=labels.device) - torch.searchsorted(ordered, ordered)
    return shuffled[order[rank < quota]]
