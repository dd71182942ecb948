"""The multi-stage network that DASS, MS-TCN and MS-TCN++ share."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

import dass_kernels as dk
from dass.models.chunks import FrameSource, labels_of
from dass.models.edtcn import MID_CHANNELS, EncoderDecoder
from dass.models.priors import SegmentPriors, TrackPriors
from dass.models.segmenter import Output, Segmenter
from dass.models.stages import FirstStage, refine, refine_in_chunks
from dass_kernels.nn import SingleStageTCN
from dass_kernels.ops.ltam import Scale

# Each kind of first stage, and the dilation that it starts from in the published model.
FIRST_DILATIONS = {"local": 1, "att": 1, "dilated": 4, "dual": 1, "ed": 1}
_OWN_ATTENTION = {"local": "local", "att": "global"}
_DUAL_LAYERS = 11


class MultiStageTCN(Segmenter):
    """A first stage on the features, then stages that each refine the one before.

    The model takes features as (batch, in_channel, frames), and returns an `Output`.

    Args:
        in_channel: The number of features in each frame.
        n_classes: The number of classes.
        stages: Each stage's kind. The first is "local" (with LTAM), "att" (with GTAM), "dilated"
            (with sparse sampling), "dual" (MS-TCN++'s) or "ed" (ED-TCN). The others are "dilated"
            or "ed".
        n_features: The width of the dilated layers.
        dilated_n_layers: The number of layers in a dilated stage.
        kernel_size: The kernel size of the later "ed" stages.
        first_dilation: The dilation at which the first stage starts. Smaller ones are left out.
        first_layers: The first stage's depth, counting the layers that are left out.
        attention: "none", "local", "global" or "both", in place of the first stage's own.
        window: The number of frames in LTAM's window.
        scale: The scale of LTAM's scores, as `dass_kernels.ltam` takes it.
        dropout: The dropout rate in the layers.
        input_dropout: The dropout rate on the features.
        mid_channels: The two widths of an "ed" stage.
        causal: Whether each frame's result depends only on that frame and earlier ones.
        priors: Whether `decode` uses the order and lengths of the training segments.
        multi_label: Whether each class has a track of its own, so that classes may overlap.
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
        first_layers: int | None = None,
        attention: str | None = None,
        window: int = 151,
        scale: Scale = None,
        dropout: float = 0.5,
        input_dropout: float = 0.5,
        mid_channels: Sequence[int] = MID_CHANNELS,
        causal: bool = False,
        priors: bool = False,
        multi_label: bool = False,
    ) -> None:
        super().__init__()
        if not stages or stages[0] not in FIRST_DILATIONS or set(stages[1:]) - {"dilated", "ed"}:
            raise ValueError(
                f"stages must be one of {', '.join(FIRST_DILATIONS)}, then any number of dilated "
                f"or ed, not {stages!r}"
            )
        first = stages[0]
        if causal is not False:
            if (
                causal is not True
                or {"att", "dual", "ed"} & set(stages)
                or attention not in (None, "none")
            ):
                raise ValueError(
                    "causal must be true or false, and a causal model has only dilated stages and "
                    "no attention, since LTAM and GTAM both see the whole video"
                )
            attention = "none"
        if not isinstance(priors, bool) or (priors and causal):
            raise ValueError(
                "priors must be true or false; a causal model has none, as they use later frames"
            )
        self.causal, self.multi_label = causal, multi_label
        self.priors: SegmentPriors | TrackPriors | None = None
        if priors:
            self.priors = TrackPriors(n_classes) if multi_label else SegmentPriors(n_classes)
        if first_layers is None:
            first_layers = _DUAL_LAYERS if first == "dual" else dilated_n_layers
        self.stage1: FirstStage | EncoderDecoder
        if first != "ed":
            self.stage1 = FirstStage(
                in_channel,
                n_features,
                n_classes,
                first_layers,
                dual=first == "dual",
                first_dilation=FIRST_DILATIONS[first] if first_dilation is None else first_dilation,
                attention=_OWN_ATTENTION.get(first, "none") if attention is None else attention,
                window=window,
                scale=scale,
                dropout=dropout,
                input_dropout=input_dropout,
                causal=causal,
            )
        elif attention in (None, "none"):
            self.stage1 = EncoderDecoder(
                in_channel, n_classes, mid_channels=mid_channels, input_dropout=input_dropout
            )
        else:
            raise ValueError("an ed first stage takes no attention")
        self.stages = nn.ModuleList(
            EncoderDecoder(n_classes, n_classes, kernel_size, mid_channels)
            if kind == "ed"
            else SingleStageTCN(
                n_classes, n_features, n_classes, dilated_n_layers, dropout=dropout, causal=causal
            )
            for kind in stages[1:]
        )

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Output:
        first = self.stage1(x, lengths=lengths)
        return Output(refine(self.stages, first, lengths, self.multi_label), lengths)

    def fit_loss_weights(self, videos: Sequence[Tensor]) -> None:
        if self.priors is not None:
            self.priors.fit(videos)

    def use_onnx_forms(self) -> None:
        if self.priors is not None:
            self.priors = self.priors.for_onnx() if self.priors.is_fitted else None

    def _with_priors(self, logits: Iterable[Tensor], likeliest: Tensor) -> Tensor:
        if self.priors is None or not self.priors.is_fitted:
            return likeliest
        return self.priors.decode(logits, likeliest)

    def _decode_video(self, output: Output) -> Tensor:
        return self._with_priors([output.logits[0]], self.likeliest(output.logits[0]))

    def run_in_chunks(self, x: FrameSource) -> tuple[FrameSource, Tensor]:
        logits = refine_in_chunks(self.stages, self.stage1.in_chunks(x), self.multi_label)
        return logits, self._with_priors(logits.parts(), labels_of(logits, self.likeliest))

    def stream(self) -> dk.CausalStream:
        stages: list[Any] = [self.stage1, *self.stages]
        return (
            dk.CausalStream(stages, multi_label=self.multi_label)
            if self.causal
            else super().stream()
        )


def from_options(
    in_channels: int,
    n_classes: int,
    *,
    n_stages: int,
    n_layers: int,
    first_stage: str = "dilated",
    later_stages: str | list[str] = "dilated",
    **options: Any,
) -> MultiStageTCN:
    """The model from a spec's options, which count the stages where the class lists them."""
    later = [later_stages] * (n_stages - 1) if isinstance(later_stages, str) else later_stages
    if len(later) != n_stages - 1:
        raise ValueError(f"later_stages must name {n_stages - 1} stages, not {later}")
    return MultiStageTCN(
        in_channels, n_classes, [first_stage, *later], dilated_n_layers=n_layers, **options
    )
