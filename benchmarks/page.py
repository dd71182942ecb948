"""Rewrites the docs' figures of speed, and their plot, from the benchmarks' output.

    python -m benchmarks.page build/benchmark.json

Given several files, a later one replaces the benchmarks that it repeats. Each of the page's blocks
names an instruction set, and only those of the measured one change. A GPU's go to docs/gpu.md.
"""

import json
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import docs, goals, summary
from benchmarks.summary import Row
from benchmarks.work import FUSED

_GOALS_ARE_FOR = "avx512"
# The topics in the page's table, and what goes before their titles.
_SHOWN = {
    "steps": "Step: ",
    "lengths": "By length: ",
    "training": "",
    "ops": "",
    "prediction": "Predict: ",
}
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
    shown = [
        replace(row, work=prefix + row.work)
        for name, prefix in _SHOWN.items()
        for row in groups[name]
    ]
    tables = {"works": shown, "hosts": groups["hosts"]}
    blocks = {name: summary.brief_table(own) for name, own in tables.items() if own}
    blocks["machine"] = _machine(machine, rows)
    if machine["instruction_set"] == _GOALS_ARE_FOR:
        # The hosts have the same titles as our own models.
        blocks["goals"] = goals.table([row for row in rows if row not in groups["hosts"]])
        blocks["losses"] = _losses([row for row in rows if row not in groups["scaling"]])
        _plot(groups["lengths"]).savefig(docs.DOCS / "lengths.png", dpi=110)
    named = {f"{name} {machine['instruction_set']}": lines for name, lines in blocks.items()}
    for page in ("performance.md", "accelerate.md"):
        docs.fill(page, named)


def _machine(info: dict[str, Any], rows: list[Row]) -> list[str]:
    peaks = [row.peak_flops / 1e9 for row in rows if row.peak_flops and row.threads == 1]
    return [
        f"Measured on {info['cpu']['count']} cores of an {info['cpu']['brand_raw']} with "
        f"`{info['instruction_set']}`, on torch {info['torch']} in float32.",
        f"One core's multiply-add peak ranged from {min(peaks):.0f} to {max(peaks):.0f} GFLOP/s "
        "during the run.",
    ]


def _losses(rows: list[Row]) -> list[str]:
    if not (lost := [row for row in rows if row.against_fused < 1]):
        return ["The fused form is never slower."]
    worst = min(lost, key=lambda row: row.against_fused)
    extra = max(row.seconds / row.against_fused - row.seconds for row in lost)
    return [
        f"The fused form is slower in {len({row.work for row in lost})} cases, by up to "
        f"{summary.duration(extra)}. "
        f"The worst is {summary.times(worst.against_fused)}: {worst.work}."
    ]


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
