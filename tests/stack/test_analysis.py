"""Tables of bouts, agreement, the review queue, detailed scores and figures."""

import csv
import json
import re
import shlex
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

import dass as api
from benchmarks.docs import DOCS
from dass import DassError
from dass.analysis import review, summarize
from dass.analysis.reviewing import _near_misses
from dass.metrics import Labelling, evaluate, segments
from dass.report.predictions import timed_segments
from dass.report.timeline import write_timeline
from testing.shared import shared
from tests.stack.lab import table

HEADER = ("video", "rater", "behavior", "start (s)", "stop (s)")
EVENTS = [
    ("m1", "A", "groom", 2.5, 4.0),
    ("m1", "A", "groom", 8.0, 13.0),
    ("m1", "A", "=rear", 3.0, 3.25),
    ("m2", "A", "groom", 1.0, 2.0),
    ("m1", "B", "groom", 2.5, 4.5),
    ("m2", "B", "groom", 5.0, 6.0),
]


@pytest.fixture
def events(tmp_path):
    (path := tmp_path / "events.csv").write_text(table([HEADER, *EVENTS]))
    return path


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_row_for_each_video_and_label(dass, events, tmp_path):
    (tmp_path / "groups.csv").write_text("Groups\r\nvideo;group\r\nM1.mp4;KO\r\nm2;Wild type\r\n")
    out, groups = tmp_path / "bouts.csv", ("--group-by", tmp_path / "groups.csv")
    assert dass("summarize", events, "--track", "A", *groups, "--out", out).code == 0
    assert out.read_text().splitlines() == [
        "video,group,label,bouts,total_seconds,mean_seconds,latency_seconds,observed_seconds",
        "m1,KO,'=rear,1,0.25,0.25,3.0,",
        "m1,KO,groom,2,6.5,3.25,2.5,",
        "m2,Wild type,'=rear,0,0.0,,,",
        "m2,Wild type,groom,1,1.0,1.0,1.0,",
    ]
    dass("summarize", events, "--track", "A", "--out", out).assert_error("already exists")
    dass("summarize", events, "--out", events, "--overwrite").assert_error("the input itself")
    dass("summarize", events, "--out", tmp_path / "b.csv").assert_error("several raters")


def test_bins_and_a_shortest_bout(events):
    rows = summarize(events, tracks=["A"], bin_size=5, min_bout=1.5).bouts
    groom = [
        list(row.values())[1:] for row in rows if (row["video"], row["label"]) == ("m1", "groom")
    ]
    assert groom == [
        [0, 5, "groom", 1, 1.5, 1.5, 2.5, 5],
        [5, 10, "groom", 1, 2, 5, 3, 5],
        [10, 13, "groom", 0, 3, None, None, None],
    ]
    assert sum(row["bouts"] for row in rows) == 2
    with pytest.raises(DassError, match="more than 10,000 bins"):
        summarize(events, tracks=["A"], bin_size=1e-9)


def test_unknown_frames_are_not_observed(tmp_path):
    (tmp_path / "a.txt").write_text("?\n" * 10 + "dig\n" * 5 + "background\n" * 5)
    (row,) = summarize(tmp_path / "a.txt").bouts
    assert (row["total_frames"], row["latency_frames"], row["observed_frames"]) == (5, 10, 10)
    first, second = summarize(tmp_path / "a.txt", fps=10, bin_size=1).bouts
    assert (first["bouts"], second["bouts"], second["total_seconds"]) == (None, 1, 0.5)


def test_two_raters_agreement(dass, events, tmp_path):
    result = dass("summarize", events, "--rater", "A", "--rater", "B", "--out", tmp_path / "a.csv")
    assert "Agreement of A and B" in result.out
    groom = read(tmp_path / "a_agreement.csv")[1]
    first, second = np.zeros((2, 190), int)
    first[25:40] = first[80:130] = first[140:150] = second[25:45] = second[180:190] = 1
    assert float(groom["kappa"]) == pytest.approx(cohen_kappa_score(first, second), abs=1e-4)
    found = [float(groom[key]) for key in ("first_bouts", "second_bouts", "f1_50", "frame_f1")]
    assert found == pytest.approx([3, 2, 40, 300 / 10.5], abs=1e-3)


def test_the_real_raters():
    path = shared("data/lab_files/open_field_labels.csv")
    raters, markers = ["rater1", "rater2", "rater3"], ["Start/End", "StartEnd", "_DEFAULT"]
    found = summarize(
        path, raters=raters, label_column="type", video_column="ID", ignore_classes=markers
    )
    rears = [row for row in found.agreement if row["label"] == "Supported"]
    assert [row["videos"] for row in rears] == [20] * 3
    assert all(row["kappa"] > 0.7 and row["bouts_correlation"] > 0.9 for row in rears)
    assert sum(row["bouts"] for row in found.bouts if row["label"] == "Supported") == pytest.approx(
        3003, abs=30
    )


def test_a_run_is_compared_only_on_videos_that_it_has_not_learned(run, data):
    predictor, found = api.load(run), summarize(run, data)
    assert {row["videos"] for row in found.agreement} == {1} and "training videos" in found.notes[
        -1
    ]
    assert found.agreement == summarize(run).agreement
    rows = summarize(run, data / "features", fps=10).bouts
    for video in ("synthetic-01", "synthetic-06"):
        runs = segments(predictor.predict(data / f"features/{video}.npy"))
        for row in (row for row in rows if row["video"] == video):
            own = [end - start for name, start, end in runs if name == row["label"]]
            assert (row["bouts"], row["total_seconds"]) == pytest.approx((len(own), sum(own) / 10))


