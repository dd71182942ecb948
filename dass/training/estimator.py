"""A model in scikit-learn's form, which trains on arrays and needs no folder."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from dass.data import limits
from dass.data.feature_files import wrap_features
from dass.data.features import Features, Scratch
from dass.data.options import ALL, FRAMES_FIRST
from dass.data.videos import Video
from dass.devices import choose_device, exclusive_generators
from dass.errors import DassError
from dass.files import locked
from dass.metrics.classes import evaluate_tracks
from dass.metrics.labelling import UNKNOWN, Labelling, Labels
from dass.runs.config import TrainConfig
from dass.runs.loop import run_epochs
from dass.runs.processes import ProcessGroup
from dass.runs.record import (
    RunRecord,
    SegmentationFolder,
    feature_digests,
    label_digest,
    resolve_config,
)
from dass.training.adapting import adapt
from dass.training.planning import Videos, with_labels
from dass.training.run import untested_results
from dass.training.trainer import Trainer


class SequenceClassifier(BaseEstimator):  # type: ignore[misc]
    """Labels each frame of a recording. It follows scikit-learn, with a recording as a sample.

    `X` is a list of (frames, channels) arrays. `y` is a list with each one's (frames,) labels, as
    names or whole numbers. For classes that may overlap, it has 0 and 1 as (frames, classes).
    A label of None, NaN or −1 is unknown, and neither training nor `score` counts it.

    Args:
        model: One of `dass.models.MODELS`.
        options: The model's options, such as `{"n_layers": 8}`.
        epochs, learning_rate, batch_size, subsample, standardize, adapt: As for `dass train`. Each
            that is None comes from the model's recipe, or is chosen from the data.
        fps: Frames a second, for the times that a saved run predicts.
        class_names: For overlapping classes, the columns' names. By default their numbers.
        random_state: Decides the first weights, the order of the data and dropout.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.

    Attributes:
        classes_: The classes, in the order of `predict_proba`'s columns.
        n_features_in_: The number of channels.
        predictor_: The trained model, as `dass.load` gives it.
    """

    def __init__(
        self,
        model: str = "dass",
        *,
        options: Mapping[str, Any] | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        subsample: int | None = None,
        standardize: bool | None = None,
        adapt: bool | None = None,
        fps: float | None = None,
        class_names: Sequence[str] | None = None,
        random_state: int = 0,
        device: str | None = None,
    ) -> None:
        self.model, self.options, self.epochs = model, options, epochs
        self.learning_rate, self.batch_size, self.subsample = learning_rate, batch_size, subsample
        self.standardize, self.adapt, self.fps = standardize, adapt, fps
        self.class_names, self.random_state, self.device = class_names, random_state, device

    def fit(self, X: Sequence[Any], y: Sequence[Any]) -> Self:
        """Trains a new model on these recordings, and returns the classifier."""
        stored = _checked_features(X, None, with_digests=True)
        given = _checked_labels(y, stored)
        is_multi = given[0].ndim == 2
        if is_multi:
            classes = np.asarray(
                range(given[0].shape[1]) if self.class_names is None else self.class_names
            )
        else:
            classes = np.unique(
                [own for labels in given for own in set(labels[_is_known(labels)].tolist())]
            )
        if classes.dtype.kind == "f" and (classes % 1).any():
            raise DassError("y: labels must be names or whole numbers")
        names = [str(own) for own in classes.tolist()]
        if len(set(names)) > limits.MAX_CLASSES or len(set(names)) < len(names):
            raise DassError(f"y: needs distinct classes, and {limits.MAX_CLASSES:,} at most")
        videos = [
            Video(f"recording {number}", features, _encoded(labels, classes))
            for number, (features, labels) in enumerate(zip(stored, given, strict=True))
        ]
        videos = with_labels(videos, "y")
        settings = self.get_params(deep=False) | {"options": dict(self.options or {})}
        device, seed = choose_device(settings.pop("device")), settings.pop("random_state")
        del settings["class_names"]
        config = TrainConfig("", ALL, seed=seed, multi_label=is_multi, poses=False, **settings)
        config, choices = adapt(config, videos)
        record = RunRecord(
            resolve_config(config),
            names,
            stored[0].channels,
            {video.name: label_digest(video, names) for video in videos},
            features=feature_digests(videos),
            choices=choices,
        )
        with exclusive_generators(device):
            trainer = Trainer(record, Videos(videos, [], []), ProcessGroup(device))
            trainer.prepare()
            with trainer.explaining_memory():
                trainer.pretrain(lambda epoch, epochs: None)
                run_epochs(trainer, None)
            self._checkpoint = copy.deepcopy(trainer.checkpoint())
            # A model of its own, since the trainer's weights are tied to its optimiser.
            trained, model = trainer.finished(), record.build_model()
            model.load_state_dict(trained.model.state_dict())
        self.predictor_ = replace(trained, model=model.to(device).eval())
        self.classes_, self.n_features_in_ = classes, record.channels
        return self

    def predict(self, X: Sequence[Any]) -> list[NDArray[Any]]:
        """Each recording's labels in the form of `y`, after any post-processing."""
        found = self._decoded(X)
        return [
            own.values.astype(int) if own.is_multi_label else self.classes_[own.values]
            for own in found
        ]

    def predict_proba(self, X: Sequence[Any]) -> list[NDArray[np.float32]]:
        """Each recording's probabilities as (frames, classes), before post-processing."""
        return [self.predictor_.probabilities(own).T for own in self._opened(X)]

    def score(self, X: Sequence[Any], y: Sequence[Any]) -> float:
        """Frame accuracy from 0 to 1, or for overlapping classes their mean frame F1."""
        opened = self._opened(X)
        truths = [_encoded(own, self.classes_) for own in _checked_labels(y, opened)]
        found = [self.predictor_.decode(own).values for own in opened]
        if truths[0].ndim != found[0].ndim:
            raise DassError("y: must have the form that it had in fit")
        if truths[0].ndim == 2:
            return evaluate_tracks(truths, found).frame_f1 / 100
        truth, prediction = np.concatenate(truths), np.concatenate(found)
        if not (is_known := truth != UNKNOWN).any():
            raise DassError("y: every label is unknown, so there is nothing to score")
        return float(np.mean((truth == prediction)[is_known]))

    def save(self, out: Path | str, *, overwrite: bool = False) -> None:
        """Writes a run folder, which `dass.load` and the commands open like any other."""
        check_is_fitted(self)
        folder = SegmentationFolder(out)
        folder.check_request(resume=False, overwrite=overwrite)
        with locked(folder.path):
            folder.check_request(resume=False, overwrite=overwrite)
            folder.start(self.predictor_.record, keep_checkpoint=False)
            folder.write_checkpoint(self._checkpoint)
            folder.finish(untested_results(self.predictor_) | {"losses": self._checkpoint.losses})

    def _opened(self, X: Sequence[Any]) -> list[Features]:
        check_is_fitted(self)
        return [self.predictor_.open(own) for own in _checked_features(X, self.n_features_in_)]

    def _decoded(self, X: Sequence[Any]) -> list[Labelling]:
        return [self.predictor_.decode(own) for own in self._opened(X)]


