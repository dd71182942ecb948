"""Starts a run from another's model and weights. Classes are matched by name."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dass.data.classes import NameIndex
from dass.errors import DassError
from dass.inference.inputs import Normalization
from dass.inference.predictor import load
from dass.models.registry import merge_options
from dass.models.segmenter import Segmenter
from dass.runs.config import TEST, TrainConfig
from dass.runs.record import RunRecord, Seen

# The weights only make sense for features that are prepared as they were.
INPUT_SETTINGS = ("model", "subsample", "standardize", "poses", "min_likelihood")


class Start(NamedTuple):
    """What a run takes from the one that it fine-tunes."""

    path: str
    record: RunRecord
    weights: dict[str, Tensor]
    normalization: Normalization

    @staticmethod
    def of(path: str, out: Path) -> "Start":
        if Path(path).resolve() == out.resolve():
            raise DassError(f"{out}: is the run that --init starts from; choose another --out")
        earlier = load(path, "cpu")
        return Start(path, earlier.record, earlier.model.state_dict(), earlier.normalization)

    def seen(self) -> list[Seen]:
        record = self.record
        seen = [own for own in record.seen() if own.labels or own in record.inherited]
        if record.config.choose_epoch == TEST:
            features = record.learned_features()
            seen.append(Seen("", dict.fromkeys(features, ""), features))
        # An entry without videos stands for a run whose videos are not known.
        seen += [Seen("", {}, {})] * (not record.training_videos)
        return [replace(own, how="started from a run that was trained") for own in seen]

    def copy_into(self, model: Segmenter, record: RunRecord) -> None:
        """A new class keeps its random weights. Priors and class weights are left to be fitted."""
        state, earlier = model.state_dict(), NameIndex(self.record.classes)
        # With one class more, exactly the axes that run over classes change.
        with torch.random.fork_rng([]):
            wider = replace(record, classes=[*record.classes, ""]).build_model().state_dict()
        axes = {
            key: [axis for axis, size in enumerate(own.shape) if size != wider[key].shape[axis]]
            for key, own in state.items()
        }
        shared = {
            k: old for k, n in enumerate(record.classes) if (old := earlier.find(n)) is not None
        }
        new_classes, old_classes = (
            torch.tensor(list(own)).long() for own in (shared, shared.values())
        )
        for key, _ in model.named_parameters():
            target, source = state[key], self.weights.get(key)
            shape = [
                size - len(record.classes) + len(earlier.names) if axis in axes[key] else size
                for axis, size in enumerate(target.shape)
            ]
            if source is None or list(source.shape) != shape or axes[key][1:]:
                raise DassError(f"{self.path}: its weights do not fit this model's {key}")
            source = source.to(target)
            if not axes[key]:
                target.copy_(source)
            for axis in axes[key]:
                target.movedim(axis, 0)[new_classes] = source.movedim(axis, 0)[old_classes]


def as_fine_tuned(config: TrainConfig, earlier: RunRecord) -> TrainConfig:
    """Takes the model, and how it reads its features, from the earlier run by default."""
    given = {n for n in INPUT_SETTINGS if config.was_given(n) and getattr(config, n) is not None}
    stored: dict[str, Any] = earlier.config.as_dict() | {"poses": earlier.poses is not None}
    for name in given & {"model", "poses", "min_likelihood"}:
        if getattr(config, name) != stored[name]:
            raise DassError(
                f"{config.init}: has {name} {stored[name]}, so it cannot be fine-tuned with "
                f"{getattr(config, name)}"
            )
    inherited = {name: stored[name] for name in INPUT_SETTINGS if name not in given}
    return replace(config, **inherited, options=merge_options(stored["options"], config.options))
