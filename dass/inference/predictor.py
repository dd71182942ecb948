"""A trained run, ready to label new videos."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dass.data.features import Features, Scratch
from dass.data.limits import MAX_FRAMES, check_tracks
from dass.data.options import CHANNELS_FIRST, ReadOptions
from dass.devices import explaining_memory
from dass.errors import DassError
from dass.inference.inputs import Normalization, Source, model_input, open_input
from dass.inference.streaming import Stream
from dass.metrics.labelling import Labelling
from dass.models import chunks, stages
from dass.models.chunks import FrameSource
from dass.models.segmenter import Segmenter
from dass.report.predictions import TimedSegment, timed_segments
from dass.runs.record import RunRecord, SegmentationFolder, best_epoch

# A video of up to this many chunks goes through the model whole.
_WHOLE_CHUNKS = 2
# Training accepts a clock that is up to 10% off the run's rate, and reads its rows as they are.
_SAME_RATE = 0.11


@dataclass(frozen=True)
class Predictor:
    """A trained model with its classes. `dass.load` makes one.

    Each method takes one video's `features`: an array or tensor as (channels, frames) or
    (frames, channels), or the path of a feature file. `options` may be `layout`, `key`,
    `fill_gaps` and `drop_columns`, as for a data set.
    Results cover every frame, also if the model subsamples. A table whose clock has another rate
    than the run's is resampled for the model.
    """

    model: Segmenter
    record: RunRecord
    normalization: Normalization
    epochs_trained: int
    epoch: int  # the epoch that the weights come from

    @property
    def classes(self) -> list[str]:
        return self.record.classes

    @property
    def notes(self) -> list[str]:
        """What a reader of its results should know."""
        return self.record.notes(self.epochs_trained)

    @property
    def background(self) -> str:
        """The label of a stretch in which none of the overlapping classes is present."""
        return self.record.config.gap_class

    def predict(self, features: Source, **options: Any) -> list[Any]:
        """The predicted class name of each frame, after any post-processing.

        A multi-label run gives a tuple of names for each frame, which is empty for background.
        """
        return self.decode(self.open(features, **options)).names()

    def labels(
        self,
        features: Source,
        *,
        fps: float | None = None,
        every_class: bool = False,
        **options: Any,
    ) -> Labelling:
        """The prediction as arrays. The arguments and the frames are those of `segments`.

        With `every_class`, a single-label run also keeps the probabilities of all its classes.
        """
        opened = self.open(features, **options)
        found = self.decode(opened, ReadOptions(fps=fps).fps, every_class)
        if not (origin := opened.origin):
            return found
        assert found.probabilities is not None
        vectors = origin.vector_of_each_frame()
        return Labelling(
            self.classes, found.values[vectors], origin.times, found.probabilities[vectors]
        )

    def segments(
        self, features: Source, *, fps: float | None = None, **options: Any
    ) -> list[TimedSegment]:
        """The predicted segments, in order.

        Args:
            features: One video. If `dass extract` made the file, frame numbers and times are those
                of the original video.
            fps: Feature frames per second, for times. By default the run's, if it has one. A
                table with a clock uses that instead.

        Returns:
            For each segment its `label`, `start_frame`, `end_frame` (exclusive), `start_seconds`,
            `end_seconds` and `confidence`, which is the label's mean probability. Those of a
            multi-label run may overlap, and background fills the frames that have no class.
        """
        return timed_segments(self.labels(features, fps=fps, **options), self.background)

    def probabilities(self, features: Source, **options: Any) -> NDArray[np.float32]:
        """Probabilities as (classes, frames), in the order of `classes`, before post-processing."""
        opened = self.open(features, **options)
        parts = [part for _, part, _ in self._run(opened)]
        return self._on_every_frame(torch.cat(parts, 1), opened)

    def ltam_weights(self, features: Source, **options: Any) -> NDArray[np.float64] | None:
        """LTAM's weight for each lag from −radius to radius, or None without LTAM."""
        with torch.no_grad():
            x = self._input(self.open(features, **options))
            weights = stages.ltam_weights(self.model.eval(), x)
        return None if weights is None else weights.cpu().numpy()

    def stream(self, layout: str = CHANNELS_FIRST) -> Stream:
        """Starts labelling one video as its frames arrive. The model must be causal.

        Args:
            layout: "channels-first" or "frames-first", for the pieces that will be pushed.
        """
        return Stream(self.model.stream(), self.record, self.normalization, layout)

    def open(
        self,
        source: Source,
        scratch: Scratch | None = None,
        with_digest: bool = False,
        **options: Any,
    ) -> Features:
        """Checks the features against the model, without running it.

        Several files may share one `scratch`, so that they do not each keep a file open.
        """
        record, config = self.record, self.record.config
        given = config.for_features().overridden(options)
        return open_input(
            source,
            given,
            record.input_channels,
            record.columns,
            record.extraction,
            self.check_length,
            scratch,
            record.poses,
            self._stretch,
            with_digest,
        )

    def check_length(self, frames: int, source: object) -> None:
        stages.check_length(self.model, -(-frames // self.record.subsample), source)

    def _stretch(self, features: Features) -> float:
        """The number of these frames that last as long as one of the training frames."""
        own = features.rate
        trained = self.record.config.fps if self.record.fps_follows_clock else None
        return own / trained if own and trained and abs(trained / own - 1) > _SAME_RATE else 1

    def _sampled(self, features: Features) -> Features:
        """The frames that the model reads."""
        step, stretch = self.record.subsample, self._stretch(features)
        if stretch == 1:
            return features.every(step)
        if (frames := math.ceil(features.frames / stretch)) > MAX_FRAMES:
            raise DassError(
                f"{features.source}: at the run's frame rate it passes the limit of "
                f"{MAX_FRAMES:,} frames; check the unit of its clock, or cut it up"
            )
        self.check_length(frames, features.source)
        rows = (np.arange(0, frames, step) * stretch).astype(np.int64).clip(max=features.frames - 1)
        values = features.read()[:, rows]
        return Features(features.source, lambda: values, CHANNELS_FIRST, *values.shape)

    def _input(self, features: Features) -> FrameSource:
        sampled = self._sampled(features)
        device = next(self.model.parameters()).device
        return FrameSource(
            sampled.frames,
            lambda start, stop: model_input(sampled.read(start, stop), self.normalization).to(
                device
            ),
        )

    def _run(self, features: Features) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk's frames, probabilities and decoded classes."""
        model, x = self.model.eval(), self._input(features)
        is_long = x.frames > _WHOLE_CHUNKS * chunks.CHUNK_FRAMES
        work, remedy = f"{features.source}: predicting its {x.frames:,} frames", "cut it up"
        with torch.no_grad(), explaining_memory(lambda: work, remedy):
            logits, labels = model.run_in_chunks(x) if is_long else model.run_whole(x)
        for first, (part,), _ in chunks.with_halos([logits]):
            if not part.isfinite().all():
                raise DassError(
                    f"{features.source}: the model's output is not finite; are values too large?"
                )
            place = slice(first, first + part.shape[2])
            yield place, model.probabilities(part)[0].cpu(), labels[..., place].cpu()

    def decode(
        self, features: Features, fps: float | None = None, every_class: bool = False
    ) -> Labelling:
        """The prediction for each frame of features that `open` gave."""
        frames, is_multi = self._sampled(features).frames, self.model.multi_label
        wide = (len(self.classes), frames)
        if is_multi:
            check_tracks(features.frames, len(self.classes), features.source)
        labels = (
            torch.empty(wide, dtype=torch.int8)
            if is_multi
            else torch.empty(frames, dtype=torch.long)
        )
        kept = torch.empty(wide if is_multi or every_class else frames)
        for place, probabilities, own in self._run(features):
            labels[..., place] = own
            kept[..., place] = (
                probabilities.gather(0, own[None])[0] if kept.dim() == 1 else probabilities
            )
        values, chances = (self._on_every_frame(each, features).T for each in (labels, kept))
        found = Labelling(self.classes, values, features.times, chances)
        return found.at_rate(fps or self.record.config.fps)

    def _on_every_frame(self, values: Tensor, features: Features) -> NDArray[Any]:
        step, array = self.record.subsample, values.numpy()
        if (stretch := self._stretch(features)) != 1:
            places = (np.arange(features.frames) + 0.5) / (stretch * step)
            return array.take(places.astype(np.int64), -1, mode="clip")
        return array if step == 1 else array.repeat(step, -1)[..., : features.frames]


def load(run: Path | str, device: str | torch.device | None = None) -> Predictor:
    """Opens a trained run. It needs nothing outside the run's folder.

    Args:
        run: A folder that `dass train` or `dass import` wrote.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.

    Returns:
        A `Predictor`, with `predict`, `segments`, `probabilities` and `stream`.
    """
    model, record, checkpoint = SegmentationFolder(run).load(RunRecord.build_model, device)
    epochs = len(checkpoint.losses)
    epoch = best_epoch(checkpoint.scores) or epochs
    return Predictor(model, record, checkpoint.normalization, epochs, epoch)
