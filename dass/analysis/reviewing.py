"""Ranks the stretches of a run's predictions that a person should check first."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dass.analysis.sources import predictions
from dass.errors import DassError
from dass.inference.predictor import load
from dass.metrics.labelling import Labelling, stretches
from dass.report.predictions import TimedSegment, timed_segments
from dass.report.tables import check_table, write_table

# A class that was not predicted may have been missed where its probability stays above this, for
# at least this share of the recording's median segment.
_PLAUSIBLE, _LEAST_SHARE = 0.3, 0.1


def review(
    run: Path | str,
    source: Path | str,
    out: Path | str | None = None,
    *,
    top: int | None = None,
    overwrite: bool = False,
    device: str | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Predicts for some recordings, and ranks all their stretches, the least confident first.

    A stretch is a predicted segment, or a place where a class was nearly predicted.

    Args:
        run: The run's folder.
        source: A feature file or video, a folder of them, or a data set.
        out: The .csv file to write.
        top: How many stretches to keep. By default all.
        overwrite: Whether to replace `out` if it exists.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        **options: `fps`, `layout`, `key`, `fill_gaps` and `drop_columns`, as for a data set.

    Returns:
        A dict for each stretch, with `rank`, `video`, the fields of a predicted segment, the
        likeliest `alternative` to its label, and that one's `alternative_confidence`.
    """
    check_table(Path(out) if out else None, overwrite, Path(source))
    if top is not None and top < 1:
        raise DassError(f"--top must be 1 or more, not {top}")
    predictor, rows = load(run, device), []
    for video, labels, _ in predictions(predictor, Path(source), every_class=True, **options):
        segments = timed_segments(labels, predictor.background)
        found = [(own, *_alternative(labels, own, predictor.background)) for own in segments]
        for own, other, chance in [*found, *_near_misses(labels, segments, predictor.background)]:
            rows.append(
                {
                    "video": video,
                    **own._asdict(),
                    "alternative": other,
                    "alternative_confidence": chance,
                }
            )
    rows.sort(key=lambda row: row["confidence"])
    rows = [{"rank": rank} | row for rank, row in enumerate(rows[:top], start=1)]
    if out:
        write_table(Path(out), rows)
    return rows


def _alternative(labels: Labelling, segment: TimedSegment, background: str) -> tuple[str, float]:
    assert labels.probabilities is not None
    if labels.is_multi_label and segment.label != background:
        return background, 1 - segment.confidence
    means = labels.probabilities[segment.start_frame : segment.end_frame].mean(0, dtype=float)
    others = [
        (mean, name)
        for name, mean in zip(labels.classes, means.tolist(), strict=True)
        if name != segment.label
    ]
    mean, name = max(others, default=(0.0, ""))
    return name, mean


def _near_misses(
    labels: Labelling, segments: list[TimedSegment], background: str
) -> Iterator[tuple[TimedSegment, str, float]]:
    """A long segment can be confident on average, and still hide a bout."""
    assert labels.probabilities is not None
    least = _LEAST_SHARE * np.median([own.end_frame - own.start_frame for own in segments])
    for index in np.flatnonzero(labels.probabilities.max(0) > _PLAUSIBLE).tolist():
        name, chances = labels.classes[index], labels.probabilities[:, index]
        is_predicted = labels.track(name) == 1
        for start, end in stretches((chances > _PLAUSIBLE) | is_predicted).tolist():
            if is_predicted[start:end].any() or end - start < least:
                continue
            chance = float(chances[start:end].mean())
            label, confidence = background, 1 - chance
            if not labels.is_multi_label:
                own = labels.values[start:end]
                if own.min() != own.max():
                    continue
                label, confidence = (
                    labels.classes[own[0]],
                    float(labels.probabilities[start:end, own[0]].mean()),
                )
            times = (None, None) if labels.times is None else labels.times[[start, end]].tolist()
            yield TimedSegment(label, start, end, times[0], times[1], confidence), name, chance
