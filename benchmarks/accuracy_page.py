"""The tables of docs/accuracy.md, from each run's scores."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from benchmarks import docs
from dass.metrics.scores import HEADLINE
from dass.study.summary import Spread

Run = Mapping[str, str]
KEYS = ("f1_10", "f1_25", "f1_50", "edit", "acc")
_MAIN = KEYS[2:]

# The start of each data set's folder name, and its splits.
_UNTOUCHED = {
    "GTEA 3, 4": ("gtea", "34"),
    "Accelerometers 2 to 5": ("50salads_mid_accel", "2345"),
    "HAPT": ("hapt", "1"),
    "UTKinect 2 to 5": ("utkinect", "2345"),
    "Sleep 3 to 5": ("sleep_watch", "345"),
    "Finch song 2, 3": ("finch_song", "23"),
    "ECG 2, 3": ("ludb_ecg", "23"),
    "50 Salads, video 1": ("50salads_mid_spatialcnn", "1"),
    "Synthetic": ("synthetic", "1"),
}
_CHOOSING = {"GTEA": ("gtea", "12"), "Accel.": ("50salads_mid_accel", "1")}
_MODELS = {"dass": "dass", "dass-fixed": "dass --no-adapt"}
_MODELS |= {name: name for name in ("mstcn", "mstcn2", "asformer", "asrf", "bcn", "edtcn")}
_ABLATED = {
    "mstcn": "MS-TCN",
    "dropout": "+ input dropout",
    "sparse": "+ input dropout, sparse sampling",
    "ltam-source": "+ those two, LTAM at the source's scale",
    "ltam-mean": "+ those two, LTAM at `mean`",
    "gtam": "+ those two, GTAM",
    "both": "+ those two, LTAM at `mean` and GTAM",
    "mstcn2": "MS-TCN++",
    "mstcn2-best": "+ the best of the above",
    "asrf": "ASRF",
    "asrf-best": "+ the best of the above",
    "dass-fixed": "`dass --no-adapt`",
}


def by_seed(runs: Iterable[Run], row: str, data: str, splits: str) -> list[list[Run]]:
    """Only the seeds that have every split."""
    seeds = defaultdict(list)
    for run in runs:
        if run["row"] == row and run["data"].startswith(data) and run["split"] in splits:
            seeds[run["seed"]].append(run)
    return [own for _, own in sorted(seeds.items()) if len(own) == len(splits)]


def _spread(seeds: Sequence[Sequence[Run]], key: str) -> Spread:
    return Spread.of([statistics.fmean(float(run[key]) for run in own) for own in seeds])


def _where_measured(seeds: Sequence[Sequence[Run]], key: str) -> Spread | str:
    measured = [own for own in seeds if all(run[key] for run in own)]
    return _spread(measured, key) if measured else ""


def _untouched(runs: Sequence[Run]) -> list[str]:
    rows = [
        [
            title,
            f"`{name}`",
            len(seeds),
            *(_where_measured(seeds, key) for key in (*KEYS, "cut_acc")),
        ]
        for title, where in _UNTOUCHED.items()
        for model, name in _MODELS.items()
        if (seeds := by_seed(runs, model, *where))
    ]
    scores = (*(HEADLINE[key] for key in KEYS), "Accuracy, cut in six")
    return docs.table(["Splits", "Model", "Seeds", *scores], rows)


def _ablation(runs: Sequence[Run]) -> list[str]:
    rows = []
    for row, title in _ABLATED.items():
        sets = [by_seed(runs, row, *where) for where in _CHOOSING.values()]
        if any(sets):
            scores = [_spread(seeds, key) if seeds else "" for seeds in sets for key in _MAIN]
            centres = [
                f"{_spread(seeds, 'ltam_centre').mean:.2f}"
                for seeds in sets
                if seeds and seeds[0][0]["ltam_centre"]
            ]
            counts = dict.fromkeys(str(len(seeds)) for seeds in sets)
            rows.append([title, ", ".join(counts), *scores, ", ".join(centres)])
    columns = [f"{name} {HEADLINE[key]}" for name in _CHOOSING for key in _MAIN]
    return docs.table(["Model", "Seeds", *columns, "LTAM's centre"], rows)


def blocks(runs: Sequence[Run]) -> dict[str, list[str]]:
    return {"untouched": _untouched(runs), "ablation": _ablation(runs)}


def write(runs: Sequence[Run]) -> None:
    docs.fill("accuracy.md", blocks(runs))
