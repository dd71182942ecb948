"""Trains the runs of docs/federated.md, and writes its tables. Finished runs are kept."""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

from benchmarks import docs
from dass.federated import Config, simulate
from dass.files import write_json
from dass.progress import Monitor
from dass.training import TrainConfig, train

# The defaults were chosen on split 1 of the videos, and on CamVid's validation images.
_VIDEOS, _IMAGES = "50salads_mid_accel", "camvid_64x48"
_REPEATS = {_VIDEOS: (2, 3, 4, 5), _IMAGES: (1, 2)}
_CENTRAL, _PLAIN, _FEDAVG = "Central training", "FedAvg", "+ server momentum"
_ROWS = {
    _CENTRAL: ({"method": "backce", "server_momentum": 0.0, "learning_rate": 3e-3}, {"sites": 1}),
    "A single site": ({"method": "backce", "server_momentum": 0.0}, {"alone": 1}),
    _PLAIN: ({"method": "fedavg", "server_momentum": 0.0, "learning_rate": 2e-3}, {}),
    _FEDAVG: ({"method": "fedavg"}, {}),
    "+ BackCE": ({"method": "backce"}, {}),
    "+ contrast": ({"method": "fedseg"}, {}),
}
_COLUMNS = {
    "50 Salads: F1@50": (_VIDEOS, lambda results: results["f1"][2]),
    "Edit": (_VIDEOS, lambda results: results["edit"]),
    "Accuracy": (_VIDEOS, lambda results: results["acc"]),
    "CamVid: mean IoU": (_IMAGES, lambda results: results["mean_iou"]),
    "Pixel accuracy": (_IMAGES, lambda results: results["accuracy"]),
}


class _Stopwatch(Monitor):
    """From before the first round to after the last, with the checkpoints between them."""

    def started(self, task: str, total: int) -> None:
        self.start = time.perf_counter()

    def advanced(self, steps: int) -> None:
        self.seconds = time.perf_counter() - self.start


def run(data: Path, row: str, repeat: int, out: Path) -> dict:
    """`repeat` is the seed, which also deals the classes and, for videos, the split."""
    folder = out / data.name / f"{list(_ROWS).index(row)}-{repeat}"
    if not (folder / "measured.json").exists():
        (changes, options), watch = _ROWS[row], _Stopwatch()
        if (data.name, row) == (_VIDEOS, _CENTRAL):
            train(
                TrainConfig(str(data), split=repeat, seed=repeat, adapt=False),
                folder,
                overwrite=True,
            )
        else:
            options = options | {"split": repeat, "overwrite": True, "monitor": watch}
            simulate(data, folder, Config(seed=repeat, **changes), **options)
        results = json.loads((folder / "results.json").read_text())
        if local := sum(sum(r["local_seconds"].values()) for r in results.get("rounds", [])):
            results |= {"seconds": watch.seconds, "cost": watch.seconds / local}
        write_json(folder / "measured.json", results)
    return json.loads((folder / "measured.json").read_text())


def write_tables(runs: dict[tuple[str, str], list[dict]]) -> None:
    def mean(row: str, column: str) -> float:
        name, read = _COLUMNS[column]
        return statistics.fmean(map(read, runs[name, row]))

    def cell(row: str, column: str) -> str:
        name, read = _COLUMNS[column]
        return f"{mean(row, column):.1f} ± {statistics.stdev(map(read, runs[name, row])):.1f}"

    def recovered(row: str, column: str) -> str:
        start = max(mean(_PLAIN, column), mean(_FEDAVG, column))
        return f"{(mean(row, column) - start) / (mean(_CENTRAL, column) - start):.0%}"

    def cost(name: str, row: str) -> str:
        seconds = statistics.median(results["seconds"] for results in runs[name, row])
        return f"{max(results['cost'] for results in runs[name, row]):.2f}× ({seconds:.0f} s)"

    *_, backce, contrast = _ROWS
    scores = [[row, *(cell(row, column) for column in _COLUMNS)] for row in _ROWS]
    for title, row in (("BackCE", backce), ("both", contrast)):
        scores.append([f"Recovered by {title}", *(recovered(row, column) for column in _COLUMNS)])
    costs = [[row, *(cost(name, row) for name in _REPEATS)] for row in (backce, contrast)]
    tables = {
        "scores": docs.table(["", *_COLUMNS], scores),
        "cost": docs.table(["", "50 Salads", "CamVid"], costs),
    }
    print(*tables["scores"], *tables["cost"], sep="\n")
    docs.fill("federated.md", tables)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"with {_VIDEOS}/ and {_IMAGES}/")
    parser.add_argument("--only", choices=list(_REPEATS), help="train these, and write no table")
    parser.add_argument("--out", type=Path, default=Path("build/federated"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    found = {
        (name, row): [run(arguments.data / name, row, n, arguments.out) for n in repeats]
        for name, repeats in _REPEATS.items()
        if arguments.only in (None, name)
        for row in reversed(_ROWS)
    }
    if not arguments.only:
        write_tables(found)
