"""The speed that the project aims for, beside what was measured."""

from collections.abc import Sequence

from benchmarks import docs
from benchmarks.summary import Row, times
from benchmarks.work import FUSED


def table(rows: Sequence[Row]) -> list[str]:
    def row(work: str, form: str = FUSED, threads: int = 1) -> Row:
        return next(r for r in rows if (r.work, r.form, r.threads) == (work, form, threads))

    def baselines(work: str) -> list[Row]:
        return [r for r in rows if r.work == work and r.form != FUSED and r.threads == 1]

    def share(title: str, work: str, goal: float) -> list[str]:
        value = row(work).share or 0
        return [title, f"{goal:.0%} of peak", f"{value:.0%}", _verdict(value >= goal)]

    def faster(title: str, work: str, goal: float) -> list[str]:
        if not baselines(work):  # skipped for want of its data
            return [title, f"{goal:g}×", "", "Not measured"]
        best = min(baselines(work), key=lambda r: r.against_fused)
        value = best.against_fused
        return [title, f"{goal:g}× {best.form}", times(value), _verdict(value >= goal)]

    def memory(frames: int, form: str = FUSED) -> int:
        return row(f"T={frames}", form).memory or 0

    def at_most(title: str, value: float, goal: float) -> list[str]:
        return [title, f"{goal:g}× at most", times(value), _verdict(value <= goal)]

    sweep = [r for r in rows if r.work.startswith("Layer") and r.form != FUSED]
    lost = sum(r.against_fused < 1 for r in sweep)
    cells = [
        ["Work", "Goal", "Measured", ""],
        share("DASS step", "DASS", 0.7),
        faster("DASS step", "DASS", 7),
        share("DASS step, T=1000", "DASS, T=1000", 0.55),
        faster("LTAM", "LTAM, T=6000", 4),
        *(share(f"Layer, C={c}", f"Layer, C={c}", 0.65) for c in (32, 128, 256, 512)),
        [
            "Layer, any size",
            "Never slower",
            f"Slower in {lost} of {len(sweep)}",
            _verdict(not lost),
        ],
        faster("ASFormer step", "ASFormer", 5),
        faster("DASS inference", "`dass`, T=6000", 2),
        at_most("Step's memory, of the listed form's", memory(6000) / memory(6000, "unfold"), 0.2),
        at_most("T=60,000: time", row("Ten times the length", "T=60000").against_fused, 11),
        at_most("T=60,000: memory", memory(60_000) / memory(6000), 11),
        faster("50 epochs on GTEA", "50 epochs on GTEA split 1", 4),
    ]
    for both in (r for r in rows if (r.work, r.form, r.threads) == ("DASS", FUSED, 2)):
        gain = both.against_one_thread or 0
        cells.append(["DASS step, two threads", "1.8× one", times(gain), _verdict(gain >= 1.8)])
    return docs.table(cells[0], cells[1:])


def _verdict(met: bool) -> str:
    return "Met" if met else "**Missed**"
