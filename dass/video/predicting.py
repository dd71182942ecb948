"""Predicts segments from a video file, by extracting the features that a run was trained on."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dass.data.features import Features
from dass.data.options import FRAMES_FIRST, ReadOptions
from dass.data.origins import COLOURS, Extraction
from dass.data.video_files import find_videos, is_one_video
from dass.errors import DassError
from dass.inference.files import Outputs
from dass.progress import Monitor
from dass.report.predictions import TimedSegment
from dass.report.timeline import Pictures
from dass.training import Predictor
from dass.video.decoding import open_video
from dass.video.extractors import Extractor, expected_vectors


class Predicted(NamedTuple):
    written: list[Path]
    # An error message for each video in a folder that could not be read.
    failures: list[str]


class VideoReader:
    """Extracts a video's features with the backbone and frame rate that a run was trained on.

    Args:
        extraction: The `extraction` of the run's record. None raises a DassError.
        device: The device that runs the backbone.
        weights: The backbone's files or folder, if they have moved since training.
        monitor: Receives progress.
    """

    def __init__(
        self,
        extraction: Extraction | None,
        device: torch.device,
        *,
        weights: Sequence[Path | str] = (),
        monitor: Monitor | None = None,
    ) -> None:
        if extraction is None:
            raise DassError(
                "this run was not trained on features from dass extract, so it cannot read a "
                "video; extract the features as you did for training, and pass that file"
            )
        self.extraction, self.device = extraction, device
        self.weights, self.monitor = weights, monitor or Monitor()

    @functools.cached_property
    def extractor(self) -> Extractor:
        """The run's extractor, loaded on first use."""
        return Extractor.like(self.extraction.extractor, self.weights, self.device)

    def features(self, path: Path | str, *, fps: float | None = None) -> Features:
        """Extracts the features of one video.

        Args:
            path: A video file, or a folder of numbered images.
            fps: The frame rate of a folder of images, or of a video that states none.

        Returns:
            The (channels, frames) features, held in an unnamed temporary file.
        """
        video = open_video(Path(path), ReadOptions(fps=fps).fps, self.extraction.colours or COLOURS)
        rate = self.extraction.resampled_to or self.extraction.resampling(video.extent.fps)
        self._check_length(expected_vectors(video, rate), path)
        with tempfile.TemporaryFile() as file:
            origin = self.extractor.write(video, file, rate, self.monitor)
            file.flush()
            shape = len(origin.picked), origin.channels
            values = np.asarray(np.memmap(file, np.float32, "c", shape=shape))
        return Features(str(path), lambda: values, FRAMES_FIRST, *shape[::-1], origin=origin)

    def _check_length(self, vectors: int, source: object) -> None:
        """Lets a subclass refuse a video that is too long, before the slow extraction."""


class VideoPredictor(VideoReader):
    """Segments video files with a run that was trained on features from `extract`.

    Args:
        predictor: The run, from `dass.load`.
        weights: The backbone's files or folder, if they have moved since training.
        monitor: Receives progress and failures.
    """

    def __init__(
        self,
        predictor: Predictor,
        *,
        weights: Sequence[Path | str] = (),
        monitor: Monitor | None = None,
    ) -> None:
        self.predictor, device = predictor, next(predictor.model.parameters()).device
        super().__init__(predictor.record.extraction, device, weights=weights, monitor=monitor)

    def _check_length(self, vectors: int, source: object) -> None:
        self.predictor.check_length(vectors, source)

    def segments(self, path: Path | str, *, fps: float | None = None) -> list[TimedSegment]:
        """Segments one video.

        Args:
            path: A video file, or a folder of numbered images.
            fps: The frame rate of a folder of images, or of a video that states none.

        Returns:
            The segments in order. Their frames and seconds are the video's own, even if the model
            runs at another frame rate.
        """
        return self.predictor.segments(self.features(path, fps=fps))

    def predict_files(
        self,
        source: Path,
        out: Path,
        *,
        file_format: str | None = None,
        timeline: Path | None = None,
        ethogram: Path | None = None,
        fps: float | None = None,
        overwrite: bool = False,
    ) -> Predicted:
        """Segments one video or a folder of videos, and writes the predictions.

        Args:
            source: A video, or a folder of videos. In a folder, a video that cannot be read is
                reported and does not stop the others.
            out: The file to write, whose suffix gives the format; or a folder, for a folder.
            file_format: The format of the files, as for `dass predict --format`.
            timeline: Where to write a picture of the segments, if anywhere.
            ethogram: Where to write one with a row for each class.
            fps: The frame rate of a folder of images, or of a video that states none.
            overwrite: Replace existing files.

        Returns:
            The paths that were `written`, and the messages of the `failures`.
        """
        inputs, is_folder, failures = find_videos([source]), not is_one_video(source), []
        outputs = Outputs(
            inputs,
            out,
            self.predictor,
            {"fps": fps},
            is_folder=is_folder,
            has_times=True,
            file_format=file_format,
            pictures=Pictures(timeline, ethogram),
            overwrite=overwrite,
        )
        if is_folder:
            # Load the backbone now, or a failure to load would be reported once per video.
            _ = self.extractor
        for name, path in outputs.pending.items():
            try:
                features = self.features(path, fps=fps)
                labels = outputs.predict(features, None)
            except DassError as error:
                if not is_folder:
                    raise
                failures.append(str(error))
                self.monitor.failed(str(error))
            else:
                rate = features.origin.video_fps if features.origin else None
                outputs.write(name, labels, rate, path if path.is_file() else None)
        outputs.finish()
        return Predicted(outputs.written, failures)