def test_the_queue_has_every_segment_and_the_least_confident_first(dass, run, data, tmp_path):
    assert dass("review", run, data, "--out", tmp_path / "queue.csv", "--fps", 10).code == 0
    rows, predictor = read(tmp_path / "queue.csv"), api.load(run)
    confidences = [float(row["confidence"]) for row in rows]
    assert confidences == sorted(confidences) and rows[0]["rank"] == "1"
    listed = {(r["video"], r["label"], float(r["start_seconds"])) for r in rows}
    for path in (data / "features").iterdir():
        assert {
            (path.stem, s.label, s.start_seconds) for s in predictor.segments(path, fps=10)
        } <= listed
    assert all(row["alternative"] != row["label"] for row in rows)
    assert len(review(run, data / "features", top=3)) == 3


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_a_bout_that_was_nearly_predicted_is_in_the_queue(is_multi_label):
    dig = np.repeat([0.01, 0.45, 0.01, 0.4, 0.9], [50, 20, 50, 20, 30]).astype(np.float32)
    values = (dig > 0.5).astype(np.int8)
    labels = Labelling(["background", "dig"], values, None, np.stack([1 - dig, dig], 1))
    if is_multi_label:
        labels = Labelling(["dig"], values[:, None], None, dig[:, None])
    ((stretch, other, chance),) = _near_misses(labels, timed_segments(labels), "background")
    assert (*stretch[:3], other) == ("background", 50, 70, "dig")
    assert (stretch.confidence, chance) == pytest.approx((0.55, 0.45))


def test_probabilities_and_boris_events(dass, run, data, tmp_path):
    predictor, source = api.load(run), data / "features/synthetic-06.npy"
    for name, more in (("a.npy", ()), ("a.csv", ("--format", "probabilities")), ("a.boris", ())):
        assert dass("predict", run, source, "--fps", 10, "--out", tmp_path / name, *more).code == 0
    want = predictor.probabilities(source)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), want)
    rows = read(tmp_path / "a.csv")
    np.testing.assert_allclose(
        [[float(r[n]) for r in rows] for n in predictor.classes], want, atol=1e-4
    )
    assert (rows[7]["frame"], float(rows[7]["seconds"])) == ("7", 0.7)
    scored = json.loads(dass("score", tmp_path / "a.boris", run, "--json").out)
    assert scored["acc"] == 100


def test_a_boris_project_has_what_a_real_one_has(dass, run, data, tmp_path):
    real = json.loads(shared("data/lab_files/test-multi-behaviors.boris").read_text())
    dass(
        "predict",
        run,
        data / "features/synthetic-06.npy",
        "--fps",
        10,
        "--out",
        tmp_path / "a.boris",
    )

    def keys(project):
        (observation, *_), behaviour = (
            project["observations"].values(),
            project["behaviors_conf"]["0"],
        )
        return [set(own) for own in (project, observation, observation["media_info"], behaviour)]

    assert keys(json.loads((tmp_path / "a.boris").read_text())) == keys(real)


def test_each_class_and_video_is_scored_on_screen_and_in_files(dass, config, data, tmp_path):
    for name, videos in (("train", "1234"), ("test", "56")):
        (data / f"splits/{name}.split1.bundle").write_text(
            "".join(f"synthetic-0{n}\n" for n in videos)
        )
    shown = dass("train", data, "--epochs", 3, "--out", run := tmp_path / "run").out
    stored, result = json.loads((run / "results.json").read_text()), api.training.evaluate_run(run)
    assert json.loads(dass("eval", run, "--json").out)["by_video"] == stored["by_video"]
    for video, own in stored["by_video"].items():
        assert own == evaluate([result.truths[video]], [result.predictions[video]]).headline()
        assert re.search(rf"{video} .* {own['acc']:.1f}", shown)
    truth, found = (
        np.concatenate(list(own.values())) for own in (result.truths, result.predictions)
    )
    for name in set(truth):
        recall = 100 * np.mean(found[truth == name] == name)
        assert stored["by_class"][name]["recall"] == pytest.approx(recall) and name in shown


def test_figures_for_print_show_every_recording_in_seconds(tmp_path):
    labels = Labelling.of(["background"] * 50 + ["<dig>"] * 30 + ["eat"] * 20).at_rate(0.1)
    sources = {"truth": {f"mouse {n}": labels for n in range(40)}}
    for name in ("a.svg", "a.pdf"):
        write_timeline(tmp_path / name, sources, is_ethogram=True)
    texts = [own.text for own in ElementTree.parse(tmp_path / "a.svg").iterfind(".//{*}text")]
    assert {"mouse 39", "time (s)", "1000"} <= set(texts) and "background" not in texts
    assert texts.count("<dig>") == texts.count("eat") == 40
    content = (tmp_path / "a.pdf").read_bytes()
    assert len(re.findall(rb"/Type /Page\b", content)) == 3 and b"/Type3" not in content


@pytest.mark.long
def test_the_tutorials_commands_give_its_figure_and_its_table(dass, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```sh\n(.*?)```", (DOCS / "tutorial.md").read_text("utf-8"), re.DOTALL)
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        result = dass(*arguments)
        assert (program, result.code) == ("dass", 0), (line, result.err)
    assert json.loads((tmp_path / "trial/results.json").read_text())["frame_f1"] > 90
    assert (tmp_path / "ethogram.pdf").read_bytes().startswith(b"%PDF")
    seconds = {"control": [], "treated": []}
    for row in (row for row in read(tmp_path / "bouts.csv") if row["label"] == "groom"):
        seconds[row["group"]].append(float(row["total_seconds"]))
    assert len(seconds["control"]) == 6 and sum(seconds["treated"]) > 2 * sum(seconds["control"])
