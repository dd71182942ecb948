import csv
import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from dass import DassError
from dass.data import write_synthetic_data
from dass.metrics.classes import class_scores, confusion
from dass.progress import Monitor
from dass.study import run_study, running, tables
from dass.study.pool import run_jobs
from dass.training import TrainConfig, train
from testing.models import SMALL
from tests.stack.conftest import assert_same_weights, snapshot

ODD = r"=<b>$5_{x}&\input%"


class Interrupted(Monitor):
    def noted(self, message):
        if message.endswith(": done"):
            raise KeyboardInterrupt


class Counting(Monitor):
    """Keeps the numbers of pending and of finished runs, if any are pending."""

    counts, rescored = None, 0

    def noted(self, message):
        if found := re.match(r"Scoring (\d+) trained runs", message):
            self.rescored = int(found[1])
        if found := re.match(r"Training (\d+) runs.*?(?: (\d+) are finished already.)?$", message):
            self.counts = int(found[1]), int(found[2] or 0)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Two models, two splits of three and two seeds, stopped once on the way."""
    root = tmp_path_factory.mktemp("study")
    write_synthetic_data(data := root / "<i>my_data", videos=6, channels=10, actions=4)
    shutil.rmtree(data / "splits")
    (data / "mapping.txt").unlink()
    for path in (data / "groundTruth").iterdir():
        path.write_text(path.read_text().replace("take", ODD))
    for path in list(data.rglob("synthetic-01.*")):
        path.rename(path.with_stem("<script>x"))
    config = TrainConfig(str(data), options=SMALL, epochs=2, folds=3, background=[ODD])
    models = {"dass": config, "plain_tcn": replace(config, model="mstcn")}
    options = {"seeds": 2, "splits": [1, 3], "jobs": 2, "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        run_study(models, root / "out", **options, monitor=Interrupted())
    assert not (root / "out/results.csv").exists()
    summary = run_study(models, root / "out", **options, monitor=(monitor := Counting()))
    # The other worker may have been stopped between its last epoch and its scores.
    assert monitor.counts[1] >= 1 and sum(monitor.counts) + monitor.rescored == 8
    return root / "out", models, options, summary


def test_a_run_of_a_study_is_the_run_that_train_gives(finished, tmp_path):
    out, models, _, _ = finished
    torch.set_num_threads(1)
    train(replace(models["dass"], split=3, seed=1), tmp_path / "alone", device="cpu")
    assert_same_weights(out / "runs/dass/split3/seed1", tmp_path / "alone")


def test_every_table_has_the_mean_over_splits_and_the_spread_over_seeds(finished):
    out = finished[0]
    edits = [
        [
            json.loads((out / f"runs/dass/split{k}/seed{s}/results.json").read_text())["edit"]
            for k in (1, 3)
        ]
        for s in (0, 1)
    ]
    mean, std = np.mean(edits), np.mean(edits, 1).std(ddof=1)
    assert std > 0
    content = json.loads((out / "results.json").read_text())
    assert content["models"]["dass"]["edit"] == pytest.approx({"mean": mean, "std": std})
    row = next(csv.DictReader((out / "results.csv").read_text().splitlines()))
    assert [float(row["edit_mean"]), float(row["edit_std"])] == pytest.approx([mean, std], abs=1e-4)
    assert rf"{mean:.1f} $\pm$ {std:.1f}" in (out / "results.tex").read_text()
    assert f"{mean:.1f} ± {std:.1f}" in (out / "report.html").read_text()


@pytest.mark.parametrize("name", ["results.csv", "results.json", "results.tex", "report.html"])
def test_every_table_states_its_protocol(finished, name):
    text = (finished[0] / name).read_text()
    for statement in (
        "1, 3 (ONLY 2 of 3)",
        "0, 1",
        "input",
        "ends at T (protocol mstcn)",
        "the last",
        "by video",
    ):
        assert statement in text


def test_a_choice_on_the_test_videos_is_in_the_table(finished):
    summary = finished[3]
    summary = replace(summary, protocol=replace(summary.protocol, epoch_choice="test"))
    for render in (tables.as_csv, tables.as_json, tables.as_latex):
        assert "CHOSEN ON THE TEST VIDEOS" in render(summary)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_names_stay_text_and_the_page_stands_alone(finished):
    out = finished[0]
    page = Page((out / "report.html").read_text())
    assert not {"script", "b", "link", "img"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert {ODD, "<i>my_data", "Confusion matrix", "Per-class scores"} <= set(page.texts)
    assert ("<script>x" in page.texts) == ("<script>x" in finished[3].truths)
    # A loss curve for each of the eight runs, and LTAM's weights for four.
    assert page.tags.count("polyline") == 12 and page.texts.count("LTAM's weights") == 1
    row = next(csv.DictReader((out / "results.csv").read_text().splitlines()))
    assert row["background_classes"] == f"'{ODD}"
    latex = (out / "results.tex").read_text()
    assert r"=\textless{}b\textgreater{}\$5\_\{x\}\&\textbackslash{}input\%" in latex
    assert r"plain\_tcn &" in latex


def test_a_finished_study_trains_nothing_and_refuses_other_settings(finished):
    out, models, options, _ = finished
    before = snapshot(out)
    run_study(models, out, **options, monitor=(monitor := Counting()))
    assert monitor.counts is None
    for change in ({"learning_rate": 0.1}, {"epochs": 1}):
        with pytest.raises(DassError, match="--overwrite"):
            run_study({"dass": replace(models["dass"], **change)}, out, **options)
    with pytest.raises(DassError, match="not a study"):
        run_study(models, models["dass"].data, **options)
    with pytest.raises(DassError, match="is used for a folder"):
        run_study({"../up": models["dass"]}, out, **options)
    assert snapshot(out) == before


def test_a_model_that_fails_gets_no_row_and_the_others_go_on(dass, data, tmp_path):
    text = "epochs = 2\n[options]\nn_stages = 1\nn_layers = 3\n[variants.good]\nmodel = 'mstcn'\n"
    (tmp_path / "my.toml").write_text(text + "[variants.wild]\nlearning_rate = 1e30\n")
    flags = ["--config", tmp_path / "my.toml", "--seeds", 1, "--out", tmp_path / "out"]
    result = dass("study", data, *flags, "--device", "cpu")
    assert result.code == 1 and "wild, split 1, seed 0" in result.err and "became nan" in result.err
    assert "good" in result.out and "wild has no row" in result.out and "all 1" in result.out
    assert list(json.loads((tmp_path / "out/results.json").read_text())["models"]) == ["good"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--models", "dass,lstm"], "unknown model"),
        (["--splits", "1,2"], "train.split2.bundle"),
        (["--splits", "one"], "--splits takes comma-separated numbers"),
        (["--option", "window=4"], "window must be"),
    ],
)
def test_a_bad_study_stops_before_it_starts(dass, data, tmp_path, flags, cause):
    dass("study", data, "--out", tmp_path / "out", *flags).assert_error(cause)
    assert not (tmp_path / "out").exists()


def test_per_class_scores():
    truth, prediction = np.repeat([0, 1, 0], [4, 4, 2]), np.repeat([0, 1, 2], [5, 3, 2])
    scores = class_scores([(truth, prediction)], 4, "mstcn")
    assert confusion([(truth, prediction)], [0, 1, 2]).tolist() == [[4, 0, 2], [1, 3, 0], [0, 0, 0]]
    np.testing.assert_allclose(scores.precision, [80, 100, 0, np.nan])
    np.testing.assert_allclose(scores.recall, [400 / 6, 75, np.nan, np.nan])
    np.testing.assert_allclose(scores.segment_f1[-1], [200 / 3, 100, 0, np.nan])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_runs_that_share_a_process_take_turns_and_are_what_they_are_alone(
    monkeypatch, config, tmp_path, device
):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    epochs = []

    def tapped(jobs, devices, options, on_epoch, on_finish):
        def listen(job, epoch):
            epochs.append((job.name, job.config.seed))

        return run_jobs(jobs, devices, options, listen, on_finish)

    monkeypatch.setattr(running, "run_jobs", tapped)
    config = replace(config, epochs=6)
    models = {"wild": replace(config, learning_rate=1e30), "tame": config}
    options = {"seeds": 2, "splits": [1], "jobs": 1, "streams": 4, "device": device}
    summary = run_study(models, tmp_path / "out", **options)
    assert len(summary.failures) == 2 and len(summary.models) == 1
    assert len(epochs) == 12 and len(set(epochs[:6])) == 2
    torch.set_num_threads(1)
    for seed in (0, 1):
        train(replace(config, seed=seed), tmp_path / f"alone{seed}", device=device)
        assert_same_weights(
            tmp_path / f"out/runs/tame/split1/seed{seed}", tmp_path / f"alone{seed}"
        )


def test_diffact_and_fact_are_studied_beside_the_default(dass, data, tmp_path):
    flags = ["--models", "dass,diffact,fact", "--epochs", 1, "--splits", 1, "--seeds", 1]
    result = dass("study", data, "--out", tmp_path / "study", *flags)
    assert result.code == 0 and "diffact" in result.out and " fact" in result.out
