"""Labels that overlap: as tracks, or resolved into one class for each frame."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch

import dass as api
import dass_kernels
from dass import DassError
from dass.data import DataSet, ReadOptions
from dass.metrics import UNKNOWN, evaluate_tracks
from dass.models import build, chunks
from dass.report.folders import score_folders
from dass.training import TrainConfig, evaluate_run, train
from testing.models import SMALL
from testing.shared import shared
from tests.stack.conftest import assert_same_weights
from tests.stack.lab import assert_refused, place_of, table

HEADER = ("label", "start_frame", "end_frame")
ROWS = [("walk", 10, 50), ("sniff", 30, 70), ("marker", 0, 100)]


def expected(*runs):
    return [name for name, length in runs for _ in range(length)]


def names_of_a(lab, **options):
    data = DataSet(lab, ReadOptions(**options))
    return api.metrics.Labelling(data.classes.names, data.videos["a"].labels).names()


@pytest.fixture
def overlapping(lab):
    place_of(lab, "groundTruth/a.csv").write_text(table([HEADER, *ROWS]))
    return lab


def test_the_refusal_names_the_ways_out(overlapping):
    assert_refused(overlapping, "a.csv, line 2", "--multi-label", "--prefer", "--ignore-class")


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        (dict(prefer=["SNIFF"], ignore_classes=["marker"]), (20, 40, "background")),
        (dict(prefer=["walk"], ignore_classes=["Marker"]), (40, 20, "background")),
        (dict(prefer=["sniff", "walk"]), (20, 40, "marker")),
    ],
)
def test_one_class_wins(overlapping, options, runs):
    walk, sniff, rest = runs
    want = expected((rest, 10), ("walk", walk), ("sniff", sniff), (rest, 30))
    assert names_of_a(overlapping, **options) == want


def test_a_winner_inside_another_bout_cuts_it_in_two(lab):
    place_of(lab, "groundTruth/a.csv").write_text(table([HEADER, ("a", 0, 100), ("b", 40, 45)]))
    assert names_of_a(lab, prefer=["b"]) == expected(("a", 40), ("b", 5), ("a", 55))
    assert names_of_a(lab, prefer=["a"]) == ["a"] * 100


TRACKS = expected(((), 10), (("walk",), 20), (("sniff", "walk"), 20), (("sniff",), 20), ((), 30))


@pytest.mark.parametrize("form", ["segments", "seconds", "columns"])
def test_each_class_has_a_track(lab, form):
    rows = {
        "segments": [HEADER, *ROWS[:2]],
        "seconds": [("behavior", "start (s)", "stop (s)"), ("walk", 1.0, 5.0), ("sniff", 3.0, 7.0)],
        "columns": [("walk", "sniff"), *((+("walk" in t), +("sniff" in t)) for t in TRACKS)],
    }[form]
    place_of(lab, "groundTruth/a.csv").write_text(table(rows))
    assert names_of_a(lab, multi_label=True, fps=10) == TRACKS


def test_a_mapping_that_is_made_serves_other_options_too(overlapping):
    DataSet(
        overlapping, ReadOptions(prefer=["walk"], ignore_classes=["marker"], gaps="unknown")
    ).save()
    assert names_of_a(overlapping, multi_label=True)[40] == ("marker", "sniff", "walk")
    assert names_of_a(overlapping, multi_label=True, ignore_classes=["marker"]) == TRACKS


def test_a_misspelt_class_is_named(overlapping):
    data = DataSet(overlapping, ReadOptions(multi_label=True, ignore_classes=["markr"]))
    assert "No label matches --ignore-class 'markr'." in data.notes


def test_all_of_the_real_open_field_recordings_are_read(tmp_path):
    path = shared("data/lab_files/open_field_labels.csv")
    with path.open() as file:
        rows = [r for r in csv.DictReader(file, delimiter=";") if r["Experimenter"] == "rater1"]
    for folder in ("features", "labels"):
        (tmp_path / folder).mkdir()
    shutil.copy(path, tmp_path / "labels")
    for number, video in enumerate({row["ID"] for row in rows}):
        np.save(tmp_path / f"features/{video}.npy", np.full((2, 16_000), number))
    markers = ["Start/End", "StartEnd", "_DEFAULT"]
    options = dict(fps=25, label_column="type", tracks=["rater1"], ignore_classes=markers)
    data = DataSet(tmp_path, ReadOptions(multi_label=True, **options))
    assert len(data.videos) == 20
    for row in (row for row in rows if row["type"] not in markers):
        middle = int(12.5 * (float(row["from"]) + float(row["to"])))
        assert data.videos[row["ID"]].labels[middle, data.classes.find(row["type"])] == 1


def test_track_scores_by_hand():
    truth = np.array([[1, 1, 1, 1, 0, 0, 1, 1], [0, 0, 1, 1, 1, 1, UNKNOWN, UNKNOWN], [0] * 8]).T
    found = np.array([[1, 1, 1, 0, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1, 1], [0] * 8]).T
    chances = np.array([[9, 8, 7, 4, 5, 1, 3, 2], [1, 2, 7, 7, 7, 7, 0, 0], [1] * 8]).T / 10
    scores = evaluate_tracks([truth], [found], [chances])
    assert scores.frame_f1 == pytest.approx((200 * 3 / 9 + 100) / 2)
    assert scores.f1 == pytest.approx([(200 / 3 + 100) / 2] * 3)
    assert scores.map == pytest.approx((100 * (3 + 4 / 5 + 5 / 6 + 6 / 7) / 6 + 100) / 2)
    assert "map" not in evaluate_tracks([truth], [found]).headline()
    with pytest.raises(DassError, match="same videos"):
        evaluate_tracks([truth], [found[:5]])


def write_tracks(root, videos=6):
    """Each class shows in a channel of its own, and they overlap at random."""
    random = np.random.default_rng(0)
    for folder in ("features", "labels"):
        (root / folder).mkdir(parents=True)
    for video in range(videos):
        tracks = np.stack([(random.random(30) < 0.4).repeat(n)[:240] for n in (16, 22, 28)])
        np.save(root / f"features/v{video}.npy", tracks + 0.3 * random.normal(size=tracks.shape))
        (root / f"labels/v{video}.csv").write_text(table([("dig", "=eat", "hop"), *tracks.T + 0]))
    return root


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("tracks")
    config = TrainConfig(
        str(write_tracks(root / "data")),
        options=SMALL,
        epochs=30,
        learning_rate=0.01,
        multi_label=True,
        fps=10,
    )
    return root, config, train(config, root / "run")


def test_training_finds_the_overlaps_and_every_interface_agrees(trained):
    root, _, result = trained
    assert min(own["frame_f1"] for own in result.by_class.values()) > 90
    assert any(len(labels) > 1 for own in result.predictions.values() for labels in own)
    assert evaluate_run(root / "run").scores == result.scores
    stored = json.loads((root / "run/results.json").read_text())
    assert (stored["map"], stored["by_class"]) == (result.scores.map, result.by_class)
    scored = score_folders(root / "data", root / "run", multi_label=True).scores
    assert (scored.f1, scored.frame_f1) == (result.scores.f1, result.scores.frame_f1)


@pytest.mark.parametrize("form", ["txt", "csv", "json", "eaf", "vtt", "boris"])
def test_overlapping_predictions_read_back(dass, trained, tmp_path, form):
    root = trained[0]
    assert (
        dass(
            "predict", root / "run", root / "data/features", "--out", tmp_path, "--format", form
        ).code
        == 0
    )
    found = score_folders(root / "data", tmp_path, multi_label=True, fps=10).predictions
    predictor = api.load(root / "run")
    assert found == {f"v{n}": predictor.predict(root / f"data/features/v{n}.npy") for n in range(6)}


def test_what_cannot_hold_overlaps_says_so(dass, trained, tmp_path):
    root = trained[0]
    arguments = root / "run", root / "data/features", "--out", tmp_path, "--format", "mstcn"
    dass("predict", *arguments).assert_error("cannot hold classes that overlap")
    arguments = root / "data", "--multi-label", "--model", "asrf", "--out", tmp_path / "run"
    dass("train", *arguments).assert_error("asrf gives each frame one class", "mstcn")


def test_resuming_changes_nothing(trained, tmp_path):
    root, config, _ = trained
    train(config.overridden({"epochs": 11}), tmp_path)
    train(config, tmp_path, resume=True)
    assert_same_weights(tmp_path, root / "run")


@pytest.mark.parametrize("name", ["dass", "mstcn2", "asformer"])
def test_batches_and_chunks_give_what_a_video_gives_alone(name, monkeypatch):
    torch.manual_seed(0)
    model = build(name, 4, 3, multi_label=True, n_stages=2, n_layers=3, n_features=8).eval()
    model.fit_loss_weights([torch.randint(2, (3, 12)).repeat_interleave(9, 1)])
    x = 3 * torch.randn(2, 4, 30).repeat_interleave(5, 2)
    with torch.no_grad():
        # So that each class is present in about half of the frames.
        model.stages[-1].conv_out.bias -= model(x).logits.mean((0, 2))
        alone = model.decode(model(x[1:, :, :100]))[0]
        batch = model.decode(model(x, torch.tensor([150, 100])))
        monkeypatch.setattr(chunks, "CHUNK_FRAMES", 32)
        _, chunked = model.run_in_chunks(chunks.FrameSource.of(x[1:, :, :100]))
    assert alone.shape == (3, 100) and 0 < alone.sum() < 300
    assert torch.equal(batch[1, :, :100], alone) and torch.equal(chunked, alone)
    assert (batch[1, :, 100:] == UNKNOWN).all()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_stream_has_a_sigmoid_for_each_class(trained, tmp_path, backend):
    root, config, _ = trained
    train(config.overridden({"epochs": 3, "options": SMALL | {"causal": True}}), tmp_path)
    predictor, x = api.load(tmp_path), np.load(root / "data/features/v0.npy")
    with dass_kernels.backend(backend):
        streamed = predictor.stream().push_probabilities(x)
        assert predictor.stream().push(x) == predictor.predict(x)
    np.testing.assert_allclose(streamed, predictor.probabilities(x), atol=1e-5)


def test_an_export_gives_the_tracks(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    root = trained[0]
    api.training.export_run(root / "run", tmp_path / "a.onnx")
    x = np.load(root / "data/features/v0.npy").astype(np.float32)
    _, labels = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"features": x[None]})
    np.testing.assert_array_equal(labels[0].T, api.load(root / "run").labels(x).values)


@pytest.mark.long
def test_a_study_has_the_scores_of_tracks(trained, tmp_path):
    _, config, result = trained
    summary = api.study.run_study({"a": config}, tmp_path, seeds=1, splits=[1])
    assert summary.models[0].runs[0].scores == pytest.approx(result.scores.headline())
    assert "frame_f1_mean" in (tmp_path / "results.csv").read_text()
    page = (tmp_path / "report.html").read_text()
    assert "<th>mAP</th>" in page and "dig: truth" in page and "Confusion" not in page
