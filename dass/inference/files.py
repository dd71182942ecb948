"""Predicts from feature files, and writes the segments to files."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dass.data import features
from dass.data.features import Scratch
from dass.data.folder import feature_files
from dass.data.origins import origin_path
from dass.errors import DassError
from dass.files import read_text, refuse_existing, visible_files
from dass.inference.predictor import Predictor
from dass.report import predictions
from dass.report.predictions import TimedSegment
from dass.report.timeline import MAX_VIDEOS, check_picture, write_timeline

_JOURNAL = ".dass-unfinished"


class Outputs:
    """The output file of each input. The constructor refuses any that cannot be written.

    Until a folder is finished, a journal in it lists the outputs so far, and what each was made
    from. Repeating the command then leaves only the others `pending`.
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
        timeline: Path | None,
        overwrite: bool,
    ) -> None:
        ending = out.suffix.lower().removeprefix(".")
        if is_folder and ending in predictions.FORMATS and not out.is_dir():
            raise DassError(
                f"{out}: for a folder of inputs, give a folder as --out, and --format {ending}"
            )
        self.format, self.timeline = file_format or ("txt" if is_folder else ending), timeline
        predictions.check_format(out, self.format, predictor.classes, has_times)
        ending = "" if self.format == "mstcn" else f".{self.format}"
        self.targets = {name: out / f"{name}{ending}" if is_folder else out for name in inputs}
        self._journal = out / _JOURNAL if is_folder else None
        job = _digest_of(predictor, sorted(options.items()), self.format) if is_folder else ""
        self._entries = {
            name: f"{job} {json.dumps(name)} {_stamp(path)}"
            for name, path in inputs.items()
            if is_folder
        }
        is_unfinished = self._journal and self._journal.is_file()
        noted = set(read_text(out / _JOURNAL).splitlines() if is_unfinished else ()) - {""}
        self._ours = {entry.rpartition(" ")[0] for entry in noted}
        self.pending: dict[str, Path] = {}
        self.written: list[Path] = []
        for number, (name, target) in enumerate(self.targets.items()):
            entry, is_drawn = self._entries.get(name, ""), timeline and number < MAX_VIDEOS
            refuse_existing(
                target, overwrite or entry.rpartition(" ")[0] in self._ours, inputs[name]
            )
            if entry in noted and target.exists() and not is_drawn:
                self.written.append(target)
            else:
                self.pending[name] = inputs[name]
        check_picture(timeline, overwrite)
        self._overwrite = overwrite
        self._shown: dict[str, list[str]] = {}

    def write(self, name: str, segments: list[TimedSegment], fps: float | None) -> None:
        if self._journal:
            # The entry comes first, so that a kill cannot leave an output that is not listed. An
            # older output must then not pass for this one.
            if self._overwrite or self._entries[name].rpartition(" ")[0] in self._ours:
                self.targets[name].unlink(missing_ok=True)
            self._journal.parent.mkdir(parents=True, exist_ok=True)
            with self._journal.open("a", encoding="utf-8") as file:
                file.write(f"\n{self._entries[name]}")
        predictions.write_segments(self.targets[name], self.format, segments, name, fps)
        self.written.append(self.targets[name])
        if self.timeline and len(self._shown) < MAX_VIDEOS:
            self._shown[name] = predictions.by_frame(segments)

    def finish(self) -> None:
        if self.timeline and self._shown:
            shown, found = len(self._shown), len(self.written)
            title = f"The first {shown} of {found} videos" if shown < found else ""
            write_timeline(self.timeline, self._shown, title=title)
        if self._journal and len(self.written) == len(self.targets):
            self._journal.unlink(missing_ok=True)


def _digest_of(predictor: Predictor, *details: object) -> str:
    digest = hashlib.sha256(repr((predictor.record, details)).encode())
    for tensor in (*predictor.model.state_dict().values(), *predictor.normalization.values()):
        digest.update(tensor.numpy(force=True).tobytes())
    return digest.hexdigest()[:16]


def _stamp(path: Path) -> str:
    """Changes whenever the file, or any file of the folder, is written."""
    states = [own.stat() for own in (visible_files(path) if path.is_dir() else [path])]
    return (
        f"{sum(s.st_size for s in states)}-{max(max(s.st_mtime_ns, s.st_ctime_ns) for s in states)}"
    )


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
        predictor,
        {"fps": fps, **options},
        is_folder=source.is_dir(),
        has_times=fps is not None or all(origin_path(path).exists() for path in inputs.values()),
        file_format=file_format,
        timeline=timeline,
        overwrite=overwrite,
    )
    # Check all before writing any, so that one bad file leaves no half-filled folder.
    scratch = Scratch()
    opened = {
        name: predictor.open(path, scratch, **options) for name, path in outputs.pending.items()
    }
    for name, each in opened.items():
        rate = each.origin.video_fps if each.origin else fps
        outputs.write(name, predictor.segments(each, fps=fps), rate)
    outputs.finish()
    return outputs.written


def _inputs(source: Path) -> dict[str, Path]:
    inputs = feature_files(source).paths
    for first, *others in inputs.values():
        if others:
            raise DassError(f"{first}: {others[0].name} is for the same video; keep one of them")
    if not inputs:
        raise DassError(f"{source}: holds no file that ends in {', '.join(features.SUFFIXES)}")
    return {name: path for name, (path,) in inputs.items()}
