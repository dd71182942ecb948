"""BCN: a cascade of stages, mixed by their confidence and pooled between learned barriers."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import dass_kernels as dk
from dass.errors import DassError
from dass.models import loss as terms
from dass.models.barriers import BarrierNetwork, PostProcessor, pretrain_barriers
from dass.models.chunks import FrameSource, convolve, labels_of, on_disk, reach, sweep
from dass.models.edtcn import resized
from dass.models.mstcn import PLAIN_RENAMES
from dass.models.segmenter import Output, Recipe, Segmenter, TrainingVideos
from dass.models.spec import (
    SIZES,
    ModelSpec,
    Options,
    PeerFormat,
    StateDict,
    check_given,
    has_key,
    out_channels,
    read_sizes,
    unwrapped,
)
from dass.models.stages import PLAIN_FIRST_STAGE, FirstStage
from dass_kernels.nn import SingleStageTCN
from dass_kernels.nn.children import call
from dass_kernels.nn.dilated_conv1d import bare_1x1
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL


class Preset(NamedTuple):
    """The published settings for one data set."""

    n_layers: int
    window: int  # the barrier pooling's window, in frames
    alpha: float  # how strongly a barrier blocks the pooling
    cells: int | None  # the length to which the post-processor, if there is one, resizes a video
    upsample: bool
    box_share: float  # the width of a barrier's target, as a share of its action's length


PRESETS = {
    "50salads": Preset(12, 99, 0.2, 400, False, 0.05),
    "breakfast": Preset(12, 159, 0.3, 300, True, 0.05),
    "gtea": Preset(10, 99, 1.0, None, False, 0.1),
}
_RECIPES = {
    "50salads": Recipe(
        50, 1e-3, decay_after=30, pretrain_epochs=300, pretrain_rate=1e-3, frozen_epochs=15
    ),
    "breakfast": Recipe(
        50, 5e-4, decay_after=30, pretrain_epochs=100, pretrain_rate=1e-4, frozen_epochs=20
    ),
    "gtea": Recipe(
        60, 5e-4, decay_after=20, pretrain_epochs=100, pretrain_rate=2e-4, frozen_epochs=18
    ),
}
_FUSION_FEATURES, _CONFIDENT = 64, 0.8


def preset_for(dataset: Any) -> Preset:
    if not isinstance(dataset, str) or dataset not in PRESETS:
        raise ValueError(f"dataset must be one of {', '.join(PRESETS)}, not {dataset!r}")
    return PRESETS[dataset]


class CascadeStage(SingleStageTCN):
    """Reads the earlier stages' features, and then the input."""

    def features(self, earlier: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
        if (entry := bare_1x1(self.conv_in)) is None:
            projected = call(self.conv_in, torch.cat([earlier, x], 1), lengths)
        else:
            # Two projections, because concatenating would compute a needless gradient for `x`.
            first, second = entry[0].split([earlier.shape[1], x.shape[1]], 1)
            projected = dk.projection(earlier, first, entry[1], lengths=lengths)
            projected = projected + dk.projection(x, second, None, lengths=lengths)
        return call(self.layers, projected, lengths)


class BCN(Segmenter):
    """`Output.stages` has the cascade's logits, and then those of the fusion stage."""

    def __init__(
        self,
        in_channels: int,
        n_classes: int,
        *,
        dataset: str,
        n_stages: int,
        n_layers: int | None,
        n_features: int,
        barrier_features: int,
        post_features: int | None,
        use_lbp: bool,
        num_soft_lbp: int,
        dropout: float,
        **first_stage: Any,
    ) -> None:
        super().__init__()
        self.preset = preset = preset_for(dataset)
        if not isinstance(use_lbp, bool) or not isinstance(num_soft_lbp, int) or num_soft_lbp < 0:
            raise ValueError("use_lbp must be true or false, and num_soft_lbp a whole number")
        self.use_lbp, self.num_soft_lbp = use_lbp, num_soft_lbp
        self.barrier_pool = dk.barrier_pool
        n_layers = n_layers or preset.n_layers
        sizes = (n_features, n_classes, n_layers)
        self.stage1 = FirstStage(in_channels, *sizes, dropout=dropout, **first_stage)
        self.stages = nn.ModuleList(
            CascadeStage(in_channels + earlier * n_features, *sizes, dropout=dropout)
            for earlier in range(1, n_stages)
        )
        self.fusion = SingleStageTCN(
            n_classes, _FUSION_FEATURES, n_classes, n_layers, dropout=dropout
        )
        self.barriers = BarrierNetwork(in_channels, barrier_features, dropout)
        self.post_processor = None
        if preset.cells and post_features:
            # Only pretraining changes it.
            self.post_processor = PostProcessor(
                in_channels, post_features, preset.cells, preset.window, preset.upsample
            ).requires_grad_(False)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Output:
        features = [self.stage1.features(x, lengths)]
        cascade = [call(self.stage1.conv_out, features[0], lengths)]
        stage: Any
        for stage in self.stages:
            features.append(stage.features(torch.cat(features, 1), x, lengths))
            cascade.append(call(stage.conv_out, features[-1], lengths))
        barriers = self.barriers(x, lengths=lengths)
        fused, _ = self.fuse(cascade, barriers, lengths)
        return Output([*cascade, fused], lengths, (barriers,), x)

    def fuse(
        self,
        cascade: list[Tensor],
        barriers: Tensor,
        lengths: Tensor | None,
        labels: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """The fusion stage's logits, and each cascade stage's weight as (batch, 1, frames).

        A stage weighs more where the one before has low confidence. With `labels`, confidence is
        the probability of the true class; without, that of the likeliest.
        """
        probabilities = [_softmax(logits) for logits in cascade]
        weights = [torch.ones_like(probabilities[0][:, :1])]
        for earlier in probabilities[:-1]:
            confidence = earlier.detach().amax(1, keepdim=True)
            if labels is not None:
                known = labels[:, None] != IGNORED_LABEL
                confidence = torch.where(known, _of_true_class(earlier, labels), confidence)
            weights.append(torch.where(confidence > _CONFIDENT, -confidence, confidence).exp())
        shares = torch.stack(weights)
        mixed = (shares * torch.stack(probabilities)).sum(0) / shares.sum(0)
        if not self.use_lbp:
            return self.fusion(mixed, lengths=lengths), weights
        scores = barriers.sigmoid()
        logits = self.fusion(
            self.barrier_pool(mixed, scores, 7, 1.0, lengths=lengths), lengths=lengths
        )
        for _ in range(self.num_soft_lbp):
            logits = self.barrier_pool(
                logits, scores, self.preset.window, self.preset.alpha, lengths=lengths
            )
        return logits, weights

    def loss(self, output: Output, labels: Tensor) -> Tensor:
        """Runs the fusion stage again, because in training its input depends on the labels."""
        cascade, lengths = output.stages[:-1], output.lengths
        fused, weights = self.fuse(cascade, output.boundaries[0], lengths, labels)
        options: dict[str, Any] = {"lengths": lengths, "cap": 8}
        losses = [
            dk.segmentation_loss([logits], labels, smoothing=0.3, weights=weight[:, 0], **options)
            for logits, weight in zip(cascade, weights, strict=True)
        ]
        probabilities = clamped_softmax(fused)
        entropy = -_of_true_class(probabilities, labels)[:, 0].log()
        losses.append(terms.mean_over_labelled(entropy, labels, output))
        # As published, the last smoothing takes the probabilities for logits.
        unlabelled = torch.full_like(labels, IGNORED_LABEL)
        losses.append(dk.segmentation_loss([probabilities], unlabelled, smoothing=0.5, **options))
        return torch.stack(losses).sum()

    def parameter_groups(self) -> list[list[Tensor]]:
        barriers: list[Tensor] = list(self.barriers.parameters())
        separate = set(barriers)
        return [[p for p in super().parameter_groups()[0] if p not in separate], barriers]

    def pretrain(
        self, videos: TrainingVideos, recipe: Recipe, random: np.random.Generator
    ) -> Iterator[float]:
        networks = self.barriers, self.post_processor
        return pretrain_barriers(*networks, videos, self.preset.box_share, recipe, random)

    def use_onnx_forms(self) -> None:
        from dass.models.onnx_forms import barrier_pool

        for owner in (self, self.post_processor or self):
            owner.barrier_pool = barrier_pool

    def _decode_video(self, output: Output) -> Tensor:
        if self.post_processor is None:
            return super()._decode_video(output)
        assert output.inputs is not None
        scores = self.post_processor(self.post_processor.resize(output.inputs)).float().sigmoid()
        return self.post_processor.pool(clamped_softmax(output.logits), scores)[0].argmax(0)

    def run_in_chunks(self, x: FrameSource) -> tuple[FrameSource, Tensor]:
        def cascade_features(stage: Any, own: Tensor, *earlier: Tensor) -> Any:
            return stage.features(torch.cat(earlier, 1), own, None)

        features = [self.stage1.features_in_chunks(x)]
        for stage in self.stages:
            function = functools.partial(cascade_features, stage)
            features.append(on_disk(sweep(function, [x, *features], reach(stage))))
        stages: Any = (self.stage1, *self.stages)
        cascade = [convolve(s.conv_out, own) for s, own in zip(stages, features, strict=True)]
        # Each pooling reaches half its window; the first has a window of 7.
        halo = reach(self.fusion) + 3 + self.num_soft_lbp * (self.preset.window // 2)
        inputs = [convolve(self.barriers, x), *cascade]
        logits = on_disk(sweep(lambda b, *parts: self.fuse(list(parts), b, None)[0], inputs, halo))
        if (post := self.post_processor) is None:
            return logits, labels_of(logits, self.likeliest)
        cells = [resized(x, post.cells).read(cell, cell + 1) for cell in range(post.cells)]
        barriers = FrameSource.of(post.barriers_on(x.frames, post(torch.cat(cells, 2)).sigmoid()))
        halo = post.POOLINGS * (post.window // 2)
        pooled = sweep(post.smooth, [logits.map(clamped_softmax), barriers], halo)
        return logits, labels_of(on_disk(pooled), self.likeliest)


def clamped_softmax(logits: Tensor) -> Tensor:
    return _softmax(logits).clamp(1e-4, 1 - 1e-4)


def _softmax(logits: Tensor) -> Tensor:
    return logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))


def _of_true_class(probabilities: Tensor, labels: Tensor) -> Tensor:
    return probabilities.gather(1, labels[:, None].clamp(0, probabilities.shape[1] - 1))


def _recipe(options: Options, epochs: int | None) -> Recipe:
    # Building the model is what refuses an unknown data set.
    recipe = _RECIPES.get(str(options["dataset"]), _RECIPES["50salads"])
    # A short trial should not wait for the whole published pretraining.
    share = min(1, (epochs or recipe.epochs) / recipe.epochs)
    return replace(recipe, pretrain_epochs=math.ceil(round(share * recipe.pretrain_epochs, 6)))


def _read_options(
    state: StateDict,
    dataset: str | None = None,
    num_soft_lbp: int = 1,
    use_lbp: bool = True,
    post_processor: Mapping[str, Any] | None = None,
) -> Options:
    """Also adds the post-processor's weights, which the original code saves apart, to `state`."""
    check_given("dataset", dataset, PRESETS)
    state |= {f"post_processor.{k}": v for k, v in unwrapped(post_processor or {}).items()}
    has_post = "post_processor.conv1.weight" in state
    if has_post and dataset == "gtea":
        raise DassError("BCN has no post-processor on gtea")
    return read_sizes(state) | {
        "dataset": dataset,
        "barrier_features": out_channels(state, "barriers.conv_in"),
        "post_features": out_channels(state, "post_processor.conv1") if has_post else None,
        "num_soft_lbp": num_soft_lbp,
        "use_lbp": use_lbp,
    }


def _guesses(options: Options) -> dict[str, str]:
    guesses = {"use_lbp": "false, for no barrier pooling"}
    if options["use_lbp"]:
        guesses["num_soft_lbp"] = "another number of poolings, from 0"
    if PRESETS[options["dataset"]].cells:
        guesses["post_processor"] = "the resized barrier network's checkpoint (--post-processor)"
    return guesses


SPEC = ModelSpec(
    BCN,
    {
        **SIZES,
        **PLAIN_FIRST_STAGE,
        "dataset": "50salads",
        "n_stages": 3,
        "n_layers": None,
        "n_features": 256,
        "barrier_features": 256,
        "post_features": 512,
        "use_lbp": True,
        "num_soft_lbp": 1,
    },
    _recipe,
    PeerFormat(
        lambda keys: has_key(keys, r"stageF\."),
        # The original has batch norms that it never uses.
        [(r".*\.bn\..*", ""), (r"^stageF\.", "fusion."), (r"^bgm\.", "barriers."), *PLAIN_RENAMES],
        _read_options,
        _guesses,
    ),
)
