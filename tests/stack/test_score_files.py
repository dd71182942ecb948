"""`dass score` on every kind of label file, and class names in prediction files."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from pympi import Elan

from dass.data import ReadOptions
from dass.data.annotations import on_frames
from dass.data.readers.registry import read_annotations
from dass.files import write_atomically
from dass.metrics.segments import segments
from dass.report.folders import score_folders
from dass.report.predictions import TimedSegment, read_written_labels, write_labels, write_segments
from dass.study import run_study
from dass.training import TrainConfig, train
from testing.models import SMALL
from testing.shared import ROOT
from tests.stack.lab import FEATURES, FPS, LABELS, SEGMENTS, table

FORMATS = ["txt", "mstcn", "csv", "eaf", "json", "vtt"]
# Each kind of truth: its file's ending, its content, and the options that it needs.
TRUTHS = {
    "lines": ("txt", "\n".join(LABELS), {}),
    "frames": ("tsv", table([("frame", "label"), *enumerate(LABELS)], "\t"), {}),
    "segments": ("csv", table([("label", "start_frame", "end_frame"), *SEGMENTS]), {}),
    "seconds": (
        "csv",
        table(
            [("label", "start (s)", "end (s)"), *((n, a / FPS, b / FPS) for n, a, b in SEGMENTS)]
        ),
        {},
    ),
    "from 1": (
        "csv",
        table([("label", "start", "end"), *((n, a + 1, b) for n, a, b in SEGMENTS)]),
        {"units": "frames-from-1"},
    ),
    "inclusive": (
        "csv",
        table([("label", "start_frame", "end_frame"), *((n, a, b - 1) for n, a, b in SEGMENTS)]),
        {"units": "frames-inclusive"},
    ),
    "no header": (
        "txt",
        table([(f"{a + 1}-{b}", name) for name, a, b in segments(LABELS)], " "),
        {},
    ),
    "starts": (
        "csv",
        table([("start_frame", "label"), *((a, name) for name, a, _ in segments(LABELS))]),
        {},
    ),
    "clock": ("csv", table([("time", "label"), *((n / FPS, x) for n, x in enumerate(LABELS))]), {}),
    "tiers": ("eaf", None, {"tracks": ["mouse"]}),
    "column": (
        "csv",
        table([("verb", "start_frame", "end_frame"), *SEGMENTS]),
        {"label_column": "verb"},
    ),
    "slower lines": ("txt", "\n".join(LABELS[::5]), {"label_fps": 2}),
    "faster segments": (
        "csv",
        table(
            [("label", "start_frame", "end_frame"), *((n, 3 * a, 3 * b) for n, a, b in SEGMENTS)]
        ),
        {"label_fps": 30},
    ),
}


def write_truth(folder, kind, video="a"):
    ending, content, options = TRUTHS[kind]
    write_atomically(path := folder / f"{video}.{ending}", content or "")
    if content is None:
        document = Elan.Eaf()
        document.add_annotation("default", 0, 500, "cough")
        document.add_tier("mouse")
        for name, start, end in SEGMENTS:
            document.add_annotation("mouse", 100 * start, 100 * end, name)
        path.unlink()
        document.to_file(path)
    return options | {"fps": FPS}


def write_prediction(folder, file_format, labels=LABELS, video="a"):
    path = folder / (video if file_format == "mstcn" else f"{video}.{file_format}")
    timed = [TimedSegment(n, a, b, a / FPS, b / FPS, 0.5) for n, a, b in segments(labels)]
    write_segments(path, file_format, timed, video, FPS)
    return path


@pytest.fixture
def truth(tmp_path):
    return tmp_path / "data/Labels"


@pytest.fixture
def predicted(tmp_path):
    return tmp_path / "predicted"


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("kind", TRUTHS)
def test_any_truth_against_any_of_our_formats(truth, predicted, kind, file_format):
    options, late = write_truth(truth, kind), LABELS[:1] + LABELS[:-1]
    if file_format == "mstcn":
        late = [name.replace("cut tomato", "cut") for name in late]
    write_prediction(predicted, file_format, late)
    result = score_folders(truth, predicted, **options)
    assert (result.truths, result.predictions) == ({"a": LABELS}, {"a": late})
    assert result.scores.acc == (47 if file_format == "mstcn" else 95)


@pytest.mark.parametrize("kind", TRUTHS)
def test_identical_files_score_100_and_the_length_is_accounted_for(truth, predicted, kind):
    options = write_truth(truth, kind)
    write_truth(predicted, kind)
    result = score_folders(truth, predicted, **options)
    assert set(result.scores.headline().values()) == {100}
    has_length = kind in ("lines", "frames", "clock", "slower lines")
    frames = 100 if has_length or kind == "no header" else 96 if kind == "starts" else 95
    assert result.predictions["a"] == LABELS[:frames]
    assert ("a video ends" in str(result.notes)) != has_length

    (truth.parent / "features").mkdir()
    np.save(truth.parent / "features/A.npy", FEATURES.T)
    result = score_folders(truth.parent, predicted, **options)
    assert result.truths["a"] == result.predictions["a"] == LABELS
    assert "not counted in accuracy" not in str(result.notes)


@pytest.mark.parametrize(
    ("true", "other"), [("from 1", "segments"), ("lines", "from 1"), ("tiers", "seconds")]
)
def test_options_go_to_the_side_that_needs_them(truth, predicted, true, other):
    options = write_truth(truth, true) | write_truth(predicted, other)
    assert score_folders(truth, predicted, **options).scores.acc == 100


def test_segments_that_stop_early_or_run_over(dass, truth, predicted):
    write_truth(truth, "segments")
    write_atomically(predicted / "a.csv", "label,start_frame,end_frame\nstir,0,70\n")
    result = score_folders(truth, predicted)
    assert result.predictions["a"] == ["stir"] * 70 + ["background"] * 25
    assert "stop before the video ends" in str(result.notes)
    write_prediction(predicted, "csv", LABELS[:70])
    dass("score", truth, predicted).assert_error("ends at frame 95", "has 70 frames")
    write_atomically(predicted / "a.csv", "label,start_frame,end_frame\nstir,9,99999999999\n")
    dass("score", truth, predicted).assert_error("past the limit")


def test_seconds_need_a_rate(dass, truth, predicted):
    write_truth(truth, "seconds"), write_truth(predicted, "seconds")
    dass("score", truth, predicted).assert_error("--fps")
    assert json.loads(dass("score", truth, predicted, "--fps", 10, "--json").out)["acc"] == 100


def test_features_that_cannot_be_used_are_named(truth, predicted):
    write_truth(truth, "segments"), write_prediction(predicted, "txt")
    write_atomically(truth.parent / "features/a.npy", "not an array")
    result = score_folders(truth, predicted)
    assert result.truths["a"] == LABELS and "a.npy" in str(result.notes)


@pytest.mark.parametrize("shared", ["truth", "predictions", "both"])
def test_one_table_of_many_videos_and_other_spellings(truth, predicted, shared):
    names = {truth: ["day 1/Mouse.1.mp4", "b"], predicted: ["mouse.1DLC_resnet_xshuffle1_9", "B"]}
    for folder, side in ((truth, "truth"), (predicted, "predictions")):
        if shared in (side, "both"):
            rows = [(v, *row) for n, v in enumerate(names[folder]) for row in SEGMENTS[n:]]
            header = ("video", "label", "start_frame", "end_frame")
            write_atomically(folder / "all.csv", table([header, *rows]))
        else:
            first, second = (name.removeprefix("day 1/") for name in names[folder])
            write_prediction(folder, "txt", video=first)
            write_prediction(folder, "csv", ["background"] * 55 + LABELS[55:], second)
    scores = score_folders(truth, predicted).scores
    assert (scores.videos, scores.acc, scores.tp) == (2, 100, [5, 5, 5])


def test_a_project_is_matched_by_its_media_files(truth, predicted):
    header = ["Observation id", "Source", "FPS (frame/s)", "Media duration (s)"]
    header += ["Behavior", "Behavior type", "Start (s)", "Stop (s)"]
    rows = [
        (f"trial {video}", f"C:/{video}.mp4", FPS, 10, name, "STATE", start / FPS, end / FPS)
        for video in "ab"
        for name, start, end in SEGMENTS
    ]
    write_atomically(truth / "events.csv", table([header, *rows]))
    write_prediction(predicted, "vtt"), write_truth(predicted, "segments", "b")
    result = score_folders(truth, predicted)
    assert list(result.truths.values()) == list(result.predictions.values()) == [LABELS] * 2


@pytest.mark.parametrize("file_format", ["txt", "csv", "json", "eaf", "vtt"])
@pytest.mark.parametrize("column", ["frame", "time"])
def test_score_equals_eval_on_tables_that_start_late(dass, lab, tmp_path, column, file_format):
    scale, zero, unit = (1, 500, "frame") if column == "frame" else (1 / FPS, 0, "seconds")

    def at(frame):
        return round(zero + frame * scale, 1)

    for video in "ab":
        rows = [(at(n), *own) for n, own in enumerate(FEATURES.T + (video == "b"))][10:]
        write_atomically(lab / f"features/{video}.csv", table([(column, *"xyz"), *rows]))
        rows = [(name, at(a), at(b)) for name, a, b in SEGMENTS]
        header = ("label", f"start_{unit}", f"end_{unit}")
        write_atomically(lab / f"groundTruth/{video}.csv", table([header, *rows]))
        (lab / f"features/{video}.npy").unlink(), (lab / f"groundTruth/{video}.txt").unlink()
    train(TrainConfig(str(lab), options=SMALL, epochs=4, fps=FPS), run := tmp_path / "run")
    expected = json.loads(dass("eval", run, "--json").out)
    (video,) = expected["test_videos"]
    out = tmp_path / f"{video}.{file_format}"
    assert dass("predict", run, lab / f"features/{video}.csv", "--out", out).code == 0
    result, by_run = (score_folders(lab, path, fps=FPS) for path in (out, run))
    assert result.predictions == by_run.predictions and result.truths[video] == LABELS[10:]
    assert (result.scores.acc, result.scores.f1) == (expected["acc"], expected["f1"])


def test_single_files(dass, truth, predicted):
    write_truth(truth, "segments"), write_truth(truth, "lines", "b")
    one, _ = write_prediction(predicted, "txt"), write_prediction(predicted, "txt", video="c")
    assert score_folders(truth / "a.csv", predicted / "c.txt").scores.acc == 100
    assert "1 of the 2 labelled" in str(score_folders(truth, one).notes)
    assert "1 of the 2 predicted" in str(score_folders(truth / "a.csv", predicted).notes)
    dass("score", truth / "b.txt", predicted).assert_error("no prediction for a video")
    (truth.parent / "mapping.txt").write_text("0 background\n1 stir\n")
    dass("score", truth / "a.csv", one).assert_error("a.csv, line 2", "'cut tomato' is not in")


def test_files_that_are_skipped_are_named(dass, truth, predicted):
    write_truth(truth, "lines"), write_prediction(predicted, "csv")
    for path in (truth / "b.xlsx", predicted / "a.png", predicted / "README"):
        path.write_bytes(b"\xff")
    write_atomically(predicted / "scores.json", '{"acc": 1}')
    notes = str(score_folders(truth, predicted).notes)
    assert all(name in notes for name in ("b.xlsx", "a.png", "README", "scores.json"))
    write_prediction(predicted, "txt", video="b")
    dass("score", truth, predicted).assert_error("no labels for this video", "b.xlsx")


def test_a_video_that_is_labelled_twice_is_refused(dass, truth, predicted):
    write_truth(truth, "lines"), write_prediction(predicted, "txt")
    write_atomically(truth / "all.csv", "video,label,start,end\na,x,0,90\nb,x,0,90\n")
    dass("score", truth, predicted).assert_error("labelled twice")


@pytest.mark.parametrize("file_format", FORMATS)
def test_score_equals_eval(dass, data, tmp_path, file_format):
    train(TrainConfig(str(data), options=SMALL, epochs=2), run := tmp_path / "run")
    for path in list((data / "groundTruth").iterdir()):
        found = [row for row in segments(path.read_text().split()) if row[0] != "background"]
        rows = [("label", "start", "end"), *((name, a + 1, b) for name, a, b in found)]
        path.rename(path.with_suffix(".csv")).write_text(table(rows))
    flags = ["--fps", 29.97, "--units", "frames-from-1", "--json"]
    expected = json.loads(dass("eval", run, *flags).out)
    out = ["--out", tmp_path / "out/synthetic-06", "--format", file_format, *flags[:2]]
    out[1] = out[1].with_suffix("" if file_format == "mstcn" else f".{file_format}")
    assert dass("predict", run, data / "features/synthetic-06.npy", *out).code == 0
    for _ in ("with features", "without"):
        for source in (tmp_path / "out", run):
            scores = json.loads(dass("score", data, source, *flags).out)
            assert all(scores[key] == expected[key] for key in ("acc", "edit", "f1", "background"))
        shutil.rmtree(data / "features", ignore_errors=True)


def test_eval_passes_every_label_option_on(dass, run, monkeypatch):
    def stop(root, options, *_, **__):
        sys.exit(options)

    monkeypatch.setattr("dass.inference.evaluation.DataSet", stop)
    flags = "--fps 5 --units seconds --track t --label-column c --label-fps 2 --background take"
    expected = {"tracks": ["t"], "label_column": "c", "label_fps": 2, "background": ["take"]}
    assert dass("eval", run, *flags.split()).code == ReadOptions(fps=5, units="seconds", **expected)


def test_score_needs_no_torch(lab, predicted):
    write_prediction(predicted, "eaf")
    script = "import sys; sys.modules['torch'] = None; from dass.cli import main; main()"
    command = [sys.executable, "-c", script, "score", lab, predicted, "--fps", "10", "--json"]
    assert json.loads(subprocess.check_output(command, cwd=ROOT))["acc"] == 100


NAMES = [
    *(
        "wait;",
        "stop,",
        '"go"',
        'say "a"',
        "#1",
        "label",
        "Step",
        "label,start,end",
        "frame\tlabel",
    ),
    *("1-5", "1-5 walk", "0 10 walk", "walk 0 10", "0.5", "7", "step 1", "a, b", "-1", "1 walk"),
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("pattern", ["xx", "xooo", "ooxo", "xxoox"])
def test_any_class_name_comes_back_from_txt(tmp_path, name, pattern):
    labels = [name if letter == "x" else "other" for letter in pattern]
    write_labels(path := tmp_path / "a.txt", labels)
    assert read_written_labels(path, [*NAMES, "other"]) == labels
    (annotation,) = read_annotations(path, ReadOptions()).values()
    spans = on_frames(annotation, len(labels), ReadOptions(), "").spans
    assert [span.label for span in spans for _ in range(span.start, span.end)] == labels


def test_ordinary_names_are_not_quoted(tmp_path):
    write_labels(path := tmp_path / "a.txt", names := ["cut tomato", "7", "step 1", "a_b-c"])
    assert path.read_text().splitlines() == names


def test_mstcn_files_hold_odd_names(truth, predicted):
    names = ["#1", '"go"', "wait;"] * 2
    write_prediction(truth, "txt", names), write_prediction(predicted, "mstcn", names)
    assert score_folders(truth, predicted).predictions == {"a": names}


def test_a_study_and_score_read_names_quoted_or_as_version_050_wrote_them(lab, tmp_path):
    for path in (lab / "groundTruth").iterdir():
        write_labels(path, ["wait;"] * 50 + ['"go"'] * 50)
    config, out = TrainConfig(str(lab), options=SMALL, epochs=1), tmp_path / "study"
    (model,) = run_study({"dass": config}, out, seeds=1).models
    for path in out.rglob("predictions/*.txt"):
        names = read_written_labels(path, ["wait;", '"go"'])
        assert path.read_text().startswith(('"wait;"', '"""go"""'))
        path.write_text("\n".join(names) + "\n")
        assert list(score_folders(lab, path).predictions.values()) == [names]
    assert run_study({"dass": config}, out, seeds=1).models[0].scores() == model.scores()


def test_a_segment_too_short_for_subtitles_is_mentioned(tmp_path):
    timed = [TimedSegment("a", 0, 1, 0, 0.0002, 1.0), TimedSegment("b", 1, 50, 0.0002, 0.01, 1.0)]
    with pytest.warns(UserWarning, match="leaves out 1 of the segments"):
        write_segments(tmp_path / "a.vtt", "vtt", timed, "a", 5000)
