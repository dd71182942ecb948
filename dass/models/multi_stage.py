from collections.abc import Sequence

from torch import Tensor, nn

from dass.models.loss import segmentation_loss
from dass.models.output import Output
from dass.models.stages import LocalAttentionStage
from dass_kernels.nn import SingleStageTCN
from dass_kernels.ops.ltam import Scale

# Each kind of first stage, and the dilation that it starts from in the published model.
FIRST_DILATIONS = {"local": 1, "dilated": 4}


class MultiStageTCN(nn.Module):
    """A first stage on the features, then stages that each refine the one before.

    `stages[0]` is "local" (with LTAM) or "dilated" (plain, with sparse sampling); the others are
    "dilated". `kernel_size` belongs to the published signature, and neither kind uses it.
    """

    def __init__(
        self,
        in_channel: int,
        n_classes: int,
        stages: Sequence[str],
        n_features: int = 64,
        dilated_n_layers: int = 10,
        kernel_size: int = 15,
        *,
        first_dilation: int | None = None,
        window: int = 151,
        scale: Scale = None,
        dropout: float = 0.5,
        input_dropout: float = 0.5,
    ) -> None:
        super().__init__()
        if not stages or stages[0] not in FIRST_DILATIONS or set(stages[1:]) - {"dilated"}:
            raise ValueError(
                f"stages must be {' or '.join(FIRST_DILATIONS)}, then any number of dilated, "
                f"not {stages!r}"
            )
        if first_dilation is None:
            first_dilation = FIRST_DILATIONS[stages[0]]
        sizes = (in_channel, n_features, n_classes, dilated_n_layers)
        self.stage1: SingleStageTCN
        if stages[0] == "local":
            self.stage1 = LocalAttentionStage(
                *sizes,
                first_dilation=first_dilation,
                dropout=dropout,
                input_dropout=input_dropout,
                window=window,
                scale=scale,
            )
        else:
            self.stage1 = SingleStageTCN(
                *sizes, first_dilation=first_dilation, dropout=dropout, input_dropout=input_dropout
            )
        self.stages = nn.ModuleList(
            SingleStageTCN(n_classes, n_features, n_classes, dilated_n_layers, dropout=dropout)
            for _ in stages[1:]
        )

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Output:
        logits = [self.stage1(x, lengths=lengths)]
        for stage in self.stages:
            logits.append(stage(logits[-1].softmax(1), lengths=lengths))
        return Output(logits, lengths)

    def loss(self, output: Output, labels: Tensor) -> Tensor:
        """`labels` is (batch, frames); frames labelled −100 add no cross-entropy."""
        return segmentation_loss(output.stages, labels, output.lengths)
