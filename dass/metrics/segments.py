import itertools
from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

Label = TypeVar("Label", bound=Hashable)


class Segment(NamedTuple, Generic[Label]):
    label: Label
    start: int
    end: int  # exclusive


def segments(labels: Iterable[Label]) -> list[Segment[Label]]:
    """The maximal runs of one label."""
    runs, start = [], 0
    for label, run in itertools.groupby(labels):
        end = start + len(list(run))
        runs.append(Segment(label, start, end))
        start = end
    return runs
