"""The settings that say how to read a data set."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Final, Literal, Self

from annotated_types import Ge, Le

from dass.files import names_a_table
from dass.settings import Positive, Settings, setting

CHANNELS_FIRST, FRAMES_FIRST = LAYOUTS = ("channels-first", "frames-first")
# The three ways to number frames: from 0 with the end excluded, from 0 with it included, and
# from 1 with it included.
FRAMES, INCLUSIVE, FROM_ONE, SECONDS = UNITS = (
    "frames",
    "frames-inclusive",
    "frames-from-1",
    "seconds",
)


BY_VIDEO, BY_TIME = "video", "time"
# In place of a split's number: every labelled video.
ALL: Final = "all"
SplitName = int | Literal["all"]
BACKGROUND, _ = GAPS = ("background", "unknown")
UNKNOWN_NAMES = ("unknown", "?")
# These flags are only for the commands that segment recordings.
TRACK_FLAGS, POSE_FLAGS = "Overlapping classes and unknown frames", "Poses"
FEATURE_FLAGS, LABEL_FLAGS, FOLD_FLAGS = "Reading features", "Reading labels", "Making splits"
GROUP_BY_HELP = (
    "Keeps each subject on one side of a split. Give a regular expression that finds the subject "
    "in a video's name, a .csv file of videos and subjects, or 'video' for folds by video. By "
    "default, subjects such as user01 or S1 are found in the names."
)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Settings):
    """How to read a data set, where its files do not say. Each field's text describes it."""

    layout: str | None = setting(
        None,
        "channels-first or frames-first, if the features' shape does not show which.",
        FEATURE_FLAGS,
        choices=LAYOUTS,
    )
    key: str | None = setting(
        None, "The name of the features' array, in a file that holds several.", FEATURE_FLAGS
    )
    fill_gaps: bool = setting(
        False, "Interpolate missing values, such as those of a hidden body part.", FEATURE_FLAGS
    )
    fps: Positive | None = setting(
        None, "Feature frames per second, for labels and predictions in seconds.", FEATURE_FLAGS
    )
    keep_columns: list[str] | None = setting(
        None,
        "A table's column to use as a feature, by name or by a pattern such as 'acc_*'. "
        "Repeatable. By default all but times, counters, text and copies of the labels.",
        FEATURE_FLAGS,
        flag="--column",
    )
    drop_columns: list[str] | None = setting(
        None,
        "A table's column to ignore, by name or pattern. Repeatable. An ignored frame or time "
        "column does not place the rows.",
        FEATURE_FLAGS,
        flag="--drop-column",
    )
    label_column: str | None = setting(
        None, "The heading of the column that holds the labels, in a table of labels.", LABEL_FLAGS
    )
    video_column: str | None = setting(
        None,
        "The heading of the column that names the videos, if a table has several.",
        LABEL_FLAGS,
    )
    label_fps: Positive | None = setting(
        None,
        "The frame rate at which the labels count frames, if the features have another.",
        LABEL_FLAGS,
    )
    units: str | None = setting(
        None,
        "The units of segments' starts and ends, if the file does not show them: frames (from 0, "
        "the end excluded), frames-inclusive, frames-from-1 or seconds.",
        LABEL_FLAGS,
        choices=UNITS,
    )
    tracks: list[str] | None = setting(
        None, "The ELAN tier or BORIS subject to read. Repeatable.", LABEL_FLAGS, flag="--track"
    )
    background: list[str] | None = setting(
        None,
        "A class that edit and F1 leave out. Repeat it for more, or give '' for none. The first "
        "also labels the frames between segments. By default the class called background.",
        LABEL_FLAGS,
    )
    ignore_classes: list[str] | None = setting(
        None,
        "A label to read as if it were not there, such as a marker. Repeatable.",
        LABEL_FLAGS,
        flag="--ignore-class",
    )
    prefer: list[str] | None = setting(
        None,
        "A class that wins where labels overlap. Repeat it to rank several, the strongest first.",
        LABEL_FLAGS,
    )
    multi_label: bool = setting(
        False, "Give each class a track of its own, so that classes may overlap.", TRACK_FLAGS
    )
    unknown: list[str] | None = setting(
        None,
        "A label that marks frames as not annotated. Repeat it for more, or give '' for none. By "
        f"default {' and '.join(UNKNOWN_NAMES)}, unless mapping.txt lists them as classes.",
        TRACK_FLAGS,
    )
    gaps: str = setting(
        BACKGROUND,
        "What frames without a label are: background, or unknown if nobody annotated them.",
        TRACK_FLAGS,
        choices=GAPS,
    )
    poses: bool | None = setting(
        None,
        "Turn tracked points into distances and speeds. By default on for DeepLabCut's and "
        "SLEAP's files, and for any table whose points have a likelihood.",
        POSE_FLAGS,
    )
    min_likelihood: Annotated[float, Ge(0), Le(1)] = setting(
        0.3, "A point with a lower likelihood stays where it was last seen.", POSE_FLAGS
    )
    folds: Annotated[int, Ge(2)] | None = setting(
        None, "How many splits to make, if the data set has none. By default 5.", FOLD_FLAGS
    )
    group_by: str | None = setting(
        None,
        f"{GROUP_BY_HELP} 'time' cuts each recording into consecutive parts, one for each fold. "
        "That is the default for a single recording.",
        FOLD_FLAGS,
        is_path=names_a_table,
    )

    @property
    def gap_class(self) -> str:
        return next(filter(None, self.background or []), BACKGROUND)

    def among(self, classes: Iterable[str]) -> Self:
        """With the default marks of unknown frames, except those that are the names of classes."""
        names = {name.casefold() for name in classes}
        if self.unknown is not None or names.isdisjoint(UNKNOWN_NAMES):
            return self
        return replace(self, unknown=[mark for mark in UNKNOWN_NAMES if mark not in names])

    def for_run(self, columns: list[str] | None) -> Self:
        """For files that must give a trained run's columns, whatever they would be used for now."""
        return replace(self, keep_columns=columns or None)

    def for_features(self) -> "ReadOptions":
        """The options that a run applies to any new feature file."""
        return ReadOptions(key=self.key, fill_gaps=self.fill_gaps, drop_columns=self.drop_columns)

    def reading(self) -> "ReadOptions":
        """Only these options, from a subclass that has more."""
        return ReadOptions(**{f.name: getattr(self, f.name) for f in fields(ReadOptions)})
