"""`dass check`."""

import dataclasses
import statistics
from pathlib import Path
from typing import Annotated

from rich import box
from rich.table import Table
from rich.text import Text

from dass.cli import common
from dass.cli.common import print_json, results
from dass.cli.flags import Flags, argument, flags_of, with_flags
from dass.data import checking
from dass.data.options import ReadOptions
from dass.errors import DassError


@with_flags(flags_of(ReadOptions))
def check(
    flags: Flags,
    data: Annotated[Path, argument("DATA", common.DATA_HELP)],
    as_json: common.AsJson = False,
) -> None:
    """List every problem of a data set, and summarise its classes and lengths."""
    checked = checking.check(data, **flags)
    if as_json:
        print_json(dataclasses.asdict(checked))
    else:
        _print_summary(checked)
        for style, lines in (("yellow", checked.notes), ("red", checked.problems)):
            for line in lines:
                results.print(Text(line, style), soft_wrap=True)
    if count := len(checked.problems):
        raise DassError(f"{data}: has {count} problem{'s' * (count > 1)}")
    common.say("No problems.")


def _print_summary(checked: checking.Checked) -> None:
    if not (lengths := list(checked.lengths.values())):
        return
    splits = "; ".join(f"{n}: {train} and {test}" for n, (train, test) in checked.splits.items())
    results.print(
        f"{len(lengths)} videos, {checked.channels} channels, {len(checked.classes)} classes.\n"
        f"Frames: {sum(lengths):,} in all; {min(lengths):,} to {max(lengths):,} a video, median "
        f"{statistics.median(lengths):,.0f}.\nTraining and test videos by split: {splits}. "
        f"Folds: {checked.folds}."
    )
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("Class", overflow="fold")
    for heading in ("Videos", "Segments", "Frames", "Share", "Median segment"):
        table.add_column(heading, justify="right")
    for each in checked.classes:
        counts = (f"{count:,}" for count in (each.videos, each.segments, each.frames))
        share = f"{each.frames / sum(lengths):.1%}"
        table.add_row(Text(each.name), *counts, share, f"{each.median_segment:,.0f}")
    results.print(table)
