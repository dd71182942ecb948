"""A tidy table of each recording's bouts, from labels, from a run's predictions, or from both."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dass.analysis.bouts import Track, agreement, bins_of, measures, without_brief_bouts
from dass.analysis.sources import Source, is_run, predictions, read_source
from dass.data.annotations import ASK_FOR_FPS
from dass.data.classes import NameIndex
from dass.data.folder import LABEL_FOLDERS
from dass.data.options import ALL, ReadOptions
from dass.data.overlaps import LabelRules
from dass.data.splits import spelled_groups
from dass.errors import DassError, some
from dass.files import refuse_existing
from dass.report.figures import check_picture
from dass.report.label_files import subfolder
from dass.report.tables import check_table, write_table
from dass.report.timeline import write_timeline

LABELS, PREDICTION = "labels", "prediction"


@dataclass(frozen=True)
class Summary:
    """The result of `summarize`. Each list has a dict for each row, as `pandas.DataFrame` takes.

    Attributes:
        bouts: A row for each video, label and any bin and source.
        agreement: A row for each label and pair of sources. Empty if there is one source.
        notes: Remarks for the user.
        written: The files that were written.
    """

    bouts: list[dict[str, Any]]
    agreement: list[dict[str, Any]]
    notes: list[str]
    written: list[Path]


def summarize(
    source: Path | str,
    other: Path | str | None = None,
    *,
    out: Path | str | None = None,
    bin_size: float | None = None,
    min_bout: float = 0,
    group_by: str | None = None,
    raters: Sequence[str] = (),
    ethogram: Path | str | None = None,
    overwrite: bool = False,
    device: str | None = None,
    **options: Any,
) -> Summary:
    """Counts and times the bouts of each label in each recording.

    Args:
        source: A run; or a label file, a folder of them, or a data set.
        other: For a run, what to predict: features, videos, or a data set, whose labels are then
            summarised too. By default the run's test videos and their labels. For labels, a second
            set of labels.
        out: The .csv file to write. The agreement goes beside it, with `_agreement` in its name.
        bin_size: Gives a row for each stretch of this many seconds.
        min_bout: Bouts shorter than this many seconds count as if they had not occurred.
        group_by: A table of videos and their groups, or a regular expression that finds the group.
        raters: Two or more raters of one label file, each of whom is a source.
        ethogram: A .pdf, .svg or .png file to draw every recording in.
        overwrite: Whether to replace files that exist.
        device: "cpu", "cuda" or "cuda:N", for a run. By default a GPU if there is one.
        **options: Fields of `ReadOptions`, such as `fps`. Without any times, lengths are in frames.
    """
    source, other = Path(source), Path(other) if other else None
    if not (bin_size is None or 0 < bin_size < float("inf")) or not min_bout >= 0:
        raise DassError("--bin must be above 0, and --min-bout must be 0 or more")
    if raters and (other or is_run(source)):
        raise DassError("--rater is for one set of labels that has several raters")
    table = Path(out) if out else None
    beside = table and table.with_stem(f"{table.stem}_agreement")
    for path in (source, other) if table else ():
        check_table(table, overwrite, path)
    check_picture(Path(ethogram) if ethogram else None, overwrite)
    if beside and (raters or other or is_run(source)):
        refuse_existing(beside, overwrite, other or source)

    if is_run(source):
        sources = _of_a_run(source, other, device, options)
    else:
        sources = _of_files(source, other, raters, ReadOptions(**options))
    if not any(own.classes for own in sources):
        raise DassError(f"{source}: has no class but background, so there are no bouts")
    classes, unit = _harmonise(sources, min_bout), _unit(sources)
    rows = _bout_rows(sources, classes, bin_size, group_by, unit)
    pairs = itertools.combinations(sources, 2)
    agreed = [row for pair in pairs for row in _agreement_rows(*pair, classes, unit)]
    notes = [note for own in sources for note in own.notes] + _describe(sources, unit)

    written = []
    for path, content in ((table, rows), (beside, agreed)):
        if path and content:
            write_table(path, content)
            written.append(path)
    if ethogram:
        shown = {own.name: own.videos for own in sources}
        write_timeline(Path(ethogram), shown, classes=classes, is_ethogram=True)
        written.append(Path(ethogram))
    return Summary(rows, agreed, list(dict.fromkeys(notes)), written)


def _of_files(
    path: Path, other: Path | None, raters: Sequence[str], options: ReadOptions
) -> list[Source]:
    if raters:
        return [read_source(name, path, replace(options, tracks=[name])) for name in raters]
    if other is None:
        return [read_source(LABELS, path, options)]
    names = (path.stem, other.stem) if path.stem != other.stem else (str(path), str(other))
    first, second = (
        read_source(n, own, options) for n, own in zip(names, (path, other), strict=True)
    )
    if path.is_file() and other.is_file() and len(first.videos) == len(second.videos) == 1:
        # As in `dass score`, two files of one video each are compared whatever their names.
        second.rename(dict(zip(second.videos, first.videos, strict=True)))
    return [first, second]


def _of_a_run(
    run: Path, path: Path | None, device: str | None, options: dict[str, Any]
) -> list[Source]:
    from dass.inference.evaluation import evaluate_run
    from dass.inference.predictor import load

    predictor = load(run, device)
    config = predictor.record.config
    reading = config.reading().among(predictor.classes).overridden(options)
    classes = list(
        filter(LabelRules(replace(reading, multi_label=True)).is_class, predictor.classes)
    )
    if path is None:
        if config.split == ALL or not config.data:
            raise DassError(f"{run}: has no test videos; name the INPUT to summarise")
        result = evaluate_run(run, device=device, **options)
        sides = {LABELS: result.comparison.true, PREDICTION: result.comparison.predicted}
        notes = [f"These are the test videos of split {config.split}; name an INPUT for others."]
        return [
            Source(
                name, {v: own.at_rate(reading.fps) for v, own in side.items()}, classes, notes=notes
            )
            for name, side in sides.items()
        ]
    predicted = Source(PREDICTION, {}, classes, notes=predictor.notes)
    for name, labels, is_learned in predictions(predictor, path, **options):
        predicted.videos[name] = replace(labels, probabilities=None)
        predicted.learned |= {name} if is_learned else set()
    if not (path.is_dir() and subfolder(path, *LABEL_FOLDERS)):
        return [predicted]
    return [read_source(LABELS, path, reading), predicted]


def _harmonise(sources: list[Source], min_bout: float) -> list[str]:
    """Gives all sources the same spellings and tracks, and returns the classes."""
    classes: list[str] = []
    videos: list[str] = []
    for own in sources:
        known, named = NameIndex(classes), NameIndex(videos)
        own.rename({video: named.spelling(video) or video for video in own.videos})
        for video, labels in own.videos.items():
            own.videos[video] = replace(
                labels, classes=[known.spelling(n) or n for n in labels.classes]
            )
        classes += [name for name in own.classes if known.find(name) is None]
        videos += [video for video in own.videos if named.find(video) is None]
    for own in sources:
        own.videos = {
            v: without_brief_bouts(each, classes, min_bout) for v, each in own.videos.items()
        }
    return classes


def _unit(sources: list[Source]) -> str:
    timed = {
        labels.times is not None: video for own in sources for video, labels in own.videos.items()
    }
    if len(timed) > 1:
        raise DassError(
            f"{timed[False]}: its labels count frames, and others seconds; {ASK_FOR_FPS}"
        )
    return "seconds" if True in timed else "frames"


def _tracks(sources: Sequence[Source], video: str, name: str) -> dict[str, Track]:
    """By source. One that knows how long the video is tells the others."""
    found = {
        own.name: Track.of(own.videos[video], name, video in own.open_ended)
        for own in sources
        if video in own.videos
    }
    length = max(track.length for track in found.values())
    is_open = all(track.is_open_ended for track in found.values())
    return {
        source: own.lasting(length)._replace(is_open_ended=is_open) for source, own in found.items()
    }


def _bout_rows(
    sources: list[Source], classes: list[str], size: float | None, group_by: str | None, unit: str
) -> list[dict[str, Any]]:
    videos = list(dict.fromkeys(video for own in sources for video in own.videos))
    groups, rows = spelled_groups(group_by, videos), []
    for video, name in itertools.product(videos, classes):
        for source, track in _tracks(sources, video, name).items():
            for start, end in bins_of(track.length, size, video):
                row: dict[str, Any] = {"video": video} | (
                    {"group": groups[video]} if group_by else {}
                )
                row |= {"source": source} if sources[1:] else {}
                row |= {f"bin_start_{unit}": start, f"bin_end_{unit}": end} if size else {}
                rows.append(row | {"label": name} | measures(track, start, end, unit))
    return rows


def _agreement_rows(
    first: Source, second: Source, classes: list[str], unit: str
) -> list[dict[str, Any]]:
    videos = [v for v in first.videos if v in second.videos and v not in second.learned]
    rows = []
    for name in classes if videos else ():
        tracks = (_tracks([first, second], video, name) for video in videos)
        found = agreement([(own[first.name], own[second.name]) for own in tracks], unit)
        rows.append({"label": name, "first": first.name, "second": second.name} | found)
    return rows


def _describe(sources: list[Source], unit: str) -> list[str]:
    notes = ["There are no times, so lengths are in frames; pass --fps for seconds."] * (
        unit == "frames"
    )
    closed = {video for own in sources for video in own.videos if video not in own.open_ended}
    if open_ended := sorted({video for own in sources for video in own.open_ended} - closed):
        notes.append(
            f"No file gives the length of {some(open_ended, 3)}, so each ends with its last label."
        )
    for first, second in itertools.combinations(sources, 2):
        if learned := [video for video in first.videos if video in second.learned]:
            notes.append(f"The agreement leaves out the run's training videos: {some(learned, 5)}.")
        if not first.videos.keys() & second.videos.keys():
            notes.append(
                f"{first.name} and {second.name} have no video in common, so there is no "
                "agreement. --video-column says which column of a table names the videos."
            )
    return notes
