"""Trains the runs behind docs/accuracy.md, and writes that page. Repeat it to go on."""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import dass
from benchmarks import accuracy_page
from dass.cli.progress import TerminalMonitor
from dass.data import write_synthetic_data
from dass.data.dataset import DataSet
from dass.runs.record import SegmentationFolder
from dass.study import run_study
from dass.training import TrainConfig

SCORES = Path(__file__).with_name("accuracy.csv")
SYNTHETIC, _PARTS = "synthetic", 6

_SPARSE = {"input_dropout": 0.5, "sparse": True}
_BEST = _SPARSE | {"attention": "local"}
# Each row's model and options. Every one is trained by its model's own recipe.
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in ("dass", "mstcn", "mstcn2", "asrf", "asformer", "edtcn")},
    "dass-fixed": ("dass", {}),
    "bcn": ("bcn", {"dataset": "gtea"}),
    "dropout": ("mstcn", {"input_dropout": 0.5}),
    "sparse": ("mstcn", _SPARSE),
    "ltam-source": ("mstcn", _SPARSE | {"attention": "local", "scale": None}),
    "ltam-mean": ("mstcn", _SPARSE | {"attention": "local"}),
    "gtam": ("mstcn", _SPARSE | {"attention": "global"}),
    "both": ("mstcn", _SPARSE | {"attention": "both"}),
    "mstcn2-best": ("mstcn2", _BEST),
    "asrf-best": ("asrf", _BEST),
}


class Study(NamedTuple):
    data: str
    splits: list[int]
    rows: list[str]
    seeds: int = 3
    # Settings for the models that do not choose their own.
    settings: dict[str, Any] = {}  # noqa: RUF012


_GTEA, _ACCELEROMETERS = "gtea_spatialcnn_split{}", "50salads_mid_accel"
_CHOOSING = [(_GTEA.format(1), [1]), (_GTEA.format(2), [2]), (_ACCELEROMETERS, [1])]
_UNTOUCHED_GTEA = [(_GTEA.format(3), [3]), (_GTEA.format(4), [4])]
_ABLATED = ["mstcn", "dropout", "sparse", "ltam-source", "ltam-mean", "gtam", "both"]
_BOTH, _STANDARDISED = ["dass", "mstcn"], {"standardize": True}
STUDIES = [
    *(Study(*on, [*_BOTH, "dass-fixed"]) for on in _UNTOUCHED_GTEA),
    Study(_ACCELEROMETERS, [2, 3, 4, 5], [*_BOTH, "dass-fixed"]),
    Study("hapt", [1], [*_BOTH, "dass-fixed"], settings={"subsample": 5}),
    Study("utkinect", [2, 3, 4, 5], _BOTH, 2, _STANDARDISED),
    Study("sleep_watch", [3, 4, 5], _BOTH, 2, _STANDARDISED),
    Study("finch_song", [2, 3], _BOTH, 1, _STANDARDISED),
    Study("ludb_ecg", [2, 3], _BOTH, 1, _STANDARDISED | {"epochs": 12}),
    Study("50salads_mid_spatialcnn_split1", [1], _BOTH, 1, _STANDARDISED),
    Study(SYNTHETIC, [1], _BOTH, 3, _STANDARDISED),
    *(Study(*on, ["mstcn2", "asrf", "edtcn", "asformer", "bcn"], 1) for on in _UNTOUCHED_GTEA),
    *(Study(*on, ["dass-fixed", *_ABLATED, "mstcn2-best", "asrf-best"]) for on in _CHOOSING),
    *(Study(*on, ["mstcn2", "asrf"]) for on in _CHOOSING),
]


def train(study: Study, data: Path, out: Path, jobs: int | None = None) -> None:
    folder = data / study.data
    if study.data == SYNTHETIC and not (folder := out / "synthetic data").exists():
        write_synthetic_data(folder)
    configs = {
        name: TrainConfig(str(folder), model=model, options=options, **settings)
        for name in study.rows
        for model, options in [ROWS[name]]
        for settings in [{} if name == "dass" else study.settings | {"adapt": False}]
    }
    monitor = TerminalMonitor()
    with monitor.bars:
        summary = run_study(
            configs,
            out / study.data,
            seeds=study.seeds,
            splits=study.splits,
            jobs=jobs,
            monitor=monitor,
        )
    if summary.failures:
        raise SystemExit("\n".join(summary.failures))


def accuracy_in_parts(run: Path) -> float:
    """Frame accuracy if each test recording is cut into equal parts that are predicted alone."""
    predictor = dass.load(run, "cpu")
    config, right = predictor.record.config, []
    data = DataSet(config.data, config.reading(), [config.split])
    for video in data.split(config.split).test:
        parts = np.array_split(video.features(), _PARTS, 1)
        labels = [
            name for part in parts for name in predictor.predict(part, layout="channels-first")
        ]
        right.append(np.array(labels) == np.array(data.classes.names)[video.labels])
    return 100 * float(np.concatenate(right).mean())


def finished_runs(out: Path) -> Iterator[dict[str, str]]:
    for path in out.glob("runs/*/split*/seed*/results.json"):
        results = SegmentationFolder(path.parent).read_results() or {}
        lags = results["ltam_weights"]
        scores = [*results["f1"], results["edit"], results["acc"]]
        yield {
            "data": path.parts[-6],
            "split": str(results["split"]),
            "row": path.parts[-4],
            "seed": str(results["seed"]),
            **{key: f"{value:.2f}" for key, value in zip(accuracy_page.KEYS, scores, strict=True)},
            "ltam_centre": f"{lags[len(lags) // 2]:.4f}" if lags else "",
            "cut_acc": f"{accuracy_in_parts(path.parent):.2f}",
            "seconds": f"{results['train_seconds']:.0f}",
        }


def record(out: Path) -> None:
    """A study's runs replace the recorded ones of the same data, split, row and seed."""
    with SCORES.open(newline="", encoding="utf-8") as file:
        reader = csv.DictReader(file)
        runs = {tuple(run.values())[:4]: run for run in (*reader, *finished_runs(out))}
    with SCORES.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, reader.fieldnames or (), lineterminator="\n")
        writer.writeheader()
        writer.writerows(run for _, run in sorted(runs.items()))
    accuracy_page.write(list(runs.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--out", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--sets", nargs="+", default=[""], help="how their folders' names start")
    parser.add_argument("--seeds", type=int, default=3, help="the most seeds of any row")
    arguments = parser.parse_args()
    for study in STUDIES:
        rows = [name for name in study.rows if name in arguments.rows]
        if rows and study.data.startswith(tuple(arguments.sets)):
            seeds = min(study.seeds, arguments.seeds)
            train(study._replace(rows=rows, seeds=seeds), arguments.data, arguments.out)
            record(arguments.out / study.data)


if __name__ == "__main__":
    main()
