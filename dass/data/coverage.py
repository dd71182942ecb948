"""Says how much of a data set is labelled, and warns if the labels look partial."""

from collections.abc import Mapping

import numpy as np

from dass.data.options import BACKGROUND, ReadOptions
from dass.data.orientation import Alignment
from dass.data.readers.lines import loosen
from dass.data.spans import Span
from dass.data.videos import Video
from dass.errors import some
from dass.metrics.labelling import UNKNOWN, track_of

# A gap at either end stands out if it is this share of its video, and this many usual gaps.
_LONG_SHARE, _LONG_FACTOR = 0.4, 20
# With smaller shares of gaps, annotations are taken to be complete.
_BESIDE_BACKGROUND, _BESIDE_CLASSES = 0.2, 0.4
# Gaps look like the labelled frames if they differ less from them than this share of what a
# class does. Real background differs about as much as a class.
_ALIKE = 0.2
_SAMPLED_FRAMES, _SAMPLED_VIDEOS = 8192, 64


def describe_coverage(
    videos: Mapping[str, Video],
    alignments: Mapping[str, Alignment],
    classes: int,
    options: ReadOptions,
) -> list[str]:
    notes, frames = [], sum(len(video.labels) for video in videos.values())
    values = sum(video.labels.size for video in videos.values())
    if unknown := sum(np.count_nonzero(video.labels == UNKNOWN) for video in videos.values()):
        notes.append(
            f"{_percent(unknown / values)} of the labels are unknown, and neither training nor any "
            "score counts them."
        )
    spans = [span for name in videos for span in alignments[name].spans]
    has_background = any(
        not span.is_gap and loosen(span.label) == loosen(options.gap_class) for span in spans
    )
    if not (share := sum(span.end - span.start for span in spans if span.is_gap) / max(1, frames)):
        return notes
    if options.gaps != BACKGROUND:
        never = "No frame is labelled as background, so a model will find a class in every frame."
        return notes + [never] * (not has_background)
    notes.append(
        f"{_percent(share)} of the frames have no label, and count as {options.gap_class}. If "
        "nobody annotated them, pass --gaps unknown."
    )
    if has_background and share > _BESIDE_BACKGROUND:
        sign = f"other frames are labelled as {options.gap_class}, and these are not"
    elif silent := _with_long_gaps({name: alignments[name] for name in videos}):
        sign = f"there are no labels for a long stretch of {some(silent, 5)}"
    elif share > _BESIDE_CLASSES and _gaps_look_labelled(videos, alignments, classes):
        sign = "the frames without a label look like those that have one"
    else:
        return notes
    return [
        *notes,
        f"Warning: the labels look partial, since {sign}. A model would learn to predict "
        f"{options.gap_class} where the annotation stopped. Mark such stretches as unknown, or "
        "pass --gaps unknown.",
    ]


def _percent(share: float) -> str:
    return "Under 1%" if share < 0.01 else f"{share:.0%}"


def _with_long_gaps(alignments: Mapping[str, Alignment]) -> list[str]:
    usual = np.median(
        [s.end - s.start for own in alignments.values() for s in own.spans if s.is_gap]
    )

    def stands_out(spans: list[Span]) -> bool:
        longest = max((span.end - span.start) * span.is_gap for span in (spans[0], spans[-1]))
        least = _LONG_FACTOR * usual if spans[1:] else 0
        return bool(longest > max(least, _LONG_SHARE * spans[-1].end))

    return [name for name, own in alignments.items() if stands_out(own.spans)]


def _gaps_look_labelled(
    videos: Mapping[str, Video], alignments: Mapping[str, Alignment], classes: int
) -> bool:
    """Compares mean features. Gaps that hide bouts have nearly the mean of the labelled bouts."""
    chosen = list(videos.values())[:: -(-len(videos) // _SAMPLED_VIDEOS)]
    step = -(-sum(len(video.labels) for video in chosen) // _SAMPLED_FRAMES)
    spans = [alignments[video.name].spans for video in chosen]
    in_gap = np.concatenate(
        [
            np.repeat([s.is_gap for s in own], [int(s.end - s.start) for s in own])[::step]
            for own in spans
        ]
    )
    if in_gap.all() or not in_gap.any():
        return False
    x = np.concatenate([video.stored.every(step).read() for video in chosen], 1, dtype=np.float64)
    x = (x - x[:, ~in_gap].mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-12)
    labels = np.concatenate([video.labels[::step] for video in chosen])
    members = [own for k in range(classes) if (own := (track_of(labels, k) == 1) & ~in_gap).any()]
    distances = [np.square(x[:, own].mean(1)).sum() for own in members]
    usual = np.average(distances, weights=[own.sum() for own in members]) if members[1:] else 0
    return bool(np.square(x[:, in_gap].mean(1)).sum() < _ALIKE * usual)
