"""What a data set's recordings have in common, and what the user should know about them."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping

from dass.data.columns import describe_left_out
from dass.data.options import ReadOptions
from dass.data.orientation import Alignment, Recording
from dass.data.readers.lines import loosen
from dass.data.readers.tables import matches_any
from dass.data.spans import JOINT
from dass.errors import some

# Clocks whose rates differ by less than this share count as having one rate.
_RATE_SPREAD = 0.05
_MAX_FILE_NOTES = 20


def common_rate(recordings: Iterable[Recording], options: ReadOptions) -> float | None:
    """The frame rate that the tables' clocks or the label files give, if they agree."""
    rates = [
        rate for each in recordings if (rate := _clock_rate(each) or each.annotation.rate(options))
    ]
    if rates and max(rates) <= (1 + _RATE_SPREAD) * min(rates):
        return statistics.median_low(rates)
    return None


def _clock_rate(recording: Recording) -> float | None:
    return recording.file.timeline.rate if recording.file.timeline else None


def describe_recordings(
    recordings: Mapping[str, Recording],
    alignments: Mapping[str, Alignment],
    left_out: Mapping[str, str],
    options: ReadOptions,
) -> list[str]:
    notes = []
    trimmed = [
        f"{name} has {alignment.frames} frames and {count} labels"
        for name, alignment in alignments.items()
        if (count := recordings[name].annotation.count) not in (None, alignment.frames)
        and not options.label_fps
    ]
    if trimmed:
        notes.append(
            f"Features and labels differ in length in {len(trimmed)} of {len(alignments)} "
            f"videos ({trimmed[0]}), and were cut to the shorter."
        )
    by_heading = {
        name: "are named by --drop-column"
        if matches_any(name, options.drop_columns)
        else "hold text, times or frame numbers"
        for each in recordings.values()
        for name in each.file.left_out
    }
    notes += describe_left_out({**by_heading, **left_out})

    videos_by_note = defaultdict(list)
    for name, each in recordings.items():
        for note in each.file.timeline.notes if each.file.timeline else ():
            videos_by_note[note].append(name)
    notes += [f"{note}: {some(videos)}." for note, videos in videos_by_note.items()]
    rates = list(filter(None, map(_clock_rate, recordings.values())))
    if rates and max(rates) > (1 + _RATE_SPREAD) * min(rates):
        notes.append(f"The tables' clocks show {min(rates):g} to {max(rates):g} rows a second.")

    of_labels = [note for each in recordings.values() for note in each.annotation.notes]
    of_labels = list(
        dict.fromkeys(of_labels + [n for own in alignments.values() for n in own.notes])
    )
    if hidden := len(of_labels[_MAX_FILE_NOTES:]):
        of_labels[_MAX_FILE_NOTES:] = [f"There are {hidden:,} more notes like these."]
    return notes + of_labels


def describe_unmet(recordings: Iterable[Recording], options: ReadOptions) -> list[str]:
    """Names each class in the options that no label has, since it may be misspelt."""
    flags = {"ignore-class": options.ignore_classes, "prefer": options.prefer}
    named = [
        (flag, n) for flag, own in (flags | {"unknown": options.unknown}).items() for n in own or ()
    ]
    labels = {span.label for each in recordings for span in each.annotation.spans} if named else ()
    met = {"", *(loosen(part) for label in labels for part in label.split(JOINT))}
    return [f"No label matches --{flag} {n!r}." for flag, n in named if loosen(n) not in met]
