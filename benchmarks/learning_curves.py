"""The learning curves of docs/accuracy.md: DiffAct and FACT beside the default model, on GTEA.

A run is resumed up to each of its marks and scored there, which gives what a shorter run would.
Run `python -m benchmarks.learning_curves DATA MODEL`, and without MODEL to rewrite the table.
"""

import argparse
import csv
import statistics
import time
from pathlib import Path

import filelock
import torch

from benchmarks import docs
from benchmarks.accuracy_page import KEYS
from dass.metrics.scores import HEADLINE
from dass.training import TrainConfig, train

CURVES, SPLITS = Path(__file__).with_name("learning_curves.csv"), (3, 4)
MARKS = {
    "dass": [80],
    "diffact": [30, 100, 300, 600, 1000, 2000, 3500],
    "fact": [8, 25, 50, 100, 250, 400],
}
FIELDS = ("model", "split", "epochs", "cpu_seconds", *KEYS)


def recorded() -> list[dict[str, str]]:
    if not CURVES.exists():
        return []
    with CURVES.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def record(row: dict[str, object]) -> None:
    with filelock.FileLock(CURVES.with_suffix(".lock")):
        rows = {tuple(map(str, own.values()))[:3]: own for own in (*recorded(), row)}
        with CURVES.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, FIELDS, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows.values())


def measure(data: Path, model: str, out: Path) -> None:
    seconds = dict.fromkeys(SPLITS, 0.0)
    for epochs in MARKS[model]:
        for split in SPLITS:
            config = TrainConfig(
                str(data / f"gtea_spatialcnn_split{split}"), split, model, epochs=epochs
            )
            is_first, start = epochs == MARKS[model][0], time.process_time()
            result = train(config, out / f"{model}{split}", resume=not is_first, overwrite=is_first)
            seconds[split] += time.process_time() - start
            scores = {key: round(value, 2) for key, value in result.scores.headline().items()}
            record(
                dict(zip(FIELDS, (model, split, epochs, round(seconds[split])), strict=False))
                | scores
            )


def table() -> list[str]:
    rows = []
    for model, marks in MARKS.items():
        for epochs in marks:
            own = [r for r in recorded() if (r["model"], r["epochs"]) == (model, str(epochs))]
            if len(own) == len(SPLITS):
                seconds, *scores = (
                    statistics.fmean(float(r[key]) for r in own) for key in FIELDS[3:]
                )
                rows.append(
                    [
                        f"`{model}`",
                        f"{epochs:,}",
                        f"{seconds / 60:.1f}",
                        *(f"{s:.1f}" for s in scores),
                    ]
                )
    return docs.table(["Model", "Epochs", "CPU minutes a split", *HEADLINE.values()], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("model", choices=MARKS, nargs="?")
    parser.add_argument("--out", type=Path, default=Path("build/curves"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.model:
        measure(arguments.data, arguments.model, arguments.out)
    else:
        docs.fill("accuracy.md", {"curves": table()})
