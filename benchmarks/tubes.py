"""The tables of docs/tubes.md, on the Weizmann silhouettes. Finished runs are kept."""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import docs
from dass import tubes
from dass.tubes.corpus import read_corpus
from dass.tubes.evaluation import LABELLED, LINKED, MeanAP, boxes_of_frames
from dass.tubes.tracking import link
from dass.video.pipeline import resized
from testing.films import write_film

_FOLDS, _ROUNDS = 3, 3
_THRESHOLDS = (0.1, 0.2, 0.5, 0.75)
_TRIMMED = "trimmed"
_WAYS = {
    LABELLED: "Tracks labelled by DASS",
    LINKED: "Linking alone",
    _TRIMMED: "Linking alone, given each action's true start and end",
}


def trained(data: Path, out: Path, fold: int) -> tubes.Finder:
    run = out / f"fold-{fold}"
    if not (run / "results.json").exists():
        tubes.train(tubes.Source(str(data), fold, _FOLDS), run, resume=True)
    return tubes.load(run, "cpu")


def scores(finder: tubes.Finder, bank: bool) -> tuple[float, dict[tuple[str, float], float]]:
    """As `dass tubes eval` gives them, and for linking within each true tube's frames."""
    frames, classes = MeanAP(), finder.record.classes
    tallies = {(way, threshold): MeanAP() for way in _WAYS for threshold in _THRESHOLDS}
    for video in read_corpus(finder.record.source, test_only=True).test:
        found = finder.detect(video.pictures(), bank)
        frames.add_frames(boxes_of_frames(found, classes), video.tubes, annotated_only=False)
        joined = {way: finder.join(found, link_only=way == LINKED) for way in (LABELLED, LINKED)}
        joined[_TRIMMED] = [
            replace(tube, start=truth.start)
            for truth in video.tubes
            for tube in link(found[truth.start : truth.end], classes)
        ]
        for (way, threshold), tally in tallies.items():
            tally.add_tubes(joined[way], video.tubes, threshold)
    return frames.mean(), {key: tally.mean() for key, tally in tallies.items()}


def accuracy(data: Path, out: Path) -> dict[str, list[str]]:
    finders, frames, videos = [trained(data, out, n + 1) for n in range(_FOLDS)], [], []
    for bank, title in ((False, "No bank"), (True, "`--bank`")):
        by_frame, by_video = zip(*(scores(finder, bank) for finder in finders), strict=True)
        frames.append([title, *(f"{x:.1f}" for x in (*by_frame, statistics.fmean(by_frame)))])
        for way, words in _WAYS.items():
            means = (statistics.fmean(fold[way, t] for fold in by_video) for t in _THRESHOLDS)
            videos.append([title, words, *(f"{mean:.1f}" for mean in means)])
    folds = [f"Fold {n + 1}" for n in range(_FOLDS)]
    return {
        "frames": docs.table(["Frame-mAP at IoU 0.5", *folds, "Mean"], frames),
        "videos": docs.table(["", "Video-mAP at IoU", *map(str, _THRESHOLDS)], videos),
    }


def speed(data: Path, out: Path) -> dict[str, list[str]]:
    """From a video file to a file of tubes, with the run loaded."""
    finder, rows = trained(data, out, 1), []
    video = read_corpus(finder.record.source, test_only=True).test[0]
    with tempfile.TemporaryDirectory() as folder:
        pictures = [resized(picture, 720, 1280) for picture in video.pictures()]
        large = write_film(Path(folder, "large.mp4"), pictures, crf="23", preset="veryfast")
        forms = {
            "No bank": {},
            "`--bank`": {"bank": True},
            "`--render`": {"render": large.with_stem("r")},
        }
        for title, path in (("180 × 144", video.path), ("1280 × 720", large)):
            rates = {form: [] for form in forms}
            for form in [*forms] * _ROUNDS:
                start = time.perf_counter()
                tubes.predict_file(
                    finder, path, Path(folder, "a.json"), overwrite=True, **forms[form]
                )
                rates[form].append(video.frames / (time.perf_counter() - start))
            rows.append([title, *(f"{statistics.median(own):.0f}" for own in rates.values())])
    return {"speed": docs.table([f"Frames/s on {torch.get_num_threads()} cores", *forms], rows)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["accuracy", "speed"])
    parser.add_argument("data", type=Path, help="with videos/ and boxes/")
    parser.add_argument("--out", type=Path, default=Path("build/tubes"))
    arguments = parser.parse_args()
    measure = accuracy if arguments.table == "accuracy" else speed
    tables = measure(arguments.data, arguments.out)
    print(*(line for table in tables.values() for line in table), sep="\n")
    docs.fill("tubes.md", tables)
