"""Predicts from feature files, and writes the segments to files."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from dass.data import features
from dass.data.features import Features, Scratch
from dass.data.folder import feature_files
from dass.data.origins import origin_path
from dass.errors import DassError
from dass.files import read_text, refuse_existing, visible_files
from dass.inference.predictor import Predictor
from dass.metrics.labelling import Labelling
from dass.report import predictions
from dass.report.timeline import Pictures


class _Journal:
    """Lists an unfinished folder's outputs, each with the job and the input that it came from."""

    def __init__(self, folder: Path, predictor: Predictor, details: object) -> None:
        digest = hashlib.sha256(repr((predictor.record, details)).encode())
        for tensor in (*predictor.model.state_dict().values(), *predictor.normalization.values()):
            digest.update(tensor.numpy(force=True).tobytes())
        self.path, self._job = folder / ".dass-unfinished", digest.hexdigest()[:16]
        lines = read_text(self.path).split("\n") if self.path.is_file() else []
        self._stamps = dict(line.rpartition(" ")[::2] for line in lines)

    def lists(self, name: str, source: Path | None = None) -> bool:
        """Whether this job has written the output and, if given, from `source` as it is now."""
        stamp = self._stamps.get(f"{self._job} {json.dumps(name)}")
        return stamp is not None and (source is None or stamp == _stamp(source))

    def add(self, name: str, stamp: str) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"\n{self._job} {json.dumps(name)} {stamp}")


def _stamp(path: Path) -> str:
    """Changes whenever the file, or any file of the folder, is written."""
    states = [own.stat() for own in (visible_files(path) if path.is_dir() else [path])]
    latest = max(max(state.st_mtime_ns, state.st_ctime_ns) for state in states)
    return f"{sum(state.st_size for state in states)}-{latest}"


class Outputs:
    """The output file of each input. The constructor refuses any that cannot be written.

    If the same job was stopped before, only the inputs that it had not done are `pending`.
    """

    def __init__(
        self,
        inputs: Mapping[str, Path],
        out: Path,
        predictor: Predictor,
        options: Mapping[str, Any],
        *,
        is_folder: bool,
        has_times: bool,
        file_format: str | None,
        pictures: Pictures,
        overwrite: bool,
    ) -> None:
        ending = out.suffix.lower().removeprefix(".")
        if is_folder and ending in predictions.FORMATS and not out.is_dir():
            raise DassError(
                f"{out}: for a folder of inputs, give a folder as --out, and --format {ending}"
            )
        self.format, self.pictures = file_format or ("txt" if is_folder else ending), pictures
        is_multi = predictor.model.multi_label
        predictions.check_format(out, self.format, predictor.classes, has_times, is_multi)
        ending = predictions.FORMATS[self.format]
        self.targets = {name: out / f"{name}{ending}" if is_folder else out for name in inputs}
        details = sorted(options.items()), self.format
        self._journal = journal = _Journal(out, predictor, details) if is_folder else None
        self.predictor, self._overwrite = predictor, overwrite
        self.pending: dict[str, Path] = {}
        self.written: list[Path] = []
        for name, target in self.targets.items():
            refuse_existing(target, self._may_replace(name), inputs[name])
            if (
                journal
                and journal.lists(name, inputs[name])
                and target.exists()
                and not any(pictures)
            ):
                self.written.append(target)
            else:
                self.pending[name] = inputs[name]
        pictures.check(overwrite)
        self._stamps = {name: _stamp(path) for name, path in self.pending.items() if journal}
        self._shown: dict[str, Labelling] = {}

    def _may_replace(self, name: str) -> bool:
        return self._overwrite or bool(self._journal and self._journal.lists(name))

    def predict(self, features: Features, fps: float | None) -> Labelling:
        every_class = self.format in predictions.OF_PROBABILITIES
        return self.predictor.labels(features, fps=fps, every_class=every_class)

    def write(
        self, name: str, labels: Labelling, fps: float | None, media: Path | None = None
    ) -> None:
        target = self.targets[name]
        if self._journal:
            # The entry comes first, so that a kill cannot leave an output that is not listed. An
            # older output must then not pass for this one.
            if self._may_replace(name):
                target.unlink(missing_ok=True)
            self._journal.add(name, self._stamps[name])
        background = self.predictor.background
        predictions.write_prediction(target, self.format, labels, name, fps, background, media)
        self.written.append(target)
        if any(self.pictures):
            self._shown[name] = replace(labels, probabilities=None)

    def finish(self) -> None:
        if self._shown:
            self.pictures.write({"prediction": self._shown}, "", self.predictor.classes)
        if self._journal and len(self.written) == len(self.targets):
            self._journal.path.unlink(missing_ok=True)


def predict_files(
    predictor: Predictor,
    source: Path,
    out: Path,
    *,
    file_format: str | None = None,
    timeline: Path | None = None,
    ethogram: Path | None = None,
    fps: float | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """Predicts for one file, or for a folder of them, and returns the files that it wrote.

    For one file, the ending of `out` gives the format. For a folder, `out` is a folder too.
    """
    fps = predictor.record.config.fps if fps is None else fps
    inputs = find_inputs(source)
    outputs = Outputs(
        inputs,
        out,
        predictor,
        {"fps": fps, **options},
        is_folder=source.is_dir(),
        has_times=fps is not None or all(origin_path(path).exists() for path in inputs.values()),
        file_format=file_format,
        pictures=Pictures(timeline, ethogram),
        overwrite=overwrite,
    )
    # Check all before writing any, so that one bad file leaves no half-filled folder.
    scratch = Scratch()
    opened = {
        name: predictor.open(path, scratch, **options) for name, path in outputs.pending.items()
    }
    # A short recording takes as long to reach the disk as to predict, so the two overlap.
    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(lambda: None)
        for name, each in opened.items():
            labels, rate = outputs.predict(each, fps), each.origin.video_fps if each.origin else fps
            writing.result()
            writing = writer.submit(outputs.write, name, labels, rate)
        writing.result()
    outputs.finish()
    return outputs.written


def find_inputs(source: Path) -> dict[str, Path]:
    """A feature file, or those of a folder, by their videos' names."""
    if not source.is_dir():
        return {features.video_name(source): source}
    inputs = feature_files(source).paths
    for first, *others in inputs.values():
        if others:
            raise DassError(f"{first}: {others[0].name} is for the same video; keep one of them")
    if not inputs:
        raise DassError(f"{source}: holds no file that ends in {', '.join(features.SUFFIXES)}")
    return {name: path for name, (path,) in inputs.items()}
