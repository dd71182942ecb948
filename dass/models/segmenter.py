"""The interface that every model has, and the recipe by which one is trained."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import dass_kernels as dk
from dass.errors import DassError
from dass.models.chunks import FrameSource
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL


@dataclass(frozen=True)
class Recipe:
    """`TrainConfig` describes the fields that have no comment here, and can override them."""

    epochs: int = 50
    learning_rate: float = 5e-4
    weight_decay: float = 0.0
    standardize: bool = False
    warmup_epochs: int = 0
    average: bool = False
    swap: float = 0.0
    warp: float = 0.0
    class_noise: float = 0.0
    crop: float = 0.0
    subsample: int = 1
    adapt: bool = False
    batch_size: int = 1
    max_frames: int = 2**15
    max_gradient_norm: float | None = None  # longer gradients are scaled down to it
    pretrain_epochs: int = 0
    pretrain_rate: float = 0.0  # zero for a model that has no pretraining
    halve_on_plateau: bool = False
    decay_after: int | None = None  # after this many epochs, the rate drops once
    decay_factor: float = 0.3
    frozen_epochs: int = 0  # the second parameter group does not train for this many epochs

    def rates(self, losses: Sequence[float]) -> tuple[float, float]:
        """Both parameter groups' learning rates for the epoch after those with these losses.

        They follow from the losses alone, so a resumed run needs no scheduler's state.
        """
        rate = self.learning_rate
        if self.halve_on_plateau:
            rate = _after_plateaus(rate, losses)
        if len(losses) < self.warmup_epochs:
            rate /= 4
        if self.decay_after is not None and len(losses) >= self.decay_after:
            rate *= self.decay_factor
        return rate, 0.0 if len(losses) < self.frozen_epochs else rate / 10


def _after_plateaus(rate: float, losses: Sequence[float]) -> float:
    optimizer = torch.optim.SGD([torch.zeros(())], rate)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)
    for loss in losses:
        scheduler.step(loss)
    return float(optimizer.param_groups[0]["lr"])


class Output(NamedTuple):
    """What every model returns, in training and in evaluation.

    Attributes:
        stages: Each stage's logits as (batch, classes, frames), zero in the padding.
        lengths: The videos' frame counts as (batch,), if the model was given them.
        boundaries: Logits that a frame is a boundary, as (batch, 1, frames), from ASRF and BCN.
        inputs: The features, for a model whose loss or decoding reads them.
        details: For each video, whatever else the model's own loss and decoding need.
    """

    stages: list[Tensor]
    lengths: Tensor | None = None
    boundaries: tuple[Tensor, ...] = ()
    inputs: Tensor | None = None
    details: tuple[Any, ...] = ()

    @property
    def logits(self) -> Tensor:
        """The last stage's logits."""
        return self.stages[-1]

    def alone(self, video: int, length: int) -> "Output":
        """One video without its padding, as a batch of one."""
        own = (slice(video, video + 1), slice(None), slice(length))
        return Output(
            [logits[own] for logits in self.stages],
            None,
            tuple(logits[own] for logits in self.boundaries),
            None if self.inputs is None else self.inputs[own],
            self.details[video : video + 1],
        )


class TrainingVideos(NamedTuple):
    """What a model gets for pretraining."""

    features: Callable[[int], Tensor]  # gives a video's (1, channels, frames) on the device
    labels: list[Tensor]
    background: list[int]


class Segmenter(nn.Module):
    """The base of every model. Only `forward` is required; the other methods have defaults.

    `model(x, lengths=None)` takes features as (batch, channels, frames), and each video's frame
    count as (batch,) if the batch is padded. It returns an `Output`.
    """

    # Whether a training step can be recorded in a CUDA graph, which forbids waiting for the GPU.
    capturable = True
    # Whether each class has a track of its own: a sigmoid, and labels as (batch, classes, frames).
    multi_label = False

    def __init_subclass__(cls) -> None:
        # An inherited `run_in_chunks` would repeat the parent's computation, not this class's.
        own = vars(cls).keys()
        if "run_in_chunks" not in own and own & {"forward", "decode", "_decode_video"}:
            cls.run_in_chunks = Segmenter.run_whole  # type: ignore[method-assign]

    def probabilities(self, logits: Tensor) -> Tensor:
        """From logits as (batch, classes, frames)."""
        return logits.sigmoid() if self.multi_label else logits.softmax(1)

    def likeliest(self, logits: Tensor) -> Tensor:
        """One video's labels without post-processing, from logits as (classes, frames)."""
        return (logits > 0).long() if self.multi_label else logits.argmax(0)

    def loss(self, output: Output, labels: Tensor) -> Tensor:
        """The scalar training loss of `output`.

        Args:
            output: What the model returned.
            labels: Class indices as (batch, frames). Frames labelled −100 add no cross-entropy.
        """
        return dk.segmentation_loss(output.stages, labels, lengths=output.lengths)

    def training_loss(self, features: Tensor, labels: Tensor, lengths: Tensor | None) -> Tensor:
        """One batch's loss. Override it if the forward pass itself needs the labels."""
        return self.loss(self(features, lengths), labels)

    def fit_loss_weights(self, videos: Sequence[Tensor]) -> None:
        """Sets any class weights and priors. Call it once before training.

        Args:
            videos: The class indices of each training video as (frames,), or with `multi_label`
                0 and 1 as (classes, frames). An unknown label is −100.
        """

    def parameter_groups(self) -> list[list[Tensor]]:
        """The trained parameters, in one group for each of the recipe's learning rates."""
        return [[parameter for parameter in self.parameters() if parameter.requires_grad]]

    def pretrain(
        self, videos: TrainingVideos, recipe: Recipe, random: np.random.Generator
    ) -> Iterator[float]:
        """Trains part of the model before the first epoch, and yields each epoch's loss."""
        yield from ()

    @torch.no_grad()
    def decode(self, output: Output) -> Tensor:
        """Class indices as (batch, frames), after any post-processing. The padding holds −100.

        With `multi_label`, the result is 0 and 1 as (batch, classes, frames).
        """
        videos, classes, frames = output.logits.shape
        if videos == 1 and output.lengths is None and frames > 0:
            return self._decode_video(output)[None]
        shape = (videos, classes, frames) if self.multi_label else (videos, frames)
        labels = output.logits.new_full(shape, IGNORED_LABEL, dtype=torch.long)
        lengths = [frames] * videos if output.lengths is None else output.lengths.tolist()
        for video, length in enumerate(lengths):
            if length > 0:
                labels[video, ..., :length] = self._decode_video(output.alone(video, length))
        return labels

    def _decode_video(self, output: Output) -> Tensor:
        """One video's classes. An export traces this, so it must not branch on the length."""
        return self.likeliest(output.logits[0])

    def use_onnx_forms(self) -> None:
        """Replaces the steps that torch cannot trace. An export calls it on a copy of the model."""

    def run_whole(self, x: FrameSource) -> tuple[FrameSource, Tensor]:
        """One video's last logits and decoded classes. Call it without gradients."""
        output = self(x.read(0, x.frames))
        return FrameSource.of(output.logits), self.decode(output)[0]

    def run_in_chunks(self, x: FrameSource) -> tuple[FrameSource, Tensor]:
        """As `run_whole`, in memory that does not grow with the video, if the model can."""
        return self.run_whole(x)

    def stream(self) -> dk.CausalStream:
        """The model as a stream that takes frames as they arrive."""
        raise DassError("this model sees later frames, so it cannot stream; train with --causal")
