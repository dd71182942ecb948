"""Rewrites the figures of docs/performance.md, and its plot, from the benchmarks' output.

    python -m benchmarks.page build/benchmark.json

Given several files, a later one replaces the benchmarks that it repeats. Each of the page's blocks
names an instruction set, and only those of the measured one change. A GPU's go to docs/gpu.md.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import docs, goals, summary
from benchmarks.summary import Row
from benchmarks.work import FUSED

_GOALS_ARE_FOR = "avx512"
_FORMS = {FUSED: "DASS, fused", "FFT": "PyTorch, FFT form", "unfold": "PyTorch, as listed"}


def main(paths: list[str]) -> None:
    outputs = [json.loads(Path(path).read_text(encoding="utf-8")) for path in paths]
    tests = {test["name"]: test for output in outputs for test in output["benchmarks"]}
    groups: dict[str, list[Row]] = defaultdict(list)
    for name, test in tests.items():
        own = [Row(**row) for row in test["extra_info"]["rows"]]
        groups[summary.topic(name) if own[0].threads else "gpu"] += own
    machine = outputs[-1]["machine_info"]
    if on_gpu := groups.pop("gpu", None):
        commit = outputs[-1]["commit_info"]["id"][:7]
        heading = (
            f"Measured at commit {commit} on an {machine['gpu']}, with torch {machine['torch']}."
        )
        docs.fill("gpu.md", {"measured": [heading, "", *summary.table(on_gpu)]})
    if not groups:
        return
    rows = [row for group in groups.values() for row in group]
    blocks = {name: summary.table(group) for name, group in groups.items()}
    blocks["machine"] = _machine(machine, rows)
    if machine["instruction_set"] == _GOALS_ARE_FOR:
        # The hosts have the same titles as our own models.
        blocks["goals"] = goals.table([row for row in rows if row not in groups["hosts"]])
        blocks["losses"] = _losses([row for row in rows if row not in groups["scaling"]])
        _plot(groups["lengths"]).savefig(docs.DOCS / "lengths.png", dpi=110)
    named = {f"{name} {machine['instruction_set']}": lines for name, lines in blocks.items()}
    docs.fill("performance.md", named)


def _machine(info: dict[str, Any], rows: list[Row]) -> list[str]:
    peaks = [row.peak_flops / 1e9 for row in rows if row.peak_flops and row.threads == 1]
    return [
        f"Measured on {info['cpu']['count']} cores of an {info['cpu']['brand_raw']} with "
        f"`{info['instruction_set']}`, on torch {info['torch']} in float32.",
        f"One core's multiply-add peak ranged from {min(peaks):.0f} to {max(peaks):.0f} GFLOP/s "
        "during the run.",
    ]


def _losses(rows: list[Row]) -> list[str]:
    lost: dict[tuple[str, str], dict[int, Row]] = defaultdict(dict)
    for row in (row for row in rows if row.against_fused < 1):
        lost[row.work, row.form][row.threads] = row
    cells = [["Work", "Against", "Threads", "Fused is", "Extra time"]]
    for (work, form), own in lost.items():
        worst = min(own.values(), key=lambda row: row.against_fused)
        extra = summary.duration(worst.seconds / worst.against_fused - worst.seconds)
        threads = ", ".join(map(str, own))
        cells.append([work, form, threads, summary.times(worst.against_fused), extra])
    return summary.markdown(cells)


def _plot(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    time, memory = figure.subplots(1, 2)
    for form, label in _FORMS.items():
        own = [row for row in rows if row.form == form]
        frames = [int(row.work.removeprefix("T=")) for row in own]
        time.loglog(frames, [row.seconds for row in own], "o-", label=label)
        memory.loglog(frames, [(row.memory or 0) / 1e6 for row in own], "o-")
    for axes, label in ((time, "seconds"), (memory, "peak MB")):
        axes.set(xlabel="frames", ylabel=label)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.grid(which="both", alpha=0.25)
    time.legend(frameon=False)
    figure.suptitle("One DASS training step on one thread")
    return figure


if __name__ == "__main__":
    main(sys.argv[1:])
