"""Trains a segmentation model, an epoch at a time."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from dass.data.partial_labels import open_sets
from dass.devices import explaining_memory, seeded
from dass.errors import DassError
from dass.inference.evaluation import background_of, compare
from dass.inference.inputs import Normalization, as_normalization, measure_channels
from dass.inference.predictor import Predictor
from dass.models.partial_loss import PartialLoss, as_mask, check_takes_partial_labels
from dass.models.segmenter import TrainingVideos
from dass.runs.folder import Checkpoint
from dass.runs.optimizers import FlatAdam, WeightAverage
from dass.runs.processes import ProcessGroup
from dass.runs.record import RunRecord, best_epoch, recipe_for
from dass.runs.trainer import BaseTrainer, check_finite
from dass.training.augmentation import Augmenter
from dass.training.batches import Examples, group_by_length, in_windows
from dass.training.fine_tuning import Start
from dass.training.planning import Videos, checked_model
from dass.training.steps import (
    AccumulatedStep,
    ReplayedStep,
    Step,
    choose_buckets,
)
from dass.training.tracks import TrackLoss, numbered_combinations
from dass_kernels.replay.capture import recorder_for


class Trainer(BaseTrainer):
    def __init__(
        self,
        record: RunRecord,
        videos: Videos,
        group: ProcessGroup,
        graphs: bool = True,
        start: Start | None = None,
    ) -> None:
        self.record, self.config, self.recipe = record, record.config, recipe_for(record.config)
        super().__init__(self.recipe.epochs)
        self.group, self.device = group, group.device
        self.videos = [video.every(self.recipe.subsample) for video in videos.train]
        self.selection_videos = videos.selection_videos
        self.scores: list[dict[str, float]] = []
        self.chosen: dict[str, Tensor] = {}
        self.running: list[int] = []  # the videos of the current step
        self._seed(epoch=0)
        self.model = checked_model(record, videos, self.device)
        if start:
            start.copy_into(self.model, record)
        self.graphs = graphs and self.model.capturable
        self.sets = open_sets(record.classes, record.labelled or {})
        self.loss: PartialLoss | TrackLoss | None = None
        self.label_count = len(record.classes) + len(self.sets)
        if self.sets:
            check_takes_partial_labels(self.config.model)
            self.loss = PartialLoss(as_mask(self.sets, record.classes)).to(self.device)
        else:
            self.model.fit_loss_weights([torch.from_numpy(video.labels.T) for video in self.videos])
        self.videos = in_windows(self.videos, self.recipe.max_frames)
        if self.config.multi_label:
            self.videos, table = numbered_combinations(self.videos)
            self.loss, self.label_count = (
                TrackLoss(table, self.model.loss).to(self.device),
                len(table),
            )
        self.names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        self.optimizer = FlatAdam(
            self.model.parameter_groups(),
            self.recipe.learning_rate,
            self.recipe.weight_decay,
            self.recipe.max_gradient_norm,
        )
        # DDP and pretraining each need the parameters' own gradients.
        if group.size == 1 and not self.recipe.pretrain_rate:
            self.optimizer.flatten_stacks(self.model)
        self.weights = [own.weights for own in self.optimizer.groups]
        self.average = WeightAverage(self.weights) if self.recipe.average else None
        # The average, unless the optimiser's own step updates and restores it.
        self.separate_average = self.average
        if self.average and self.optimizer.take_over(self.average):
            self.separate_average = None
        self.normalization: Normalization = {}
        if self.recipe.standardize:
            inherited = start.normalization if start else {}
            self.normalization = inherited or as_normalization(measure_channels(self.videos))

    def steps_in(self, epochs: int) -> int:
        return epochs * math.ceil(len(self.videos) / self.record.videos_per_step)

    def _seed(self, epoch: int) -> np.random.Generator:
        # Processes start from the same weights, and then each has its own dropout.
        return seeded([self.config.seed, epoch], self.device, self.group.rank if epoch else 0)

    def prepare(self) -> None:
        augments = bool(
            self.recipe.swap or self.recipe.warp or self.recipe.class_noise or self.recipe.crop
        )
        with self.explaining_memory():
            self.examples = Examples(
                self.videos, self.record.channels, self.normalization, self.device, augments
            )
            self.augmenter = (
                Augmenter(self.examples, self.label_count, self.recipe) if augments else None
            )
            self._make_step()

    def explaining_memory(self) -> AbstractContextManager[None]:
        """Names the longest video of the step that is running, or else of all."""

        def work() -> str:
            indices = self.running or range(len(self.videos))
            video = max((self.videos[index] for index in indices), key=lambda v: len(v.labels))
            return f"{video.path}: training on its {len(video.labels):,} frames"

        remedy = f"pass --subsample {2 * self.recipe.subsample} or more, or a lower --max-frames"
        if self.recipe.batch_size > 1:
            remedy = f"lower --batch-size and raise --accumulate, or {remedy}"
        return explaining_memory(work, remedy)

    def _make_step(self) -> None:
        """A CUDA graph holds the learning rates, so this is called whenever they change."""
        self.rates = self.recipe.rates(self.losses)
        self.optimizer.set_rates(self.rates)
        dtype = getattr(torch, self.config.precision)
        step = Step(self.model.train(), self.optimizer, dtype, self.loss)
        self.step: Step | ReplayedStep | AccumulatedStep = step
        if self.record.videos_per_step > self.recipe.batch_size:
            self.step = AccumulatedStep(step, self.record.channels, self.group)
        elif self.graphs and (recorder := recorder_for(self.device)):
            lengths = [len(video.labels) for video in self.videos]
            buckets = choose_buckets(
                lengths + ([self.augmenter.max_frames] if self.augmenter else [])
            )
            videos = min(self.recipe.batch_size, len(self.videos))
            self.step = ReplayedStep(step, videos, self.record.channels, buckets, recorder)

    def pretrain(self, on_epoch: Callable[[int, int], None]) -> None:
        """Does nothing if the recipe has no pretraining, or the run is resumed."""
        if not self.recipe.pretrain_epochs or self.losses:
            return
        videos = TrainingVideos(
            lambda index: self.examples[index].features[None].to(self.device),
            [torch.from_numpy(video.labels) for video in self.videos],
            [self.record.classes.index(name) for name in background_of(self.record)],
        )
        for epoch, loss in enumerate(self.model.pretrain(videos, self.recipe, self._seed(0)), 1):
            if not math.isfinite(loss):
                raise DassError(
                    f"{self.videos[0].path.parent}: the loss became {loss} in pretraining epoch "
                    f"{epoch}; try --standardize"
                )
            on_epoch(epoch, self.recipe.pretrain_epochs)
        if self.group.size > 1:
            # Each process pretrained alone. Wrapping the model anew copies the main one's weights.
            self._make_step()

    def run_epoch(self, after_step: Callable[[], None]) -> None:
        if self.recipe.rates(self.losses) != self.rates:
            self._make_step()
        self.model.train()
        epoch, augmenter = len(self.losses) + 1, self.augmenter
        examples = augmenter.epoch([self.config.seed, epoch]) if augmenter else self.examples
        count, per_step = len(self.videos), self.record.videos_per_step
        steps = group_by_length(count, examples.length, per_step, self._seed(epoch))
        batches, losses = [], []
        for number, videos in enumerate(steps):
            own, size = videos[self.group.rank :: self.group.size], self.recipe.batch_size
            parts = [own[first : first + size] for first in range(0, len(own), size)]
            self.running = own
            batches += [(number, part) for part in parts]
            if isinstance(self.step, AccumulatedStep):
                losses += self.step(examples, parts, len(videos))
            else:
                losses.append(self.step([examples[index] for index in videos]))
            if self.separate_average:
                self.separate_average.add(self.steps_in(epoch - 1) + number + 1)
            after_step()
        self.running = []
        # Read once an epoch, because reading waits for the GPU.
        values = torch.stack(losses).tolist() if losses else []
        own_results = [(*batch, value) for batch, value in zip(batches, values, strict=True)]
        results = sorted(result for part in self.group.gather(own_results) for result in part)
        self._check_finite(results, epoch)
        self.losses.append(sum(loss * len(batch) for _, batch, loss in results) / len(self.videos))
        if self.selection_videos:
            self._score_epoch()

    def _check_finite(self, results: list[tuple[int, list[int], float]], epoch: int) -> None:
        def paths(batch: list[int]) -> str:
            return ", ".join(str(self.videos[index].path) for index in batch)

        for _, batch, loss in results:
            if not math.isfinite(loss):
                raise DassError(
                    f"{paths(batch)}: the loss became {loss} in epoch {epoch}; try a lower "
                    "--learning-rate, or --standardize if it is off"
                )
        last = [index for step, batch, _ in results if step == results[-1][0] for index in batch]
        check_finite(self.weights, f"in epoch {epoch}", f"{paths(last)}: ")

    def _score_epoch(self) -> None:
        epoch = len(self.losses)
        predictor = Predictor(self.model, self.record, self.normalization, epoch, epoch)
        with self._predicting():
            scores = compare(predictor, self.selection_videos, self.record.classes).scores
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
            **super().curves(epoch),
            "train/learning_rate": self.recipe.rates(self.losses[: epoch - 1])[0],
            **{f"{self.config.choose_epoch}/{name}": value for name, value in scores.items()},
        }

    def finished(self) -> Predictor:
        """Replaces the last step's weights by the chosen or averaged ones, to predict with."""
        self.model.load_state_dict(self.chosen or self._predicting_weights())
        epochs = len(self.losses)
        epoch = best_epoch(self.scores) or epochs
        return Predictor(self.model, self.record, self.normalization, epochs, epoch)

    def snapshot(self) -> Callable[[], None]:
        # Copying the flat buffers is much quicker than making a checkpoint after each epoch.
        undo = [part.snapshot() for part in (self.optimizer, self.separate_average) if part]
        history = list(self.losses), list(self.scores), self.chosen

        def roll_back() -> None:
            for function in undo:
                function()
            self.losses, self.scores, self.chosen = history

        return roll_back

    def checkpoint(self) -> Checkpoint:
        weights, moments = self.model.state_dict(), self.optimizer.state(self.names)
        average = self._predicting_weights() if self.average else {}
        return Checkpoint(
            self.losses, weights, moments, self.normalization, self.chosen, self.scores, average
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        self.model.load_state_dict(checkpoint.model)
        if self.average:
            with self.average.in_the_model():
                self.model.load_state_dict(checkpoint.average)
        self.optimizer.restore(checkpoint.optimizer, self.names)
        self.losses, self.normalization = checkpoint.losses, checkpoint.normalization
        self.scores, self.chosen = checkpoint.scores, checkpoint.chosen
