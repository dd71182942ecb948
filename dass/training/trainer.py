"""A model and its optimiser, an epoch at a time."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from dass.data.dataset import Video
from dass.errors import DassError
from dass.models import Segmenter
from dass.models.bcn import BCN
from dass.training.batches import Example, Examples, Normalization, measure_normalization
from dass.training.buckets import choose_buckets
from dass.training.predictor import build_model, restore_weights
from dass.training.pretraining import OnEpoch, pretrain_barriers
from dass.training.recipes import recipe_for, resolve_config
from dass.training.run_folder import Checkpoint, RunFolder, RunRecord
from dass.training.steps import CudaRecorder, Recorder, ReplayedStep, Step


class Trainer:
    """Draws from torch's generators; the caller forks them."""

    def __init__(self, record: RunRecord, videos: Sequence[Video], device: torch.device) -> None:
        self.record, self.config, self.videos, self.device = record, record.config, videos, device
        self.recipe = recipe_for(self.config)
        self.losses: list[float] = []
        self._seed(epoch=0)
        self.model = _checked_model(record, device)
        self.model.fit_loss_weights([torch.from_numpy(video.labels) for video in videos])
        self.optimizer = torch.optim.Adam(
            [{"params": group} for group in _parameter_groups(self.model)],
            weight_decay=self.recipe.weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )
        self.normalization: Normalization = (
            measure_normalization(videos) if self.config.standardize else {}
        )

    def _seed(self, epoch: int) -> np.random.Generator:
        """Each epoch's randomness follows from (seed, epoch), so stopping cannot change it."""
        random = np.random.default_rng([self.config.seed, epoch])
        seed = int(random.integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        return random

    def prepare(self, graphs: bool) -> None:
        """Call after any `restore`, and before the first epoch."""
        self.examples = Examples(self.videos, self.record.channels, self.normalization, self.device)
        self.graphs = graphs
        self._make_step()

    def _make_step(self) -> None:
        """A graph holds the learning rates, so each change of them records anew."""
        self.rates = self.recipe.rates(self.losses)
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=False):
            group["lr"] = rate
            for parameter in group["params"]:
                parameter.requires_grad_(rate > 0)
        step = Step(self.model.train(), self.optimizer, getattr(torch, self.config.precision))
        self.step: Callable[[Sequence[Example]], Tensor] = step
        if self.graphs and (recorder := recorder_for(self.device)):
            buckets = choose_buckets(len(video.labels) for video in self.videos)
            videos = min(self.config.batch_size, len(self.videos))
            self.step = ReplayedStep(step, videos, self.record.channels, buckets, recorder)

    def pretrain(self, background: Collection[int], on_epoch: OnEpoch) -> None:
        if isinstance(self.model, BCN) and not self.losses:
            random = self._seed(epoch=0)
            pretrain_barriers(self.model, self.examples, background, self.recipe, random, on_epoch)

    def run_epoch(self, after_step: Callable[[], None]) -> None:
        if self.recipe.rates(self.losses) != self.rates:
            self._make_step()
        epoch, size = len(self.losses) + 1, self.config.batch_size
        order = self._seed(epoch).permutation(len(self.videos)).tolist()
        batches = [order[first : first + size] for first in range(0, len(order), size)]
        losses = []
        for batch in batches:
            losses.append(self.step([self.examples[index] for index in batch]))
            after_step()
        # Read once an epoch, because reading waits for the GPU.
        total = 0.0
        for batch, loss in zip(batches, torch.stack(losses).tolist(), strict=True):
            if not math.isfinite(loss):
                paths = ", ".join(str(self.videos[index].path) for index in batch)
                raise DassError(
                    f"{paths}: the loss became {loss} in epoch {epoch}; try --standardize or a "
                    "lower --learning-rate"
                )
            total += loss * len(batch)
        self.losses.append(total / len(order))

    def checkpoint(self) -> Checkpoint:
        moments = {
            f"{name}/{key}": value
            for name, parameter in self.model.named_parameters()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }
        return Checkpoint(self.losses, self.model.state_dict(), moments, self.normalization)

    def restore(self, folder: RunFolder) -> None:
        _check_same_run(folder, self.record)
        checkpoint = folder.read_checkpoint()
        if len(checkpoint.losses) > self.recipe.epochs:
            raise DassError(
                f"{folder.path}: has {len(checkpoint.losses)} epochs already, more than the "
                f"{self.recipe.epochs} asked for"
            )
        restore_weights(self.model, checkpoint, folder)
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        ordered = [p for group in self.optimizer.param_groups for p in group["params"]]
        position = {names[parameter]: index for index, parameter in enumerate(ordered)}
        state: dict[int, dict[str, Tensor]] = {}
        for path, value in checkpoint.optimizer.items():
            name, _, key = path.partition("/")
            state.setdefault(position[name], {})[key] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.losses, self.normalization = checkpoint.losses, checkpoint.normalization


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder() if device.type == "cuda" else None


def _parameter_groups(model: Segmenter) -> list[list[Tensor]]:
    """In the order of `Recipe.rates`."""
    barriers: list[Tensor] = list(model.barriers.parameters()) if isinstance(model, BCN) else []
    apart = set(barriers)
    others: list[Tensor] = [p for p in model.parameters() if p.requires_grad and p not in apart]
    return [others, barriers] if barriers else [others]


def _checked_model(record: RunRecord, device: torch.device) -> Segmenter:
    """Runs one frame, because the ops check their options when they are called."""
    try:
        model = build_model(record).to(device)
        with torch.no_grad():
            model(torch.zeros(1, record.channels, 1, device=device))
    except (ValueError, TypeError) as error:
        raise DassError(f"bad option for {record.config.model}: {error}") from error
    return model


def _check_same_run(folder: RunFolder, record: RunRecord) -> None:
    stored = folder.read_record()
    if stored.imported_from is not None:
        raise DassError(f"{folder.record}: cannot resume imported weights")
    for name, before in dataclasses.asdict(resolve_config(stored.config)).items():
        now = getattr(record.config, name)
        if before != now and name not in ("data", "epochs"):
            raise DassError(f"{folder.record}: cannot resume with {name} {now}; it was {before}")
    for name in ("classes", "channels"):
        if getattr(stored, name) != getattr(record, name):
            raise DassError(f"{folder.record}: cannot resume; the data set's {name} have changed")
    if list(stored.training_videos.items()) != list(record.training_videos.items()):
        raise DassError(f"{folder.record}: cannot resume; the training videos have changed")
