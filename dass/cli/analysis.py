"""`dass summarize` and `dass review`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from dass import analysis
from dass.cli.common import Run, computing, results, say, say_notes
from dass.cli.flags import (
    DEVICE,
    FEATURES,
    LABELS,
    OVERWRITE,
    UNKNOWN_FRAMES,
    Flags,
    argument,
    flag,
    with_flags,
)
from dass.report.tables import plain_table

_SOURCE_HELP = "A run; or a label file, a folder of them, or a data set."
_OTHER_HELP = (
    "For a run: features, videos or a data set, by default its test videos. For labels: another "
    "rater's labels, or predictions."
)
_GROUPS_HELP = (
    "A .csv file of videos and their groups, or a regular expression that finds the group."
)
_AGREEMENT = {"label": "Label", "videos": "Videos", "first_bouts": "Bouts", "second_bouts": "and"}
_AGREEMENT |= {"kappa": "Kappa", "frame_f1": "Frame F1", "f1_50": "F1@50"}
_AGREEMENT |= {"bouts_correlation": "r, bouts", "total_correlation": "r, time"}
_QUEUE = {
    "video": "Video",
    "label": "Label",
    "start_frame": "Start frame",
    "end_frame": "End frame",
}
_QUEUE |= {"confidence": "Confidence", "alternative": "Alternative"}
_SHOWN = 10

_Out = Annotated[Path, typer.Option(help="The .csv file to write.")]


@with_flags(
    OVERWRITE | DEVICE | FEATURES | LABELS | UNKNOWN_FRAMES,
    bin_size=flag(float, "Give a row for each stretch of this many seconds.", name="--bin"),
    min_bout=flag(float, "Leave out bouts that last fewer seconds than this."),
    group_by=flag(str, _GROUPS_HELP),
    raters=flag(list[str], "A rater in the label file. Repeat it to compare them.", name="--rater"),
    ethogram=flag(Path, "Also draw every recording, in this .pdf, .svg or .png file."),
)
def summarize(
    flags: Flags,
    source: Annotated[Path, argument("RUN_OR_LABELS", _SOURCE_HELP)],
    out: _Out,
    other: Annotated[Path | None, argument("[INPUT]", _OTHER_HELP)] = None,
) -> None:
    """Count and time each behaviour's bouts in each recording, and compare two sets of labels."""
    # Labels alone need no torch, which takes seconds to import.
    with computing(flags) if "threads" in flags else nullcontext():
        summary = analysis.summarize(source, other, out=out, **flags)
    for pair in dict.fromkeys((row["first"], row["second"]) for row in summary.agreement):
        rows = [row for row in summary.agreement if (row["first"], row["second"]) == pair]
        results.print(f"Agreement of {pair[0]} and {pair[1]}", style="bold", markup=False)
        cells = ([row[key] for key in _AGREEMENT] for row in rows)
        results.print(plain_table(list(_AGREEMENT.values()), cells, 2))
    say_notes(summary.notes)
    say(f"Wrote {', '.join(map(str, summary.written))}.")


@with_flags(OVERWRITE | DEVICE | FEATURES, top=flag(int, "Keep only this many stretches."))
def review(
    flags: Flags,
    run: Run,
    source: Annotated[Path, argument("INPUT", "A feature file or video, a folder, or a data set.")],
    out: _Out,
) -> None:
    """Rank the predicted stretches that are most worth checking, across recordings."""
    with computing(flags):
        rows = analysis.review(run, source, out, **flags)
    cells = ([row[key] for key in _QUEUE] for row in rows[:_SHOWN])
    results.print(plain_table(list(_QUEUE.values()), cells, 2))
    say(f"Wrote {len(rows):,} stretches to {out}, the least confident first.")
