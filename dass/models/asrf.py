"""ASRF: a shared first stage, then one branch that refines classes and one for boundaries."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dass_kernels as dk
from dass.models import loss as terms
from dass.models.barriers import is_peak
from dass.models.chunks import FrameSource, convolve
from dass.models.segmenter import Output, Segmenter
from dass.models.spec import SIZES, ModelSpec, PeerFormat, count_modules, has_key, read_sizes
from dass.models.stages import PLAIN_FIRST_STAGE, FirstStage, refine, refine_in_chunks
from dass_kernels.nn import Projection, SingleStageTCN
from dass_kernels.nn.children import call
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL


class ASRF(Segmenter):
    def __init__(
        self,
        in_channels: int,
        n_classes: int,
        *,
        n_stages: int,
        n_boundary_stages: int | None,
        n_layers: int,
        n_features: int,
        dropout: float,
        **first_stage: Any,
    ) -> None:
        super().__init__()

        def branch(width: int, stages: int) -> nn.ModuleList:
            return nn.ModuleList(
                SingleStageTCN(width, n_features, width, n_layers, dropout=dropout)
                for _ in range(stages - 1)
            )

        self.stage1 = FirstStage(
            in_channels, n_features, n_classes, n_layers, dropout=dropout, **first_stage
        )
        self.conv_bound = Projection(n_features, 1)
        self.stages = branch(n_classes, n_stages)
        self.boundary_stages = branch(1, n_boundary_stages or n_stages)
        self.class_weight = nn.Buffer(torch.ones(n_classes))
        self.pos_weight = nn.Buffer(torch.ones(()))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Output:
        features = self.stage1.features(x, lengths)
        stages = refine(self.stages, self.stage1.classify(features, x, lengths), lengths)
        boundaries = [call(self.conv_bound, features, lengths, channels_last=False)]
        for stage in self.boundary_stages:
            boundaries.append(stage(boundaries[-1].sigmoid(), lengths=lengths))
        return Output(stages, lengths, tuple(boundaries), x)

    def fit_loss_weights(self, videos: Sequence[Tensor]) -> None:
        self.class_weight.copy_(terms.median_frequency_weights(videos, len(self.class_weight)))
        starts = sum(int(_segment_starts(labels[None]).sum()) for labels in videos)
        known = sum(int((labels != IGNORED_LABEL).sum()) for labels in videos)
        self.pos_weight.fill_(known / starts)

    def loss(self, output: Output, labels: Tensor) -> Tensor:
        assert output.inputs is not None
        classes = dk.segmentation_loss(
            output.stages, labels, lengths=output.lengths, class_weights=self.class_weight,
            smoothing=1.0, over="frames", features=output.inputs,
        )  # fmt: skip

        logits = torch.cat(output.boundaries, 1).to(classes.dtype)
        starts = _segment_starts(labels)[:, None].expand_as(logits).to(logits.dtype)
        errors = F.binary_cross_entropy_with_logits(
            logits, starts, pos_weight=self.pos_weight, reduction="none"
        )
        boundaries = terms.mean_over_labelled(errors.mean(1), labels, output)
        return classes / len(output.stages) + 0.1 * boundaries

    def _decode_video(self, output: Output) -> Tensor:
        return refine_with_boundaries(output.logits[0], output.boundaries[-1][0, 0])

    def run_in_chunks(self, x: FrameSource) -> tuple[FrameSource, Tensor]:
        features = self.stage1.features_in_chunks(x)
        logits = refine_in_chunks(self.stages, convolve(self.stage1.conv_out, features))
        boundaries = convolve(self.conv_bound, features)
        for stage in self.boundary_stages:
            boundaries = convolve(stage, boundaries.map(torch.sigmoid))
        return logits, refine_with_boundaries(logits.parts(), boundaries.read(0, x.frames)[0, 0])


def _segment_starts(labels: Tensor) -> Tensor:
    """The end of unknown frames counts as a start, and their beginning does not."""
    return F.pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True) & (labels != IGNORED_LABEL)


def refine_with_boundaries(logits: Tensor | Iterable[Tensor], boundary_logits: Tensor) -> Tensor:
    """Cuts a video where boundary probability peaks at ½ or more. Each piece takes a vote.

    `logits` is (classes, frames), whole or in consecutive parts. A tie goes to the class with the
    largest sum of logits.
    """
    x, is_exporting = boundary_logits.float(), torch.compiler.is_exporting()
    # ONNX Runtime's own sigmoid wavers near 1, which would make false peaks.
    likelihood = 1 / (1 + (-x).exp()) if is_exporting else x.sigmoid()
    cuts = (likelihood >= 0.5) & is_peak(likelihood)
    pieces, done, totals = cuts.long().cumsum(0), 0, None
    for part in [logits] if isinstance(logits, Tensor) else logits:
        chosen = part.argmax(0)[:, None] == torch.arange(len(part), device=part.device)
        rows = torch.cat([chosen.double(), part.T.double()], 1)
        if totals is None:
            count = x.shape[0] if is_exporting else int(pieces[-1]) + 1
            totals = rows.new_zeros(count, rows.shape[1])
        totals.scatter_add_(0, pieces[done : done + rows.shape[0], None].expand_as(rows), rows)
        done += rows.shape[0]
    assert totals is not None
    votes, sums = totals.chunk(2, 1)
    return torch.where(votes == votes.amax(1, keepdim=True), sums, -torch.inf).argmax(1)[pieces]


SPEC = ModelSpec(
    ASRF,
    SIZES | PLAIN_FIRST_STAGE | {"n_boundary_stages": None},
    peer=PeerFormat(
        lambda keys: has_key(keys, r"shared_layers\."),
        [
            (r"^conv_in\.", "stage1.conv_in."),
            (r"^shared_layers\.", "stage1.layers."),
            (r"^conv_cls\.", "stage1.conv_out."),
            (r"^asb\.", "stages."),
            (r"^brb\.", "boundary_stages."),
        ],
        lambda state: (
            read_sizes(state) | {"n_boundary_stages": 1 + count_modules(state, "boundary_stages")}
        ),
    ),
)
