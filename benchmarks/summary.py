"""A measurement, and tables of them in Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks import docs
from benchmarks.work import FUSED, GRAPH


@dataclass
class Row:
    work: str
    form: str
    threads: int  # 0 on a GPU
    seconds: float
    # Each ratio is the median over the rounds, of times taken next to each other.
    against_fused: float = 1.0
    against_one_thread: float | None = None
    share: float | None = None
    peak_flops: float | None = None
    memory: int | None = None


def topic(test: str) -> str:
    """The table that a benchmark's rows go in."""
    return test.split("_")[1]


def duration(seconds: float, precise: bool = False) -> str:
    if seconds >= 10:
        return f"{seconds:.1f} s"
    decimals = (
        3 if seconds < 0.001 and precise else 2 if seconds < 0.01 else 1 if seconds < 0.1 else 0
    )
    return f"{seconds * 1e3:.{decimals}f} ms"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 2 else f"{ratio:.1f}×"


def table(rows: Sequence[Row]) -> list[str]:
    """A line for each form of each work. Columns that nothing fills are left out."""
    counts = sorted({row.threads for row in rows})
    heading = ["Work", "Form"]
    for count in counts:
        heading += [
            f"{count} thread{'s' * (count > 1)}" if count else "Time",
            "Fused is",
            "Share of peak",
        ]
    cells = [[*heading, "Peak MB"]]
    for work, form in dict.fromkeys((row.work, row.form) for row in rows):
        own = {row.threads: row for row in rows if (row.work, row.form) == (work, form)}
        memory = [f"{row.memory / 1e6:.0f}" for row in own.values() if row.memory is not None]
        figures = [cell for count in counts for cell in _figures(own.get(count))]
        cells.append([work if form == FUSED else "", form, *figures, "".join(memory)])
    columns = (column for column in zip(*cells, strict=True) if any(column[1:]))
    return markdown(zip(*columns, strict=True))


def brief_table(rows: Sequence[Row]) -> list[str]:
    """For a CPU: a line for each work, with its fastest baseline."""
    cells = [["Work", "1 thread", "Of peak", "Baseline", "Fused is", "2 threads", "Fused is", "MB"]]
    for work in dict.fromkeys(row.work for row in rows):
        own = [row for row in rows if row.work == work]
        one, two = ([row for row in own if row.threads == count] for count in (1, 2))
        (first, *ratio), (second, *more) = _against_the_fastest(one), _against_the_fastest(two)
        share = "".join(f"{row.share:.0%}" for row in one if row.share is not None)
        memory = [f"{r.memory / 1e6:.0f}" for r in own if r.form == FUSED and r.memory is not None]
        cells.append([work, first, share, *ratio, second, more[1], "".join(memory)])
    header, *lines = zip(*(own for own in zip(*cells, strict=True) if any(own[1:])), strict=True)
    return docs.table(header, lines)


def _against_the_fastest(rows: Sequence[Row]) -> tuple[str, str, str]:
    """The fused time, and the fastest baseline with its ratio."""
    time = "".join(duration(row.seconds) for row in rows if row.form == FUSED)
    if not (others := [row for row in rows if row.form != FUSED]):
        return time, "", ""
    best = min(others, key=lambda row: row.against_fused)
    return time, best.form, times(best.against_fused)


def _figures(row: Row | None) -> list[str]:
    if row is None:
        return ["", "", ""]
    ratio = "" if row.form in (FUSED, FUSED + GRAPH) else times(row.against_fused)
    return [
        duration(row.seconds, not row.threads),
        ratio,
        "" if row.share is None else f"{row.share:.0%}",
    ]


def markdown(cells: Iterable[Sequence[str]]) -> list[str]:
    lines = [list(line) for line in cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
