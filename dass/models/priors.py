"""Decoding with what the training labels show: which class follows which, and for how long."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dass.models.viterbi import segment_path
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL

# Neighbouring frames are highly correlated, so the network's log-probabilities are scaled down
# until a segment of median length carries the evidence of this many independent frames.
_OBSERVATIONS = 10
_CELLS_IN_A_SEGMENT = 4
_MIN_SEGMENTS = 4
_UNSEEN_COUNT = 0.1
_MIN_SPREAD, _BRIEF_SPREAD = 0.2, 0.4
# The log-probability that a class follows itself, which lets an action last any length.
_LOG_REPEAT = -3.0
_MAX_PIECES_IN_A_SEGMENT = 256
# The share of the evidence that is discounted if every segment lies between unknown frames.
_DOUBT = 0.6


def typical_length(videos: Iterable[Tensor]) -> float:
    """The median of the labelled segments' lengths."""
    lengths = torch.cat([runs_of(labels)[1] for labels in videos])
    return float(lengths.median()) if len(lengths) else 0.0


def runs_of(labels: Tensor) -> tuple[Tensor, Tensor]:
    classes, lengths = labels.cpu().unique_consecutive(return_counts=True)
    return classes[classes != IGNORED_LABEL], lengths[classes != IGNORED_LABEL]


class SegmentPriors(nn.Module):
    """A semi-Markov model with log-normal lengths. Until it is fitted, it changes nothing."""

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        # The last row is for a video's start, and the last column for its end.
        self.log_transitions = nn.Buffer(torch.zeros(n_classes + 1, n_classes + 1))
        self.log_length = nn.Buffer(torch.zeros(n_classes))
        self.log_length_spread = nn.Buffer(torch.ones(n_classes))
        self.typical_length = nn.Buffer(torch.zeros(()))
        # A factor on the evidence of a frame, by the class that the network finds likeliest there.
        self.frame_weights = nn.Buffer(torch.ones(n_classes))
        self.register_load_state_dict_pre_hook(_add_frame_weights)

    @property
    def is_fitted(self) -> bool:
        return bool(self.typical_length > 0)

    def fit(self, videos: Sequence[Tensor]) -> None:
        edge, runs = len(self.log_length), [runs_of(labels) for labels in videos]
        counts = torch.full((edge + 1, edge + 1), _UNSEEN_COUNT)
        borders = 0
        for labels in videos:
            order = nn.functional.pad(labels.cpu().unique_consecutive(), (1, 1), value=edge)
            pairs = order.unfold(0, 2, 1)
            # What lies on either side of unknown frames need not follow each other.
            before, after = pairs[(pairs != IGNORED_LABEL).all(1)].T
            counts.index_put_((before, after), torch.ones(()), accumulate=True)
            borders += int((pairs[1:-1] == IGNORED_LABEL).sum())
        self.log_transitions.copy_((counts / counts.sum(1, keepdim=True)).log())

        classes, lengths = (torch.cat(parts) for parts in zip(*runs, strict=True))
        if len(lengths) == 0:
            return
        logs = lengths.double().log()

        def class_means(values: Tensor, overall: Tensor) -> Tensor:
            """Adds one segment with the overall mean to each class, to steady rare classes."""
            totals = classes.bincount(values, edge) + overall
            return totals / (classes.bincount(minlength=edge) + 1)

        means = class_means(logs, logs.mean())
        variances = class_means((logs - means[classes]).square(), logs.var(correction=0))
        self.log_length.copy_(means)
        self.typical_length.fill_(typical_length(videos))
        # A brief action has few frames to show itself in, so each of them counts for more. It is
        # also let off for its length, which a few frames more or less change by a large factor.
        self.frame_weights.copy_((self.typical_length / means.exp()).clamp(min=1))
        least = (_BRIEF_SPREAD * self.frame_weights.log()).clamp(min=_MIN_SPREAD)
        self.log_length_spread.copy_(variances.sqrt().maximum(least.to(variances)))
        # A network that saw segments without their neighbours is surer than it should be.
        self.frame_weights.mul_(1 - _DOUBT * borders / (2 * len(lengths)))

    def decode(self, logits: Iterable[Tensor], likeliest: Tensor) -> Tensor:
        """The best labelling of a video. `logits` is (classes, frames) in consecutive parts, and
        `likeliest` their argmax."""
        # Without this bound, the priors would outweigh the network in a very short clip.
        typical = min(float(self.typical_length), len(likeliest) / _MIN_SEGMENTS)
        cuts = _cuts(likeliest.cpu().numpy(), max(1, int(typical / _CELLS_IN_A_SEGMENT)))
        sizes = torch.from_numpy(np.diff(cuts))
        pieces, done = torch.arange(len(sizes)).repeat_interleave(sizes), 0
        evidence = torch.zeros(len(sizes), len(self.log_length))
        for part in logits:
            weights = self.frame_weights[likeliest[done : done + part.shape[1]]]
            rows = (part.float().log_softmax(0) * weights.float()).T.cpu()
            evidence.index_add_(0, pieces[done : done + len(rows)], rows)
            done += len(rows)
        classes = self.best_classes(cuts, evidence.mul_(_OBSERVATIONS / typical).numpy())
        return torch.from_numpy(classes)[pieces].to(likeliest.device)

    def for_onnx(self) -> "SegmentPriors":
        return OnnxPriors(self) if self.is_fitted else self

    def tables(self) -> tuple[NDArray[np.float64], ...]:
        """The scores of each class coming first, last and after each other. Then its mean log
        length, and the factor on a distance from that, both as (classes, 1)."""
        transitions, mean, spread = (
            buffer.cpu().double().numpy().copy()
            for buffer in (self.log_transitions, self.log_length, self.log_length_spread)
        )
        first, last, between = transitions[-1, :-1], transitions[:-1, -1], transitions[:-1, :-1]
        np.fill_diagonal(between, np.maximum(between.diagonal(), _LOG_REPEAT))
        return first, last, between, mean[:, None], 0.5**0.5 / spread[:, None]

    def best_classes(
        self, cuts: NDArray[np.int64], evidence: NDArray[np.float32]
    ) -> NDArray[np.int64]:
        """The Viterbi path over the pieces between `cuts`. `evidence` is (pieces, classes)."""
        return segment_path(cuts, evidence, self.tables(), _MAX_PIECES_IN_A_SEGMENT)


