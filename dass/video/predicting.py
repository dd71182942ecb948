"""A run's segments for a video file, through the features that it was trained on."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dass.data.features import Features
from dass.data.options import FRAMES_FIRST, ReadOptions
from dass.data.origins import Extraction
from dass.data.video_files import find_videos, is_one_video
from dass.errors import DassError
from dass.inference.files import Outputs
from dass.progress import Monitor
from dass.report.predictions import TimedSegment
from dass.training import Predictor
from dass.video.decoding import open_video
from dass.video.extractors import Extractor, expected_vectors


class Predicted(NamedTuple):
    written: list[Path]
    # A line for each video of a folder that could not be read.
    failures: list[str]


class VideoReader:
    """Makes a video's features as a run's own were made."""

    def __init__(
        self,
        extraction: Extraction | None,
        device: torch.device,
        *,
        weights: Sequence[Path | str] = (),
        monitor: Monitor | None = None,
    ) -> None:
        """`weights` says where the backbone's files or folder are, if they have moved."""
        if extraction is None:
            raise DassError(
                "this run was not trained on features of dass extract, so cannot make them from a "
                "video; make them the way that its own were made, and give that file"
            )
        self.extraction, self.device = extraction, device
        self.weights, self.monitor = weights, monitor or Monitor()

    @functools.cached_property
    def extractor(self) -> Extractor:
        return Extractor.like(self.extraction.extractor, self.weights, self.device)

    def features(self, path: Path | str, *, fps: float | None = None) -> Features:
        """In an unnamed temporary file. `fps` is the rate of a folder of images."""
        video = open_video(Path(path), ReadOptions(fps=fps).fps)
        rate = self.extraction.resampled_to or self.extraction.resampling(video.extent.fps)
        self._check_length(expected_vectors(video, rate), path)
        with tempfile.TemporaryFile() as file:
            origin = self.extractor.write(video, file, rate, self.monitor)
            file.flush()
            shape = len(origin.picked), origin.channels
            values = np.asarray(np.memmap(file, np.float32, "c", shape=shape))
        return Features(str(path), lambda: values, FRAMES_FIRST, *shape[::-1], origin=origin)

    def _check_length(self, vectors: int, source: object) -> None:
        """May refuse a video before its features are made."""


class VideoPredictor(VideoReader):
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
        """In the video's own frames and times, whatever rate the model runs at."""
        return self.predictor.segments(self.features(path, fps=fps))

    def predict_files(
        self,
        source: Path,
        out: Path,
        *,
        file_format: str | None = None,
        timeline: Path | None = None,
        fps: float | None = None,
        overwrite: bool = False,
    ) -> Predicted:
        """One video to `out`, whose ending gives the format, or a folder to the folder `out`."""
        inputs, is_folder, failures = find_videos([source]), not is_one_video(source), []
        outputs = Outputs(
            inputs,
            out,
            self.predictor.classes,
            is_folder=is_folder,
            has_times=True,
            file_format=file_format,
            timeline=timeline,
            overwrite=overwrite,
        )
        if is_folder:
            # Loaded now, or its failure would be reported as each video's.
            _ = self.extractor
        for name, path in inputs.items():
            try:
                features = self.features(path, fps=fps)
                segments = self.predictor.segments(features)
            except DassError as error:
                if not is_folder:
                    raise
                failures.append(str(error))
                self.monitor.failed(str(error))
            else:
                outputs.write(
                    name, segments, features.origin.video_fps if features.origin else None
                )
        outputs.draw()
        return Predicted(outputs.written, failures)
