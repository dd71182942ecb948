"""The figures of docs/labels.md, docs/analysis.md and the pose features of docs/data.md.

Run `python -m benchmarks.lab DATA PART`, where PART is partial, tracks or poses. DATA holds the
sets of docs/accuracy.md, and in `lab_files` DeepLabCut's and BORIS's files of two mice.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from dass.analysis import review
from dass.data import read_split
from dass.metrics import segments
from dass.metrics.classes import class_scores
from dass.report.tables import as_csv
from dass.training import Evaluation, TrainConfig, train

SALADS, SPLITS, SEEDS, KEPT = "50salads_mid_accel", (3, 4, 5), (0, 1), 0.3


def trained(root: Path, run: Path, **settings: object) -> Evaluation:
    result = train(TrainConfig(str(root), **settings), run, overwrite=True)
    assert result is not None
    return result


def with_some_bouts(data: Path, split: int, seed: int, out: Path) -> Path:
    """A copy whose training videos keep a random share of their segments."""
    videos, random = read_split(data, split), np.random.default_rng(seed)
    (out / "labels").mkdir(parents=True)
    for name in ("features", "splits", "mapping.txt"):
        (out / name).symlink_to((data / name).resolve())
    for part, share in ((videos.train, KEPT), (videos.test, 1)):
        for video in part:
            runs = segments(videos.classes.names[label] for label in video.labels.tolist())
            rows = [
                ("label", "start_frame", "end_frame"),
                *(r for r in runs if random.random() < share),
            ]
            (out / "labels" / f"{video.name}.csv").write_text(as_csv(rows))
    return out


def partial(data: Path, scratch: Path) -> None:
    scores = []
    for split in SPLITS:
        for seed in SEEDS:
            root = with_some_bouts(data / SALADS, split, seed, scratch / f"{split}-{seed}")
            options = {"split": split, "seed": seed, "gaps": "unknown", "units": "frames"}
            scores.append(trained(root, scratch / "run", **options).scores.headline())
    print(f"{KEPT:.0%} of the bouts:", means(scores))


def tracks(data: Path, scratch: Path) -> None:
    """All bouts, as one track and as many. Also how early the review queue has the wrong ones."""
    scores, by_class, wrong = [], {False: [], True: []}, []
    for split in SPLITS:
        for seed, multi_label in [*((seed, False) for seed in SEEDS), (SEEDS[0], True)]:
            options = {"split": split, "seed": seed, "multi_label": multi_label}
            result = trained(data / SALADS, scratch / "run", **options)
            if seed == SEEDS[0]:
                by_class[multi_label] += [
                    own for name, own in result.by_class.items() if name != "background"
                ]
            if not multi_label:
                scores.append(result.scores.headline())
                wrong.append(wrong_in_order(result, scratch / "run", data / SALADS))
    print("All bouts:", means(scores))
    for multi_label, rows in by_class.items():
        print(f"Means over classes, multi_label={multi_label}:", means(rows))
    for share in (0.1, 0.25, 1):
        first = np.concatenate([own[: round(share * len(own))] for own in wrong])
        print(f"The first {share:.0%} of the queue: {first.sum()} of {len(first)} are wrong")


def wrong_in_order(result: Evaluation, run: Path, data: Path) -> np.ndarray:
    """For each stretch of the test videos' queue, whether most of its frames have another label."""
    rows = [row for row in review(run, data) if row["video"] in result.truths]
    truths = (result.truths[r["video"]][r["start_frame"] : r["end_frame"]] for r in rows)
    return np.array(
        [2 * own.count(r["label"]) < len(own) for r, own in zip(rows, truths, strict=True)]
    )


def poses(data: Path, scratch: Path) -> None:
    (points,), (events,) = (
        list((data / "lab_files").glob(f"*_{n}.csv")) for n in ("filtered", "reencode")
    )
    for name, file in (("features/mice.csv", points), ("labels/mice.csv", events)):
        (scratch / name).parent.mkdir()
        (scratch / name).symlink_to(file.resolve())
    for derives in (False, True):
        found = []
        for seed in range(3):
            options = {"seed": seed, "poses": derives, "fill_gaps": True}
            results = [
                trained(scratch, scratch / "run", split=k, **options).comparison
                for k in range(1, 6)
            ]
            pairs = [
                (own.true[v].values, own.predicted[v].values) for own in results for v in own.true
            ]
            found.append(class_scores(pairs, 2, "mstcn").of(1))
        print(f"poses={derives}:", means(found))


def means(rows: list[dict[str, float]]) -> dict[str, float]:
    return {key: round(float(np.nanmean([row[key] for row in rows])), 1) for key in rows[0]}


if __name__ == "__main__":
    parts = {own.__name__: own for own in (partial, tracks, poses)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=parts)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments.data, Path(folder))
