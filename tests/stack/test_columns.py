"""Answers and counters are left out of the features, and real measurements never are."""

import json
from dataclasses import replace

import numpy as np
import pytest

from dass import DassError, load
from dass.data import DataSet, ReadOptions
from dass.training import TrainConfig, evaluate_run, train
from testing.models import SMALL
from tests.stack.lab import assert_refused, table

FRAMES = np.arange(120)
NOISE = np.random.default_rng(0).normal(size=(3, 120)).round(3)


def labels_of(video):
    return (FRAMES + 7 * video) // 20 % 3


def write(root, extra, header=True, shift=0):
    """Three videos, with the columns x and y and then those that `extra` makes from the labels.

    `shift` is added to the training videos' x, so that the test video is another recording.
    """
    for folder in ("features", "labels", "splits"):
        (root / folder).mkdir(exist_ok=True)
    for number, video in enumerate("abc"):
        labels = labels_of(number)
        columns = {"x": NOISE[0] + shift * (video != "c"), "y": NOISE[1]} | extra(labels, number)
        rows = zip(*(np.asarray(own).tolist() for own in columns.values()), strict=True)
        (root / f"features/{video}.csv").write_text(table([*[columns][:header], *rows]))
        (root / f"labels/{video}.txt").write_text("\n".join(f"class{n}" for n in labels))
    (root / "splits/train.split1.bundle").write_text("a\nb")
    (root / "splits/test.split1.bundle").write_text("c")
    return root


NOT_FEATURES = {
    "one-hot": lambda labels, video: 1 * (labels == 1),
    "class number": lambda labels, video: labels,
    "class as a float": lambda labels, video: np.array([0.5, -2.25, 7])[labels],
    "blank in the test video": lambda labels, video: labels * (video < 2),
    "counter": lambda labels, video: FRAMES,
    "running counter": lambda labels, video: FRAMES + 1 + 120 * video,
    "ticks": lambda labels, video: 20 * FRAMES + 5000,
    "rounded clock": lambda labels, video: (FRAMES / 30).round(2),
}
FEATURES = {
    "a nearly perfect switch": lambda labels, video: 1 * (np.roll(labels, 1) == 1),
    "one with little noise": lambda labels, video: labels + NOISE[2] / 100,
    "a match in one video": lambda labels, video: labels if video else NOISE[2],
    "another code in each video": lambda labels, video: (labels + video) % 3,
    "a match in the test video": lambda labels, video: labels if video == 2 else NOISE[2],
    "constant": lambda labels, video: 0 * labels,
    "steady motion": lambda labels, video: 300.5 + FRAMES,
    "a step counter": lambda labels, video: (NOISE[2] > 0).cumsum(),
    "a draining battery": lambda labels, video: 100 - FRAMES / 100,
}


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("kind", NOT_FEATURES)
def test_an_answer_or_counter_is_found_by_its_values(tmp_path, kind, header):
    root = write(tmp_path, lambda *own: {"z9": NOT_FEATURES[kind](*own)}, header)
    data = DataSet(root, ReadOptions())
    for video in data.videos.values():
        np.testing.assert_allclose(video.features(), NOISE[:2], atol=1e-6)
    assert any(note.endswith(": z9." if header else ": column 3.") for note in data.notes)


@pytest.mark.parametrize("kind", FEATURES)
def test_a_measurement_is_kept(tmp_path, kind):
    root = write(tmp_path, lambda *own: {"z": FEATURES[kind](*own)})
    assert DataSet(root, ReadOptions()).columns == ["x", "y", "z"]


def test_a_name_like_a_labels_counts_only_with_values_like_a_labels(tmp_path):
    def extra(labels, video):
        counts = (100 * NOISE[2] ** 2).astype(int)
        return {"activity": counts, "Label": np.roll(labels, 1), "subject": 0 * labels + video}

    assert DataSet(write(tmp_path, extra), ReadOptions()).columns == ["x", "y", "activity"]


def test_counts_of_activity_are_kept_though_mostly_zero(tmp_path):
    counts = (100 * NOISE[2] ** 2).astype(int) * (FRAMES % 60 < 8)
    root = write(tmp_path, lambda *_: {"activity": counts})
    assert DataSet(root, ReadOptions()).columns == ["x", "y", "activity"]


def leaky(labels, video):
    return {"acc [g]": NOISE[2], "groom": 1 * (labels == 1), "junk": ["?", 1] * 60}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"drop_columns": ["JUNK", "x"]}, ["y", "acc [g]"]),
        ({"drop_columns": ["j*", "*[g]"]}, ["x", "y"]),
        ({"keep_columns": ["acc (g)", "g*"]}, ["acc [g]"]),
        ({"keep_columns": ["groom", "x"]}, ["x", "groom"]),
    ],
)
def test_options_choose_and_drop_columns(tmp_path, options, expected):
    assert DataSet(write(tmp_path, leaky), ReadOptions(**options)).columns == expected


def test_an_option_that_fits_no_column_is_refused(tmp_path):
    root = write(tmp_path, leaky)
    assert_refused(root, "a.csv, line 2, column 5: expected a number")
    assert_refused(root, "--column 'z'", "x, y, acc [g]", keep_columns=["z"])
    assert_refused(root, "--drop-column 'z'", drop_columns=["junk", "z"])
    assert_refused(root, "none of its columns is left", drop_columns=["*"])


@pytest.mark.parametrize("header", [True, False])
def test_a_run_reads_new_tables_with_or_without_the_answers(tmp_path, header):
    root = write(tmp_path, lambda labels, _: {"groom": 1 * (labels == 1), "z": NOISE[2]}, header, 1)
    trained = train(TrainConfig(str(root), options=SMALL, epochs=1), root / "run")
    assert evaluate_run(root / "run").scores == trained.scores
    (root / "new.csv").write_text(table([*[("x", "y", "z")][:header], *NOISE.T.tolist()]))
    predictor = load(root / "run")
    for file in ("new.csv", "features/c.csv"):
        np.testing.assert_array_equal(
            predictor.probabilities(root / file), predictor.probabilities(NOISE)
        )


def test_a_stored_run_keeps_columns_that_a_new_one_would_not_choose(tmp_path):
    root = write(
        tmp_path, lambda labels, _: {"ms": 20 * FRAMES, "groom": 1 * (labels == 1)}, shift=1
    )
    config = TrainConfig(str(root), options=SMALL, epochs=1)
    train(replace(config, keep_columns=["x", "y", "ms", "groom"]), root / "run")
    # As 0.5.0 stored such a run.
    record = json.loads((root / "run/run.json").read_text())
    for name in ("keep_columns", "drop_columns", "label_column", "label_fps"):
        del record["config"][name]
    (root / "run/run.json").write_text(json.dumps(record | {"format_version": 4}))

    resumed = train(replace(config, epochs=2), root / "run", resume=True)
    assert evaluate_run(root / "run").scores == resumed.scores
    predictor = load(root / "run")
    assert predictor.record.columns == ["x", "y", "ms", "groom"]
    assert predictor.predict(root / "features/c.csv") == resumed.predictions["c"]
    (root / "new.csv").write_text(table([("x", "y"), *NOISE[:2].T.tolist()]))
    with pytest.raises(DassError, match="needs the column 'ms'"):
        predictor.predict(root / "new.csv")
