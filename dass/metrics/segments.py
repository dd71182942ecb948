import itertools
from collections.abc import Hashable, Iterable
from typing import NamedTuple


class Segment(NamedTuple):
    label: Hashable
    start: int
    end: int  # exclusive


def segments(labels: Iterable[Hashable]) -> list[Segment]:
    """The maximal runs of one label."""
    runs, start = [], 0
    for label, run in itertools.groupby(labels):
        end = start + len(list(run))
        runs.append(Segment(label, start, end))
        start = end
    return runs
