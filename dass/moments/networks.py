"""2D-TAN and S-2D-TAN, and the record of a run from which they are built.

Outside the convolutions, maps stay packed as (batch, candidates, width).
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

import dass_kernels as dk
from dass.data.origins import Extraction
from dass.metrics.spans import Spans
from dass.moments.config import BINS, DETECTOR, Config, Source
from dass.moments.masked import MapPlan, MaskedConvolutions
from dass.moments.text import Pinned, SentenceEncoder, WordEncoder
from dass.runs.folder import BaseRecord
from dass.runs.record import same_videos

# The classifier trains on the candidates that have at least this IoU with a true span.
_CLASSIFIED_IOU = 0.5


class SpanFeatures(nn.Module):
    """Computes a feature vector for each candidate span, independently of the text."""

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        self.config = config
        self.spans = nn.Buffer(
            dk.candidate_spans(config.chosen_clips, config.dense), persistent=False
        )
        # Each candidate's start and end, as fractions of a video.
        self.shares: Spans = self.spans.numpy() / config.chosen_clips
        self.entrance = nn.Linear(channels, config.width)
        self.mixing = nn.Linear(config.width, config.width)
        self.position = nn.Linear(4, config.width, bias=False) if config.positions else None
        self.convolutions = nn.ModuleList()
        if config.span_features == "conv":
            growth = self.spans.diff().unique().diff().tolist()
            doubled = [step > before for before, step in zip([1, *growth], growth, strict=False)]
            shapes = [(1, 1), *((3, 2) if each else (2, 1) for each in doubled)]
            self.convolutions.extend(nn.Conv1d(config.width, config.width, *s) for s in shapes)

    def clips(self, bins: Tensor) -> Tensor:
        """From (batch, 256, channels) to (batch, clips, width)."""
        if self.config.unit_scale:
            bins = bins * math.sqrt(bins.shape[2])
        bins = functional.dropout(bins, self.config.dropout, self.training)
        x: Tensor = self.entrance(bins).relu()
        return x.view(len(x), self.config.chosen_clips, BINS // self.config.chosen_clips, -1).mean(
            2
        )

    def pooled(self, clips: Tensor) -> Tensor:
        if not self.convolutions:
            return dk.span_max_pool(clips.mT, self.config.dense).mT
        x = clips.mT
        return torch.cat([(x := convolution(x)).mT for convolution in self.convolutions], 1)

    def mixed(self, pooled: Tensor) -> Tensor:
        y: Tensor = self.mixing(pooled)
        if self.position is not None:
            angles = math.pi * self.spans.to(y.dtype) / self.config.chosen_clips
            y = y + self.position(torch.cat([angles.cos(), angles.sin()], 1))
        return y


class _Scorer(nn.Module):
    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        self.config, self.video = config, SpanFeatures(config, channels)
        self.context = MaskedConvolutions(
            config.width, config.kernel, config.layers, config.unit_scale
        )
        self.exit = nn.Linear(config.width, 1)

    def _plan(self, spans: Tensor, stride: int = 1) -> MapPlan:
        cells = spans // stride - torch.tensor([0, 1])
        return MapPlan(
            cells, self.config.chosen_clips // stride, self.config.kernel, self.config.layers
        )

    def _logits(self, fused: Tensor, plan: MapPlan) -> Tensor:
        x = functional.normalize(fused, dim=2)
        x = x * math.sqrt(self.config.width) if self.config.unit_scale else x
        logits: Tensor = self.exit(self.context(x, plan))
        return logits[..., 0]

    def span_loss(self, logits: Tensor, overlaps: Tensor) -> Tensor:
        targets = (overlaps - self.config.low) / (self.config.high - self.config.low)
        return functional.binary_cross_entropy_with_logits(logits, targets.clamp(0, 1))


class Grounder(_Scorer):
    """2D-TAN. The module `text` encodes a list of sentences as one vector each."""

    def __init__(self, config: Config, channels: int, text: nn.Module) -> None:
        super().__init__(config, channels)
        self.text, self.plan = text, self._plan(self.video.spans)

    def candidates(self, bins: Tensor) -> Tensor:
        return self.video.mixed(self.video.pooled(self.video.clips(bins)))

    def forward(self, candidates: Tensor, sentences: Tensor) -> Tensor:
        """Returns (sentences, candidates) logits. `candidates` has one row, or one per sentence."""
        return self._logits(candidates * sentences[:, None], self.plan)


class Detector(_Scorer):
    """S-2D-TAN, which has a compact map for each stride. All maps share their convolutions."""

    def __init__(self, config: Config, channels: int, classes: int) -> None:
        super().__init__(config, channels)
        spans = self.video.spans
        doublings = (spans.diff()[:, 0] / config.dense).log2().ceil().clamp(min=0).long()
        self.counts: list[int] = doublings.bincount().tolist()
        self.plans = nn.ModuleList(
            self._plan(own, 2**power) for power, own in enumerate(spans.split(self.counts))
        )
        self.by_maximum = nn.Linear(config.width, classes)
        self.by_mean = nn.Linear(config.width, classes, bias=False)

    def forward(self, bins: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the proposal logits (B, candidates) and class logits (B, candidates, classes)."""
        clips = self.video.clips(bins)
        pooled = self.video.pooled(clips)
        maps: Any = zip(self.video.mixed(pooled).split(self.counts, 1), self.plans, strict=True)
        proposals = torch.cat([self._logits(*each) for each in maps], 1)
        sums = functional.pad(self.by_mean(clips).cumsum(1), (0, 0, 1, 0))
        starts, ends = self.video.spans.T
        lengths = (ends - starts)[:, None]
        means = (sums.index_select(1, ends) - sums.index_select(1, starts)) / lengths
        return proposals, self.by_maximum(pooled) + means

    def loss(self, bins: Tensor, overlaps: Tensor, labels: Tensor) -> Tensor:
        """`overlaps` is each candidate's best IoU with a true span, and `labels` its class."""
        proposals, classes = self(bins)
        weights = (overlaps >= _CLASSIFIED_IOU) / self.video.spans.diff()[:, 0] ** 2
        entropy = functional.cross_entropy(classes.mT, labels, reduction="none")
        # About l² candidates match a span of l clips, so these weights make all spans count alike.
        class_loss = (entropy * weights).sum() / weights.sum().clamp(min=1e-9)
        return self.span_loss(proposals, overlaps) + 0.1 * class_loss


@dataclass(frozen=True)
class Record(BaseRecord):
    TASK, LENGTH = "moments", "epochs"

    config: Config
    source: Source
    channels: int
    training_videos: dict[str, str]  # a digest of each video's features, by name
    training_spans: str  # a digest of all their sentences or actions
    classes: list[str]  # S-2D-TAN's classes
    vocabulary: list[str]  # the words that 2D-TAN's LSTM knows
    text_encoder: Pinned | None
    fps: float | None
    columns: list[str] | None
    extraction: Extraction | None

    def changed_data(self, stored: Self) -> list[str]:
        is_same = same_videos(self.training_videos, stored.training_videos)
        return [n for n in super().changed_data(stored) if n != "training_videos" or not is_same]


def build_network(record: Record, encoder: SentenceEncoder | None = None) -> Grounder | Detector:
    """Pass `encoder` if the record's sentence encoder is loaded already."""
    config, pinned = record.config, record.text_encoder
    if config.model == DETECTOR:
        return Detector(config, record.channels, len(record.classes))
    if pinned:
        text = encoder or SentenceEncoder(pinned.name, config.width, pinned)
        return Grounder(config, record.channels, text)
    return Grounder(config, record.channels, WordEncoder(config, record.vocabulary))
