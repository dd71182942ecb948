"""A trained run, ready to label new videos."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dass.data import features as arrays
from dass.errors import DassError
from dass.models import Output, Segmenter, build
from dass.training.batches import Normalization, model_input
from dass.training.devices import choose_device
from dass.training.run_folder import Checkpoint, RunFolder, RunRecord

Features = NDArray[Any] | torch.Tensor | Path | str


@dataclass(frozen=True)
class Predictor:
    model: Segmenter
    record: RunRecord
    normalization: Normalization
    epochs_trained: int

    @property
    def classes(self) -> list[str]:
        return self.record.classes

    @property
    def notes(self) -> list[str]:
        """What a reader of its results should know."""
        planned = self.record.config.epochs or 0
        if self.record.imported_from is None and self.epochs_trained < planned:
            return [f"Training stopped after {self.epochs_trained} of {planned} epochs."]
        return []

    def predict(self, features: Features, *, layout: str | None = None) -> list[str]:
        """A class name per frame, from a 2-D array or a .npy file in either orientation."""
        indices = self.model.decode(self._run(features, layout))[0]
        return [self.classes[index] for index in indices.tolist()]

    def probabilities(
        self, features: Features, *, layout: str | None = None
    ) -> NDArray[np.float32]:
        """(classes, frames), in the order of `classes`, before any post-processing."""
        return self._run(features, layout).logits[0].softmax(0).cpu().numpy()

    def _run(self, features: Features, layout: str | None) -> Output:
        if isinstance(features, Path | str):
            source, array = str(features), arrays.open_features(Path(features))
        else:
            if isinstance(features, torch.Tensor):
                features = features.detach().float().cpu().numpy()
            source, array = "features", np.asarray(features)
            arrays.check_shape(array, source)
        layout = arrays.layout_for_width(array, self.record.channels, layout, source)
        oriented = arrays.as_float32(array, layout)
        arrays.check_finite(oriented, source)
        x = model_input(oriented, self.normalization).to(next(self.model.parameters()).device)
        with torch.no_grad():
            output: Output = self.model.eval()(x)
        if not output.logits.isfinite().all():
            raise DassError(
                f"{source}: the model's output is not finite; are the values too large?"
            )
        return output


def build_model(record: RunRecord) -> Segmenter:
    config = record.config
    return build(config.model, record.channels, len(record.classes), **config.options)


def restore_weights(model: Segmenter, checkpoint: Checkpoint, folder: RunFolder) -> None:
    try:
        model.load_state_dict(checkpoint.model)
    except RuntimeError as error:
        raise DassError(
            f"{folder.checkpoint}: does not fit the model in {folder.record}"
        ) from error


def load(run: Path | str, device: str | torch.device | None = None) -> Predictor:
    """Opens a run folder, and needs nothing outside it. Uses a GPU if there is one."""
    folder = RunFolder(run)
    record, checkpoint = folder.read_record(), folder.read_checkpoint()
    with torch.random.fork_rng(devices=[]):
        model = build_model(record)
    restore_weights(model, checkpoint, folder)
    model.to(choose_device(device))
    return Predictor(model.eval(), record, checkpoint.normalization, len(checkpoint.losses))
