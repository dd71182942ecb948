"""Sets each baseline beside the fused form of the same work."""

from dataclasses import dataclass

from benchmarks.work import FUSED


@dataclass(frozen=True)
class Row:
    work: str
    threads: int
    form: str
    seconds: float
    flops: float
    peak_flops: float
    memory: int | None


def peaks(rows: list[Row]) -> dict[int, float]:
    """By thread count, the best FMA rate measured at any time in the run."""
    return {row.threads: row.peak_flops for row in sorted(rows, key=lambda row: row.peak_flops)}


def _milliseconds(seconds: float) -> str:
    decimals = 2 if seconds < 0.01 else 1 if seconds < 0.1 else 0
    return f"{seconds * 1e3:.{decimals}f}"


def table(rows: list[Row]) -> list[str]:
    """Markdown, ready for docs/performance.md."""
    fused = {(row.work, row.threads): row for row in rows if row.form == FUSED}
    cells = [["Work", "Threads", "Form", "ms", "Fused is", "Share of peak", "Peak MB"]]
    for row in sorted(rows, key=lambda row: row.threads):
        ours = fused.get((row.work, row.threads))
        cells.append(
            [
                row.work,
                str(row.threads),
                row.form,
                _milliseconds(row.seconds),
                f"{row.seconds / ours.seconds:.1f}×" if ours and ours is not row else "",
                f"{row.flops / row.seconds / peaks(rows)[row.threads]:.0%}" if row.flops else "",
                "" if row.memory is None else f"{row.memory / 1e6:.0f}",
            ]
        )
    return markdown(cells)


def markdown(cells: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells]
