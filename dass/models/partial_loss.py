"""BackCE (Miao et al., CVPR 2023): cross-entropy where only some classes are labelled."""

import torch
from torch import Tensor, nn

import dass_kernels as dk
from dass.errors import DassError
from dass.models.loss import mean_over_labelled
from dass.models.output import Output
from dass.models.segmenter import Segmenter
from dass_kernels.ops.checks import values_at_hand
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL


def back_cross_entropy(logits: Tensor, labels: Tensor, labelled: Tensor) -> Tensor:
    """The mean over all that is not ignored, of `logits` (batch, classes, ...) and `labels`.

    `labelled` has a bool for each class. The label `classes`, one past the last, means "none of
    those", and costs −log of the other classes' summed probability. The label −100 is ignored.
    With several sets, `labelled` is (sets, classes) and `classes + k` means "none of set k".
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


def check_takes_partial_labels(model: Segmenter, name: str) -> None:
    if type(model).loss is not Segmenter.loss:
        raise DassError(
            f"the loss of {name} needs every frame's class; with BackCE choose dass, dass-source, "
            "mstcn, mstcn2 or asformer"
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
        if values_at_hand(labels) and unknown.any():
            raise ValueError(
                f"labels must lie in 0 to {classes + len(outside) - 1} or be {IGNORED_LABEL}, "
                f"not {int(labels[unknown][0])}"
            )
        sets, is_unlabelled = (labels - classes).clamp(0, len(outside) - 1), labels >= classes
        own = labels[..., None] == torch.arange(classes, device=labels.device)
        allowed = torch.where(is_unlabelled[..., None], outside[sets], own)
        # Nothing lies outside a complete set.
        self.labels = labels.masked_fill(~allowed.any(-1), IGNORED_LABEL)
        self.excluded = ~allowed.movedim(-1, 1).contiguous()

    def entropies(self, logits: Tensor) -> Tensor:
        logs = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
        # Finite, because a sum over nothing but −inf has no gradient.
        return -logs.masked_fill(self.excluded, -1e30).logsumexp(1)