def _checked_features(
    X: Sequence[Any], channels: int | None, with_digests: bool = False
) -> list[Features]:
    if len(X) == 0 or np.ndim(next(iter(X))) != 2:
        raise DassError(
            "X: must be a list of recordings, each as (frames, channels); for one, pass [X]"
        )
    found, scratch = [], Scratch()
    for number, array in enumerate(X):
        file = wrap_features(np.asarray(array), f"X[{number}]")
        channels = channels or file.shape[1]
        features = file.for_width(channels, FRAMES_FIRST)
        found.append(file.checked(features, None, False, scratch, features.frames * with_digests))
    return found


def _checked_labels(y: Sequence[Any], stored: Sequence[Features]) -> list[NDArray[Any]]:
    if len(y) != len(stored):
        raise DassError(f"y: has labels for {len(y)} recordings, but X has {len(stored)}")
    # As objects, or NumPy would turn a NaN among names into the name "nan".
    given = [np.asarray(own, object if isinstance(own, list | tuple) else None) for own in y]
    for number, (labels, features) in enumerate(zip(given, stored, strict=True)):
        shape = (features.frames, *given[0].shape[1:2])
        if labels.shape != shape:
            raise DassError(f"y[{number}]: has shape {labels.shape}, but needs {shape}")
    return given


def _is_known(labels: NDArray[Any]) -> NDArray[np.bool_]:
    if labels.dtype.kind in "US":
        return np.ones(labels.shape, bool)
    # Only NaN differs from itself.
    is_known = (labels == labels) & np.not_equal(labels, np.array(None))
    return np.asarray(is_known & ~np.isin(labels, (-1, UNKNOWN)))


def _encoded(labels: NDArray[Any], classes: NDArray[Any]) -> Labels:
    """A class that `classes` lacks gets a number that no prediction has."""
    is_known = _is_known(labels)
    if labels.ndim == 2:
        if labels.shape[1] != len(classes) or not np.isin(labels[is_known], (0, 1)).all():
            raise DassError(f"y: overlapping classes need {len(classes)} columns of 0 and 1")
        return np.where(is_known, labels, UNKNOWN).astype(np.int8)
    numbers = {name: number for number, name in enumerate(classes.tolist())}
    found = [numbers.get(label, len(numbers)) for label in labels.tolist()]
    return np.where(is_known, found, UNKNOWN)
