"""A trained run, ready to label new videos."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dass.data.features import Features
from dass.data.options import CHANNELS_FIRST, ReadOptions
from dass.devices import choose_device, exclusive_generators
from dass.errors import DassError
from dass.inference.inputs import Source, open_input
from dass.inference.streaming import Stream
from dass.metrics.segments import segments
from dass.models import Segmenter, build, chunks, long_videos
from dass.report.predictions import TimedSegment
from dass.runs.folder import RunFiles, RunFolder, RunRecord, best_epoch
from dass.training.batches import Normalization, model_input

# A longer video goes through the model in chunks.
_WHOLE_CHUNKS = 2


@dataclass(frozen=True)
class Predictor:
    """Each method takes a 2-D array in either orientation, or a feature file's path, and answers
    for every frame. `options` are `layout`, `key` and `fill_gaps`, as for a data set."""

    model: Segmenter
    record: RunRecord
    normalization: Normalization
    epochs_trained: int
    # The one whose weights these are.
    epoch: int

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

    def predict(self, features: Source, **options: Any) -> list[str]:
        """A class name for each frame."""
        labels, _ = self._decode(self.open(features, **options))
        return [self.classes[index] for index in labels.tolist()]

    def segments(
        self, features: Source, *, fps: float | None = None, **options: Any
    ) -> list[TimedSegment]:
        """With times if `fps` is given, or the run has one.

        Features that `dass extract` made get their video's own frame numbers and times.
        """
        fps = ReadOptions(fps=self.record.config.fps if fps is None else fps).fps
        opened = self.open(features, **options)
        labels, confidence = self._decode(opened)
        if origin := opened.origin:
            vectors = origin.vector_of_each_frame()
            labels, confidence = labels[vectors], confidence[vectors]
        timed = []
        for label, start, end in segments(labels.tolist()):
            times = fps and start / fps, fps and end / fps
            if origin:
                times = float(origin.times[start]), float(origin.times[end])
            mean = float(confidence[start:end].mean(dtype=np.float64))
            timed.append(TimedSegment(self.classes[label], start, end, *times, mean))
        return timed

    def probabilities(self, features: Source, **options: Any) -> NDArray[np.float32]:
        """(classes, frames), in the order of `classes`, before any post-processing."""
        opened = self.open(features, **options)
        parts = [part for _, part, _ in self._run(opened)]
        return self._on_every_frame(torch.cat(parts, 1), opened)

    def ltam_weights(self, features: Source, **options: Any) -> NDArray[np.float64] | None:
        """LTAM's weight for each lag from −radius to radius, or None without LTAM."""
        with torch.no_grad():
            x = self._tape(self.open(features, **options))
            weights = long_videos.ltam_weights(self.model.eval(), x)
        return None if weights is None else weights.cpu().numpy()

    def stream(self, layout: str = CHANNELS_FIRST) -> Stream:
        """For one video as it arrives. The run must be causal."""
        if not self.model.causal:
            raise DassError(
                "this model sees later frames, so it cannot stream; train with --causal"
            )
        return Stream(self.model, self.record, self.normalization, layout)

    def open(self, source: Source, **options: Any) -> Features:
        """Checks the features against the model, without running it."""
        record, config = self.record, self.record.config
        given = ReadOptions(key=config.key, fill_gaps=config.fill_gaps).overridden(options)
        return open_input(
            source, given, record.channels, record.columns, record.extraction, self.check_length
        )

    def check_length(self, frames: int, source: object) -> None:
        long_videos.check_length(self.model, -(-frames // self.record.config.subsample), source)

    def _tape(self, features: Features) -> chunks.FrameSource:
        sampled, device = (
            features.every(self.record.config.subsample),
            next(self.model.parameters()).device,
        )
        return chunks.FrameSource(
            sampled.frames,
            lambda start, stop: model_input(sampled.read(start, stop), self.normalization).to(
                device
            ),
        )

    def _run(self, features: Features) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk's frames, probabilities and decoded classes."""
        model, x = self.model.eval(), self._tape(features)
        with torch.no_grad():
            if x.frames > _WHOLE_CHUNKS * chunks.CHUNK_FRAMES and not long_videos.has_gtam(model):
                logits, labels = long_videos.run_in_chunks(model, x)
            else:
                output = model(x.read(0, x.frames))
                logits, labels = chunks.in_memory(output.logits), model.decode(output)[0]
        for first, (part,), _ in chunks.chunks([logits]):
            if not part.isfinite().all():
                raise DassError(
                    f"{features.source}: the model's output is not finite; are values too large?"
                )
            place = slice(first, first + part.shape[2])
            yield place, part[0].softmax(0).cpu(), labels[place].cpu()

    def _decode(self, features: Features) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Each frame's class, and that class's probability."""
        frames = features.every(self.record.config.subsample).frames
        labels, confidence = torch.empty(frames, dtype=torch.long), torch.empty(frames)
        for place, probabilities, own in self._run(features):
            labels[place], confidence[place] = own, probabilities.gather(0, own[None])[0]
        return self._on_every_frame(labels, features), self._on_every_frame(confidence, features)

    def _on_every_frame(self, values: Tensor, features: Features) -> NDArray[Any]:
        step, array = self.record.config.subsample, values.numpy()
        return array if step == 1 else array.repeat(step, -1)[..., : features.frames]


def build_model(record: RunRecord) -> Segmenter:
    config = record.config
    return build(config.model, record.channels, len(record.classes), **config.options)


def restore_weights(model: nn.Module, weights: dict[str, Tensor], folder: RunFiles) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise DassError(
            f"{folder.checkpoint}: does not fit the model in {folder.record}"
        ) from error


def load(run: Path | str, device: str | torch.device | None = None) -> Predictor:
    """Opens a run folder, and needs nothing outside it. Uses a GPU if there is one."""
    folder = RunFolder(run)
    record, checkpoint = folder.read_record(), folder.read_checkpoint()
    with exclusive_generators():
        model = build_model(record)
    restore_weights(model, checkpoint.chosen or checkpoint.average or checkpoint.model, folder)
    model.to(choose_device(device))
    epochs = len(checkpoint.losses)
    epoch = best_epoch(checkpoint.scores) or epochs
    return Predictor(model.eval(), record, checkpoint.normalization, epochs, epoch)
