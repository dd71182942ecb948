"""Predicts from feature files, and writes the segments to files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dass.data import features
from dass.data.folder import feature_files
from dass.data.origins import origin_path
from dass.errors import DassError
from dass.files import refuse_existing
from dass.inference.predictor import Predictor
from dass.report import predictions
from dass.report.predictions import TimedSegment
from dass.report.timeline import MAX_VIDEOS, check_picture, write_timeline


class Outputs:
    """The output file of each input. The constructor refuses any that cannot be written."""

    def __init__(
        self,
        inputs: Mapping[str, Path],
        out: Path,
        classes: list[str],
        *,
        is_folder: bool,
        has_times: bool,
        file_format: str | None,
        timeline: Path | None,
        overwrite: bool,
    ) -> None:
        ending = out.suffix.lower().removeprefix(".")
        if is_folder and ending in predictions.FORMATS and not out.is_dir():
            raise DassError(
                f"{out}: for a folder of inputs, give a folder as --out, and --format {ending}"
            )
        self.format, self.timeline = file_format or ("txt" if is_folder else ending), timeline
        predictions.check_format(out, self.format, classes, has_times)
        ending = "" if self.format == "mstcn" else f".{self.format}"
        self.targets = {name: out / f"{name}{ending}" if is_folder else out for name in inputs}
        for name, target in self.targets.items():
            refuse_existing(target, overwrite, inputs[name])
        check_picture(timeline, overwrite)
        self.written: list[Path] = []
        self._shown: dict[str, list[str]] = {}

    def write(self, name: str, segments: list[TimedSegment], fps: float | None) -> None:
        predictions.write_segments(self.targets[name], self.format, segments, name, fps)
        self.written.append(self.targets[name])
        if self.timeline and len(self._shown) < MAX_VIDEOS:
            self._shown[name] = predictions.by_frame(segments)

    def draw(self) -> None:
        if self.timeline and self._shown:
            shown, found = len(self._shown), len(self.written)
            title = f"The first {shown} of {found} videos" if shown < found else ""
            write_timeline(self.timeline, self._shown, title=title)


def predict_files(
    predictor: Predictor,
    source: Path,
    out: Path,
    *,
    file_format: str | None = None,
    timeline: Path | None = None,
    fps: float | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """Predicts for one file, or for a folder of them, and returns the files that it wrote.

    For one file, the ending of `out` gives the format. For a folder, `out` is a folder too.
    """
    fps = predictor.record.config.fps if fps is None else fps
    inputs = _inputs(source) if source.is_dir() else {features.video_name(source): source}
    outputs = Outputs(
        inputs,
        out,
        predictor.classes,
        is_folder=source.is_dir(),
        has_times=fps is not None or all(origin_path(path).exists() for path in inputs.values()),
        file_format=file_format,
        timeline=timeline,
        overwrite=overwrite,
    )
    # Predict for all before writing any, so that one bad file leaves no half-filled folder.
    found = []
    for name, path in inputs.items():
        opened = predictor.open(path, **options)
        rate = opened.origin.video_fps if opened.origin else fps
        found.append((name, predictor.segments(opened, fps=fps), rate))
    for each in found:
        outputs.write(*each)
    outputs.draw()
    return outputs.written


def _inputs(source: Path) -> dict[str, Path]:
    inputs = feature_files(source).paths
    for first, *others in inputs.values():
        if others:
            raise DassError(f"{first}: {others[0].name} is for the same video; keep one of them")
    if not inputs:
        raise DassError(f"{source}: holds no file that ends in {', '.join(features.SUFFIXES)}")
    return {name: path for name, (path,) in inputs.items()}
