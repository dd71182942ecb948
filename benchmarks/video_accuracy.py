"""Scores on the Weizmann silhouettes, for docs/video.md and docs/two-stream.md. It resumes."""

import argparse
import csv
import statistics
from pathlib import Path

from benchmarks import docs
from dass.data.splits import deal
from dass.files import write_atomically
from dass.metrics.scores import HEADLINE
from dass.study import run_study
from dass.training import TrainConfig
from dass.video import Extractor, extract, two_stream
from dass.video.decoding import open_video
from testing.films import write_film

_FOLDS = 3
# Each with whether it has the motion stream.
_BACKBONES = [
    ("facebook/dinov2-small", False),
    ("facebook/dinov2-small", True),
    ("microsoft/xclip-base-patch32", False),
]


def segmentation(data: Path, out: Path) -> None:
    rows = []
    for backbone, motion in _BACKBONES:
        root = out / (Path(backbone).name + "-motion" * motion)
        for path in (data / "groundTruth").iterdir():
            write_atomically(root / "groundTruth" / path.name, path.read_bytes())
        extract(data / "videos", root, Extractor(backbone, motion=motion))
        config = TrainConfig(str(root), folds=_FOLDS)
        (model,) = run_study({"dass": config}, root / "study", seeds=3).models
        rows.append([f"`{backbone}{' --motion' * motion}`", *model.scores().values()])
    print(*(table := docs.table(["Backbone", *HEADLINE.values()], rows)), sep="\n")
    docs.fill("video.md", {"accuracy": table})


def classification(data: Path, out: Path) -> None:
    with (data / "clips.csv").open(newline="") as file:
        clips = list(csv.DictReader(file))
    people, found = sorted({clip["video"] for clip in clips}), []
    for fold, tested in enumerate(deal({name: name for name in people}, _FOLDS), start=1):
        root = out / f"two-stream-{fold}"
        if not (root / "run").exists():
            for person in people:
                frames = [f.item() for f in open_video(data / f"videos/{person}.mp4").frames()]
                part = root / ("test" if person in tested else "train")
                for clip in (clip for clip in clips if clip["video"] == person):
                    own = frames[int(clip["first"]) - 1 : int(clip["last"])]
                    write_film(part / clip["class"] / f"{clip['clip']}.mp4", own, crf="0")
        config = two_stream.Config.preset(group_by="^[a-z]+")
        classifier = two_stream.train(root / "train", root / "run", config, resume=True)
        found += classifier.evaluate(root / "test").clips.values()
    ways = ["spatial", "temporal", "average", "svm"]
    scores = [f"{100 * statistics.fmean(c[w] == c['truth'] for c in found):.1f}" for w in ways]
    table = docs.table(["Clips", "Spatial", "Temporal", "Average", "SVM"], [[len(found), *scores]])
    print(*table, sep="\n")
    docs.fill("two-stream.md", {"accuracy": table})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["segmentation", "classification"])
    parser.add_argument("data", type=Path, help="with videos/, groundTruth/ and clips.csv")
    parser.add_argument("--out", type=Path, default=Path("build/video"))
    arguments = parser.parse_args()
    if arguments.table == "segmentation":
        segmentation(arguments.data, arguments.out)
    else:
        classification(arguments.data, arguments.out)
