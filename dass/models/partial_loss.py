"""BackCE (Miao et al., CVPR 2023): cross-entropy where only some classes are labelled."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

import dass_kernels as dk
from dass.errors import DassError
from dass.models.loss import mean_over_labelled
from dass.models.registry import models_with, spec_of
from dass.models.segmenter import Output
from dass_kernels.ops.checks import can_read_values
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL


def back_cross_entropy(logits: Tensor, labels: Tensor, labelled: Tensor) -> Tensor:
    """Cross-entropy for frames or pixels of which only some classes were annotated.

    Args:
        logits: (batch, classes, ...).
        labels: Class indices as (batch, ...). The label `classes`, one past the last class, means
            "none of the annotated classes". Its loss is −log of the other classes' summed
            probability. The label −100 is ignored.
        labelled: (classes,), true for each annotated class. For several sets of annotated classes
            it is (sets, classes), and the label `classes + k` means "none of set k".

    Returns:
        The mean loss over the labels that are not ignored, as a scalar.
    """
    targets = _Targets(logits, labels, labelled)
    counted = targets.labels != IGNORED_LABEL
    return torch.where(counted, targets.entropies(logits), 0).sum() / counted.sum().clamp(min=1)


class PartialLoss(nn.Module):
    """MS-TCN's loss with BackCE at every stage. Smoothing needs no labels, so covers all frames."""

    def __init__(self, labelled: Tensor) -> None:
        super().__init__()
        self.labelled = nn.Buffer(labelled)

    def forward(self, output: Output, labels: Tensor) -> Tensor:
        targets = _Targets(output.logits, labels, self.labelled)
        entropies = torch.stack([targets.entropies(logits) for logits in output.stages]).sum(0)
        nothing = torch.full_like(labels, IGNORED_LABEL)
        smoothing = dk.segmentation_loss(output.stages, nothing, lengths=output.lengths)
        return mean_over_labelled(entropies, targets.labels, output) + smoothing


def as_mask(sets: Sequence[Collection[str]], classes: Sequence[str]) -> Tensor:
    """Sets of class names as `back_cross_entropy` takes them."""
    return torch.tensor([[name in names for name in classes] for names in sets])


def check_takes_partial_labels(model: str) -> None:
    if not spec_of(model).takes_partial_labels:
        raise DassError(
            f"the loss of {model} needs every frame's class; for partly labelled data choose one "
            f"of {models_with(lambda spec: spec.takes_partial_labels)}"
        )


class _Targets:
    """The classes that each frame or pixel may have."""

    def __init__(self, logits: Tensor, labels: Tensor, labelled: Tensor) -> None:
        batch, classes, *rest = logits.shape
        if labels.shape != (batch, *rest) or labelled.shape[-1:] != (classes,):
            raise ValueError(
                f"logits {tuple(logits.shape)} need labels {(batch, *rest)} and a bool for each "
                f"class, not {tuple(labels.shape)} and {tuple(labelled.shape)}"
            )
        outside = labelled.reshape(-1, classes).logical_not()
        unknown = (labels != IGNORED_LABEL) & ((labels < 0) | (labels >= classes + len(outside)))
        if can_read_values(labels) and unknown.any():
            raise ValueError(
                f"labels must lie in 0 to {classes + len(outside) - 1} or be {IGNORED_LABEL}, "
                f"not {int(labels[unknown][0])}"
            )
        sets, is_unlabelled = (labels - classes).clamp(0, len(outside) - 1), labels >= classes
        own = labels[..., None] == torch.arange(classes, device=labels.device)
        allowed = torch.where(is_unlabelled[..., None], outside[sets], own)
        # "None of this set" is impossible if the set has every class, so it is ignored.
        self.labels = labels.masked_fill(~allowed.any(-1), IGNORED_LABEL)
        self.excluded = ~allowed.movedim(-1, 1).contiguous()

    def entropies(self, logits: Tensor) -> Tensor:
        logs = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
        # Finite, because a sum over nothing but −inf has no gradient.
        return -logs.masked_fill(self.excluded, -1e30).logsumexp(1)
