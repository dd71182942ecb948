"""Frames that nobody annotated, which neither the loss, the priors nor the scores count."""

import json

import numpy as np
import pytest
import torch

from dass import DassError
from dass.data import DataSet, ReadOptions, check, write_synthetic_data
from dass.data.dataset import PlainDataSet
from dass.metrics import UNKNOWN, evaluate, segments
from dass.models import MODELS
from dass.models.priors import SegmentPriors
from dass.report.folders import score_folders
from dass.training import TrainConfig, evaluate_run, train
from tests.stack.lab import LABELS, place_of, table
from tests.stack.test_overlaps import HEADER, expected, names_of_a

HIDDEN = [None if 40 <= n < 60 else name for n, name in enumerate(LABELS)]
CLASSES = ("background", "cut tomato", "stir")
KNOWN = [(n, a, b) for n, a, b in segments(HIDDEN) if n]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([[name or "?"] for name in HIDDEN], {}),
        ([[name or "Unknown"] for name in HIDDEN], {}),
        ([("frame", "label"), *((n, name or -1) for n, name in enumerate(HIDDEN))], {}),
        ([CLASSES, *([+(c == name) if name else -1 for c in CLASSES] for name in HIDDEN)], {}),
        ([CLASSES[1:], *([+(c == n) if n else "NaN" for c in CLASSES[1:]] for n in HIDDEN)], {}),
        ([HEADER, *segments(LABELS), ("out of view", 40, 60)], {"unknown": ["Out of view"]}),
        ([HEADER, *KNOWN], {"gaps": "unknown"}),
    ],
)
def test_cells_ranges_and_gaps_can_be_unknown(lab, rows, options):
    place_of(lab, "groundTruth/a.csv").write_text(table(rows))
    assert names_of_a(lab, **options) == HIDDEN
    assert check(lab, **options).notes[0].startswith("10% of the labels are unknown")
    with pytest.raises(DassError, match=r"a\.csv: marks frames as not annotated"):
        PlainDataSet(lab, ReadOptions(**options), [1])


def test_a_class_called_unknown_stays_one_if_the_mapping_or_the_user_says_so(lab):
    labels = [name or "unknown" for name in HIDDEN]
    place_of(lab, "groundTruth/a.txt").write_text("\n".join(labels))
    assert names_of_a(lab, unknown=[""]) == labels
    (lab / "mapping.txt").write_text(table(enumerate([*CLASSES, "unknown"]), " "))
    assert names_of_a(lab) == labels
    assert score_folders(lab, lab / "groundTruth").truths["a"] == labels


def test_one_class_alone_can_be_unknown(lab):
    place_of(lab, "groundTruth/a.csv").write_text(
        table([CLASSES[1:], *[(1, -1)] * 50, *[(0, -1)] * 50])
    )
    labels = DataSet(lab, ReadOptions(multi_label=True)).videos["a"].labels
    assert labels.tolist() == [[1, UNKNOWN]] * 50 + [[0, UNKNOWN]] * 50
    assert names_of_a(lab) == expected(("cut tomato", 50), (None, 50))


def test_scores_do_not_depend_on_what_is_predicted_there():
    truth = expected(("a", 10), (None, 10), ("b", 10))
    for middle in ("a", "b", "c"):
        found = expected(("a", 10), (middle, 10), ("b", 5), ("a", 5))
        scores = evaluate([truth, [None] * 3], [found, ["c"] * 3])
        assert (scores.acc, scores.tp, scores.fp, scores.videos) == (75, [2] * 3, [1] * 3, 1)
        assert scores.edit == pytest.approx(200 / 3)
    assert evaluate([[1, UNKNOWN]], [[1, 0]]).acc == 100
    with pytest.raises(DassError, match="every true label is unknown"):
        evaluate([[None]], [["a"]])


def test_priors_learn_no_order_across_unknown_frames():
    priors = SegmentPriors(3)
    priors.fit([torch.tensor([0, 0, UNKNOWN, 1, 1, 2, 2])] * 5)
    chances = priors.log_transitions.exp()
    torch.testing.assert_close(chances[0], torch.full((4,), 0.25))
    assert chances[1, 2] > 0.9 and priors.typical_length == 2


def keep_some_bouts(data, share, videos):
    random = np.random.default_rng(0)
    for path in sorted((data / "groundTruth").iterdir())[:videos]:
        rows = [row for row in segments(path.read_text().split()) if random.random() < share]
        path.write_text(table([HEADER, *rows]))


@pytest.mark.parametrize("model", MODELS)
def test_every_model_trains_with_unknown_frames(data, tmp_path, model):
    keep_some_bouts(data, 0.5, 6)
    (data / "groundTruth/synthetic-01.txt").write_text(table([HEADER]))
    pretraining = 1 if model == "bcn" else None
    config = TrainConfig(
        str(data), model=model, epochs=1, gaps="unknown", pretrain_epochs=pretraining
    )
    result = train(config, tmp_path / "run")
    assert np.isfinite(json.loads((tmp_path / "run/results.json").read_text())["losses"]).all()
    assert None in result.truths["synthetic-06"]
    assert evaluate_run(tmp_path / "run").scores == result.scores
    assert score_folders(data, tmp_path / "run", gaps="unknown").scores == result.scores


def test_a_third_of_the_bouts_teach_the_classes_and_without_the_option_there_is_a_warning(
    dass, tmp_path
):
    write_synthetic_data(data := tmp_path / "data")
    keep_some_bouts(data, 0.3, 16)
    assert "Warning: the labels look partial" in dass("check", data).out
    shown = dass("train", data, "--epochs", 1, "--out", tmp_path / "a").err
    assert "count as background" in shown and "Warning: the labels look partial" in shown
    config = TrainConfig(str(data), epochs=15, gaps="unknown")
    assert train(config, tmp_path / "b").scores.f1[2] > 75


def warnings_of(root):
    return [note for note in check(root).notes if note.startswith("Warning")]


def test_partial_labels_are_noticed_without_any_labelled_background(tmp_path):
    write_synthetic_data(data := tmp_path / "data", videos=30)
    texts = {path: segments(path.read_text().split()) for path in (data / "groundTruth").iterdir()}

    def write(keeps):
        for path, rows in sorted(texts.items()):
            kept = [row for row in rows if row.label != "background" and keeps(path, row)]
            path.write_text(table([HEADER, *kept]))

    # Rare behaviours leave large gaps too, but those look different.
    write(lambda path, row: row.label in ("take", "pour"))
    assert warnings_of(data) == []
    random = np.random.default_rng(0)
    write(lambda path, row: random.random() < 0.4 or row.start < 80)
    assert "look like those that have one" in warnings_of(data)[0]
    write(lambda path, row: "07" not in path.name)
    assert "a long stretch of synthetic-07" in warnings_of(data)[0]