class TrackPriors(nn.Module):
    """For classes that may overlap: each has priors of its own, for being absent and present."""

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        self.tracks: Any = nn.ModuleList(SegmentPriors(2) for _ in range(n_classes))

    @property
    def is_fitted(self) -> bool:
        return any(own.is_fitted for own in self.tracks)

    def fit(self, videos: Sequence[Tensor]) -> None:
        for index, own in enumerate(self.tracks):
            own.fit([labels[index].long() for labels in videos])

    def decode(self, logits: Iterable[Tensor], likeliest: Tensor) -> Tensor:
        whole = torch.cat(list(logits), 1)
        return torch.stack(
            [
                own.decode([nn.functional.pad(whole[k : k + 1], (0, 0, 1, 0))], likeliest[k])
                if own.is_fitted
                else likeliest[k]
                for k, own in enumerate(self.tracks)
            ]
        )

    def for_onnx(self) -> "TrackPriors":
        exported = TrackPriors(0)
        exported.tracks.extend(own.for_onnx() for own in self.tracks)
        return exported


def _add_frame_weights(priors: SegmentPriors, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Priors that were stored before format version 7 weigh all frames alike."""
    if f"{prefix}typical_length" in state:
        state.setdefault(f"{prefix}frame_weights", torch.ones_like(priors.frame_weights))


class OnnxPriors(SegmentPriors):
    """Fitted priors for an export, whose `decode` is the one in `onnx_forms`."""

    def __init__(self, fitted: SegmentPriors) -> None:
        super().__init__(len(fitted.log_length))
        ring = np.full((len(fitted.log_length), _MAX_PIECES_IN_A_SEGMENT), -np.inf)
        self.constants = [torch.tensor(own) for own in (*fitted.tables(), ring)]
        self.typical_length = nn.Buffer(fitted.typical_length.double())
        self.frame_weights = nn.Buffer(fitted.frame_weights.clone())

    @property
    def is_fitted(self) -> bool:
        return True

    def decode(self, logits: Iterable[Tensor], likeliest: Tensor) -> Tensor:
        from dass.models.onnx_forms import call

        (whole,), frames = logits, likeliest.shape[0]
        longest = torch.scalar_tensor(frames, dtype=torch.float64) / _MIN_SEGMENTS
        typical = self.typical_length.minimum(longest)
        cell = (typical / _CELLS_IN_A_SEGMENT).long().clamp(min=1)
        evidence = whole.log_softmax(0) * self.frame_weights[likeliest]
        running = evidence.T.double().cumsum(0) * (_OBSERVATIONS / typical)
        return call("decode", (likeliest, cell, running, *self.constants), torch.long, frames)


def _cuts(likeliest: NDArray[np.int64], cell: int) -> NDArray[np.int64]:
    """Where a segment may start or end: on a grid, and at each cell's first and last change."""
    changes = np.flatnonzero(np.diff(likeliest)) + 1
    is_new_cell = np.diff(changes // cell, prepend=-1, append=-1) != 0
    outer = changes[is_new_cell[:-1] | is_new_cell[1:]]
    return np.unique(np.concatenate([np.arange(0, len(likeliest), cell), outer, [len(likeliest)]]))
