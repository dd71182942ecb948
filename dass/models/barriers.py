"""BCN's two barrier networks, which score each frame as a boundary, and their pretraining."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dass_kernels as dk
from dass.metrics.segments import segments
from dass.models.edtcn import nearest_frames
from dass.models.segmenter import Recipe, TrainingVideos
from dass_kernels.nn import DilatedConv1d, Projection, SingleStageTCN
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL

_WEIGHT_DECAY, _RESIZED_BATCH = 1e-4, 40


class BarrierNetwork(SingleStageTCN):
    """Logits for each frame, from three layers with dilations 4, 8 and 16."""

    def __init__(self, in_channels: int, n_features: int, dropout: float) -> None:
        super().__init__(in_channels, n_features, 1, 5, first_dilation=4, dropout=dropout)

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return 0.01 * super().forward(x, lengths=lengths)


class PostProcessor(nn.Module):
    """Finds barriers in a video that is resized to `cells` frames, and pools between them."""

    POOLINGS = 4

    def __init__(
        self, in_channels: int, n_features: int, cells: int, window: int, upsample: bool
    ) -> None:
        super().__init__()
        self.cells, self.window, self.upsample = cells, window, upsample
        self.barrier_pool = dk.barrier_pool
        self.conv1 = DilatedConv1d(in_channels, n_features)
        self.conv2 = DilatedConv1d(n_features, n_features)
        self.conv3 = Projection(n_features, 1)

    def resize(self, x: Tensor) -> Tensor:
        if self.upsample:
            x = _stretched(x, x.shape[2] * ((self.cells - 1) // x.shape[2] + 1))
        # ONNX's own resizing rounds to other frames than torch's.
        sizes = (torch.full((1,), size) for size in (x.shape[2], self.cells))
        return x.index_select(2, nearest_frames(torch.arange(self.cells), *sizes)[0].to(x.device))

    def forward(self, resized: Tensor) -> Tensor:
        logits: Tensor = self.conv3(self.conv2(self.conv1(resized).relu()).relu())
        return logits

    def pool(self, probabilities: Tensor, scores: Tensor) -> Tensor:
        """Smooths one video's (1, classes, frames) between the barriers that `scores` give."""
        frames = probabilities.shape[2]
        size = torch.sym_max(frames, self.cells)
        pooled = self.smooth(_stretched(probabilities, size), self.barriers_on(size, scores))
        return _stretched(pooled, frames)

    def barriers_on(self, frames: int, scores: Tensor) -> Tensor:
        """Places each selected barrier at the frame of its cell's centre."""
        cells = torch.arange(self.cells, dtype=torch.float64)
        length = torch.scalar_tensor(frames, dtype=torch.float64)
        centres = ((cells + 0.5) * length / self.cells).round()
        places = torch.where(length > self.cells, centres, cells).long().to(scores.device)
        return scores.new_zeros(1, 1, frames).scatter(
            2, places[None, None], select_barriers(scores)
        )

    def smooth(self, probabilities: Tensor, barriers: Tensor) -> Tensor:
        for _ in range(self.POOLINGS):
            probabilities = self.barrier_pool(probabilities, barriers, self.window, 2.0)
        return probabilities


def _stretched(x: Tensor, frames: int) -> Tensor:
    stretched: Tensor = F.interpolate(x, [frames], mode="linear")
    return stretched


def is_peak(scores: Tensor) -> Tensor:
    """Whether each score exceeds both its neighbours. The first and the last never do."""
    padded = F.pad(scores, (1, 1), value=torch.inf)
    return (scores > padded[..., :-2]) & (scores > padded[..., 2:])


def select_barriers(scores: Tensor) -> Tensor:
    """Keeps scores above 0.8 and peaks above 0.3, and zeroes the rest."""
    return torch.where((scores > 0.8) | (is_peak(scores) & (scores > 0.3)), scores, 0)


def barrier_targets(
    labels: Tensor, background: Collection[int], cells: int, share: float
) -> Tensor:
    """The target of each cell: the largest share of it that one boundary's box covers.

    A box is centred on each start and end of an action. Its width is `share` of the action's
    length, and at least one cell. A cell in unknown frames that no box covers gets −1.
    """
    frames = len(labels)
    edges = torch.arange(cells + 1, dtype=torch.float64) / cells
    targets = torch.zeros(cells, dtype=torch.float64)
    for label, start, end in segments(labels.tolist()):
        if label not in background and label != IGNORED_LABEL:
            ends = start / frames, min(end, frames - 1) / frames
            reach = max(1 / cells, share * (ends[1] - ends[0])) / 2
            for centre in ends:
                targets = targets.maximum(
                    cells * edges.clamp(centre - reach, centre + reach).diff()
                )
    is_unknown = labels[((edges[:-1] + edges[1:]) / 2 * frames).long()] == IGNORED_LABEL
    return targets.masked_fill(is_unknown & (targets == 0), -1).float()


def barrier_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy in which the cells that are boundaries weigh as much as all the others."""

    def mean(values: Tensor, where: Tensor) -> Tensor:
        return (values * where).sum() / where.sum().clamp(min=1)

    positive = targets > 0.5
    hits, misses = (scores + 1e-5).log(), (1 - 0.999999 * scores).log()
    return -(mean(hits, positive) + mean(misses, ~positive & (targets >= 0))) / 2


def pretrain_barriers(
    barriers: BarrierNetwork,
    post: PostProcessor | None,
    videos: TrainingVideos,
    box_share: float,
    recipe: Recipe,
    random: np.random.Generator,
) -> Iterator[float]:
    """Teaches both networks where actions start and end. Yields each epoch's summed loss."""
    device = barriers.conv_in.weight.device

    def targets(cells: int | None) -> list[Tensor]:
        return [
            barrier_targets(labels, videos.background, cells or len(labels), box_share).to(device)
            for labels in videos.labels
        ]

    def frame_loss(batch: list[int]) -> Tensor:
        scores = barriers(videos.features(batch[0])).sigmoid()
        return barrier_loss(scores[0, 0], frame_targets[batch[0]])

    def cell_loss(batch: list[int]) -> Tensor:
        assert post is not None
        scores = post(torch.cat([post.resize(videos.features(n)) for n in batch])).sigmoid()
        return barrier_loss(scores[:, 0], torch.stack([cell_targets[n] for n in batch]))

    frame_targets = targets(None)
    learners = [_Learner(barriers, frame_loss, 1)]
    if post is not None:
        cell_targets = targets(post.cells)
        learners.append(_Learner(post, cell_loss, _RESIZED_BATCH))
    for epoch in range(recipe.pretrain_epochs):
        rate = recipe.pretrain_rate * 0.3 ** (3 * epoch // recipe.pretrain_epochs)
        count = len(videos.labels)
        yield sum(own.run_epoch(random.permutation(count).tolist(), rate) for own in learners)


class _Learner:
    def __init__(self, network: nn.Module, loss: Callable[[list[int]], Tensor], size: int) -> None:
        self.network, self.loss, self.batch_size = network, loss, size
        self.optimizer = torch.optim.Adam(
            network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True
        )

    def run_epoch(self, order: list[int], rate: float) -> float:
        """Returns the summed loss. A network that was frozen is frozen again afterwards."""
        trainable = next(self.network.parameters()).requires_grad
        self.network.requires_grad_(True)
        self.optimizer.param_groups[0]["lr"] = rate
        losses = []
        for first in range(0, len(order), self.batch_size):
            loss = self.loss(order[first : first + self.batch_size])
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.detach())
        self.network.requires_grad_(trainable)
        return float(torch.stack(losses).sum())
