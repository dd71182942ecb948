"""A model and its optimiser, an epoch at a time."""

import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from dass.data.partial_labels import as_mask, open_sets
from dass.errors import DassError
from dass.inference.evaluation import score_videos
from dass.inference.predictor import Predictor, restore_weights
from dass.models import Segmenter
from dass.models.bcn import BCN
from dass.models.partial_loss import PartialLoss, check_takes_partial_labels
from dass.runs.folder import Checkpoint, RunFolder, RunRecord, best_epoch
from dass.runs.optimizers import FlatAdam
from dass.runs.processes import ProcessGroup
from dass.training.augmentation import Augmenter
from dass.training.averaging import WeightAverage
from dass.training.batches import (
    Examples,
    Normalization,
    as_normalization,
    group_by_length,
    measure_channels,
)
from dass.training.buckets import choose_buckets
from dass.training.planning import Videos, checked_model
from dass.training.pretraining import OnEpoch, pretrain_barriers
from dass.training.recipes import recipe_for
from dass.training.steps import CudaRecorder, Recorder, ReplayedStep, SharedStep, Step

_ADVICE = "try a lower --learning-rate, or --standardize if it is off"


class Trainer:
    """Draws from torch's generators; the caller forks them."""

    def __init__(self, record: RunRecord, videos: Videos, team: ProcessGroup) -> None:
        self.record, self.config, self.team, self.device = record, record.config, team, team.device
        self.videos = [video.every(self.config.subsample) for video in videos.train]
        self.selection_videos, self.recipe = videos.selection_videos, recipe_for(self.config)
        self.losses: list[float] = []
        self.scores: list[dict[str, float]] = []
        self.chosen: dict[str, Tensor] = {}
        self._seed(epoch=0)
        self.model = checked_model(record, videos, self.device)
        self.sets = open_sets(record.classes, record.labelled or {})
        self.loss: PartialLoss | None = None
        if self.sets:
            check_takes_partial_labels(self.model, self.config.model)
            self.loss = PartialLoss(as_mask(self.sets, record.classes)).to(self.device)
        else:
            self.model.fit_loss_weights([torch.from_numpy(video.labels) for video in self.videos])
        self.names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        self.optimizer = FlatAdam(
            _parameter_groups(self.model), self.recipe.learning_rate, self.recipe.weight_decay
        )
        # DDP and BCN's pretraining each look for the parameters' own gradients.
        if team.size == 1 and not isinstance(self.model, BCN):
            self.optimizer.join_stacks(self.model)
        weights = (group.weights for group in self.optimizer.groups)
        self.average = WeightAverage(weights) if self.recipe.average else None
        self.averages_in_step = self.average and self.optimizer.take_over(self.average)
        self.normalization: Normalization = (
            as_normalization(measure_channels(self.videos)) if self.recipe.standardize else {}
        )

    def _seed(self, epoch: int) -> np.random.Generator:
        """Each epoch's randomness follows from (seed, epoch), so stopping cannot change it."""
        random = np.random.default_rng([self.config.seed, epoch])
        # Processes start from the same weights, and then each drops its own elements.
        seed = int(random.integers(2**63)) + (self.team.rank if epoch else 0)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        return random

    def prepare(self, graphs: bool) -> None:
        """Call after any `restore`, and before the first epoch."""
        augments = bool(self.recipe.swap or self.recipe.warp or self.recipe.class_noise)
        self.examples = Examples(
            self.videos, self.record.channels, self.normalization, self.device, augments
        )
        self.graphs, self.augmenter = graphs, None
        if augments:
            labels = len(self.record.classes) + len(self.sets)
            self.augmenter = Augmenter(self.examples, labels, self.recipe)
        self._make_step()

    def _make_step(self) -> None:
        """A graph holds the learning rates, so each change of them records anew."""
        self.rates = self.recipe.rates(self.losses)
        self.optimizer.set_rates(self.rates)
        dtype = getattr(torch, self.config.precision)
        step = Step(self.model.train(), self.optimizer, dtype, self.loss)
        self.step: Step | ReplayedStep | SharedStep = step
        if self.record.videos_per_step > self.config.batch_size:
            self.step = SharedStep(step, self.record.channels, self.team)
        elif self.graphs and (recorder := recorder_for(self.device)):
            lengths = [len(video.labels) for video in self.videos]
            buckets = choose_buckets(
                lengths + ([self.augmenter.most_frames] if self.augmenter else [])
            )
            videos = min(self.config.batch_size, len(self.videos))
            self.step = ReplayedStep(step, videos, self.record.channels, buckets, recorder)

    def pretrain(self, background: Collection[int], on_epoch: OnEpoch) -> None:
        if isinstance(self.model, BCN) and not self.losses:
            random = self._seed(epoch=0)
            pretrain_barriers(self.model, self.examples, background, self.recipe, random, on_epoch)
            if self.team.size > 1:
                # Each process did that alone. Wrapping the model anew hands out the leader's.
                self._make_step()

    def run_epoch(self, after_step: Callable[[], None]) -> None:
        if self.recipe.rates(self.losses) != self.rates:
            self._make_step()
        self.model.train()
        epoch, augmenter = len(self.losses) + 1, self.augmenter
        examples = augmenter.versions([self.config.seed, epoch]) if augmenter else self.examples
        count, per_step = len(self.videos), self.record.videos_per_step
        groups = group_by_length(count, examples.length, per_step, self._seed(epoch))
        batches, losses = [], []
        for number, group in enumerate(groups):
            own, size = group[self.team.rank :: self.team.size], self.config.batch_size
            parts = [own[first : first + size] for first in range(0, len(own), size)]
            batches += [(number, part) for part in parts]
            if isinstance(self.step, SharedStep):
                losses += self.step(examples, parts, len(group))
            else:
                losses.append(self.step([examples[index] for index in group]))
            if self.average and not self.averages_in_step:
                self.average.add((epoch - 1) * len(groups) + number + 1)
            after_step()
        # Read once an epoch, because reading waits for the GPU.
        values = torch.stack(losses).tolist() if losses else []
        own_results = [(*batch, value) for batch, value in zip(batches, values, strict=True)]
        results = sorted(result for part in self.team.gather(own_results) for result in part)
        self._check_finite(results, epoch)
        self.losses.append(sum(loss * len(batch) for _, batch, loss in results) / len(self.videos))
        if self.selection_videos:
            self._judge()

    def _check_finite(self, results: list[tuple[int, list[int], float]], epoch: int) -> None:
        def paths(batch: list[int]) -> str:
            return ", ".join(str(self.videos[index].path) for index in batch)

        for _, batch, loss in results:
            if not math.isfinite(loss):
                raise DassError(
                    f"{paths(batch)}: the loss became {loss} in epoch {epoch}; {_ADVICE}"
                )
        # The last step's gradient shows in no loss, and must not reach the checkpoint.
        if not all(group.weights.abs().max().isfinite() for group in self.optimizer.groups):
            last = [
                index for number, batch, _ in results if number == results[-1][0] for index in batch
            ]
            raise DassError(f"{paths(last)}: the weights became NaN in epoch {epoch}; {_ADVICE}")

    def _judge(self) -> None:
        epoch = len(self.losses)
        predictor = Predictor(self.model, self.record, self.normalization, epoch, epoch)
        with self._predicting():
            scores = score_videos(predictor, self.selection_videos, self.record.classes).scores
        self.scores.append(scores.headline())
        if best_epoch(self.scores) == epoch:
            self.chosen = self._predicting_weights()

    def _predicting(self) -> AbstractContextManager[None]:
        return self.average.in_the_model() if self.average else nullcontext()

    def _predicting_weights(self) -> dict[str, Tensor]:
        with self._predicting():
            return {name: value.clone() for name, value in self.model.state_dict().items()}

    def curves(self, epoch: int) -> dict[str, float]:
        scores = self.scores[epoch - 1] if self.scores else {}
        return {
            "train/loss": self.losses[epoch - 1],
            "train/learning_rate": self.recipe.rates(self.losses[: epoch - 1])[0],
            **{f"{self.config.choose_epoch}/{name}": value for name, value in scores.items()},
        }

    def finished(self) -> Predictor:
        """With the chosen or averaged weights, which replace the last step's."""
        self.model.load_state_dict(self.chosen or self._predicting_weights())
        epochs = len(self.losses)
        epoch = best_epoch(self.scores) or epochs
        return Predictor(self.model, self.record, self.normalization, epochs, epoch)

    def snapshot(self) -> Callable[[], None]:
        """A function that undoes all training from now on."""
        undo_steps, epochs, chosen = self.optimizer.snapshot(), len(self.losses), self.chosen
        undo_average = self.average.snapshot() if self.average else lambda: None

        def go_back() -> None:
            undo_steps()
            undo_average()
            self.losses, self.scores, self.chosen = (
                self.losses[:epochs],
                self.scores[:epochs],
                chosen,
            )

        return go_back

    def checkpoint(self) -> Checkpoint:
        weights, moments = self.model.state_dict(), self.optimizer.state(self.names)
        average = self._predicting_weights() if self.average else {}
        return Checkpoint(
            self.losses, weights, moments, self.normalization, self.chosen, self.scores, average
        )

    def restore(self, checkpoint: Checkpoint, folder: RunFolder) -> None:
        if len(checkpoint.losses) > self.recipe.epochs:
            raise DassError(
                f"{folder.path}: has {len(checkpoint.losses)} epochs already, more than the "
                f"{self.recipe.epochs} asked for"
            )
        restore_weights(self.model, checkpoint.model, folder)
        if self.average:
            with self.average.in_the_model():
                restore_weights(self.model, checkpoint.average, folder)
        self.optimizer.restore(checkpoint.optimizer, self.names)
        self.losses, self.normalization = checkpoint.losses, checkpoint.normalization
        self.scores, self.chosen = checkpoint.scores, checkpoint.chosen


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder() if device.type == "cuda" else None


def _parameter_groups(model: Segmenter) -> list[list[Tensor]]:
    """In the order of `Recipe.rates`."""
    barriers: list[Tensor] = list(model.barriers.parameters()) if isinstance(model, BCN) else []
    apart = set(barriers)
    others: list[Tensor] = [p for p in model.parameters() if p.requires_grad and p not in apart]
    return [others, barriers] if barriers else [others]
