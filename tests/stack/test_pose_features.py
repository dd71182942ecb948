"""Distances and speeds from tracked points, in training and in every way to predict."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import dass as api
from dass import DassError
from dass.data import DataSet, ReadOptions, poses
from dass.data.poses import find_poses
from dass.training import TrainConfig, evaluate_run, train
from testing.models import SMALL
from testing.shared import shared
from tests.stack.lab import LABELS, table

COLUMNS = [f"{point} {kind}" for point in ("snout", "tail") for kind in ("x", "y", "likelihood")]
NAN = float("nan")


def recipe(columns=COLUMNS, **options):
    return find_poses(columns, False, ReadOptions(**options), "a")


def test_the_features_by_hand():
    rows = [(0, 0, 1, 3, 4, 1), (0, 1, 1, 99, 99, 0.1), (NAN, NAN, NAN, 0, 17, 0.5)]
    derived, _ = recipe().continued(np.array(rows, np.float32).T, None)
    distance, snout, tail, *likelihoods, x, y = derived
    np.testing.assert_allclose(distance**2, [5, 18**0.5, 16], 1e-6)
    np.testing.assert_allclose([snout**2, tail**2], [[0, 1, 0], [0, 0, 178**0.5]], 1e-6)
    np.testing.assert_allclose(likelihoods, [[1, 1, 0], [1, 0.1, 0.5]])
    np.testing.assert_allclose([x, y], [[1.5, 1.5, 0], [2, 2.5, 9]])


def test_which_tables_are_poses():
    sensor = ["acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z"]
    assert recipe(sensor) is None and recipe(poses=False) is None
    assert recipe(sensor, poses=True).points == [[0, 1, 2], [3, 4, 5]]
    assert recipe([*COLUMNS, *sensor]).others == [6, 7, 8, 9, 10, 11]
    crowd = recipe([f"p{n} {kind}" for n in range(200) for kind in ("x", "y", "score")])
    assert len(set(crowd.pairs)) == 512
    with pytest.raises(DassError, match="two or more points"):
        recipe(None, poses=True)


def points(seed):
    """The animal stretches while it stirs. Some points are lost, and some far off."""
    random = np.random.default_rng(seed)
    snout = random.uniform(100, 400, 2) + random.normal(size=(100, 2)).cumsum(0)
    tail = snout + np.array([[10 + 9 * len(name), 0] for name in LABELS])
    values = np.column_stack([snout, np.ones(100), tail, np.ones(100)]).round(2)
    values[random.integers(100, size=5), :3] = 900, 900, 0.05
    values[[0, 33], 3:] = NAN
    return values


def write(path, values, order=range(6), rate=None):
    clock = [] if rate is None else [["time (s)", *(np.arange(len(values)) / rate)]]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(table(zip(*clock, *([COLUMNS[c], *values[:, c]] for c in order), strict=True)))
    return path


@pytest.fixture
def posed(tmp_path):
    for seed, name in enumerate("abc"):
        write(tmp_path / f"data/features/{name}.csv", points(seed), rate=10)
        (tmp_path / "data/labels").mkdir(exist_ok=True)
        (tmp_path / f"data/labels/{name}.txt").write_text("\n".join(LABELS))
    return TrainConfig(str(tmp_path / "data"), options=SMALL, epochs=2)


def test_a_run_applies_its_own_recipe_to_files_and_arrays(posed, tmp_path, monkeypatch):
    result = train(replace(posed, min_likelihood=0.5), run := tmp_path / "run")
    assert json.loads((run / "run.json").read_text())["poses"]["min_likelihood"] == 0.5
    assert evaluate_run(run).predictions == result.predictions
    predictor = api.load(run)
    trained_on = DataSet(posed.data, ReadOptions(min_likelihood=0.5)).videos["a"].features()
    monkeypatch.setattr(poses, "_FRAMES_AT_ONCE", 17)
    for source in (points(0), write(tmp_path / "new.csv", points(0), [3, 4, 5, 0, 1, 2])):
        np.testing.assert_array_equal(predictor.open(source).read(), trained_on)


def test_speeds_are_those_at_the_runs_frame_rate(posed, tmp_path):
    train(posed, tmp_path / "run")
    steady = np.array([[n, 0, 1, n + 9, 0, 1] for n in range(200)], float)
    slow, fast = (
        api.load(tmp_path / "run").open(write(tmp_path / "x.csv", own, rate=rate)).read()
        for own, rate in ((steady[::2], 10), (steady, 20))
    )
    np.testing.assert_allclose(fast[:, 2::2], slow[:, 1:], 1e-5)


def test_a_run_on_raw_columns_keeps_them_when_it_is_resumed(posed, tmp_path):
    config = replace(posed, fill_gaps=True)
    train(replace(config, poses=False), tmp_path / "run")
    train(replace(config, epochs=3), tmp_path / "run", resume=True)
    assert api.load(tmp_path / "run").record.channels == 6
    with pytest.raises(DassError, match="cannot resume"):
        train(replace(config, epochs=4, poses=True), tmp_path / "run", resume=True)


def test_a_stream_and_an_export_derive_the_same(posed, tmp_path):
    train(replace(posed, options=SMALL | {"causal": True}, subsample=2), tmp_path / "run")
    predictor, x = api.load(tmp_path / "run"), points(5).astype(np.float32)
    want, stream = predictor.probabilities(x), predictor.stream("frames-first")
    pieces = [stream.push_probabilities(own) for own in np.split(x, [1, 1, 33, 34, 71])]
    np.testing.assert_allclose(np.concatenate(pieces, 1), want, atol=1e-5)

    onnxruntime = pytest.importorskip("onnxruntime")
    api.training.export_run(tmp_path / "run", tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    np.testing.assert_allclose(session.run(None, {"features": x.T[None]})[0][0], want, atol=1e-4)


def test_real_sleap_poses_have_no_likelihoods_and_need_no_option(tmp_path):
    for folder in ("features", "labels"):
        (tmp_path / folder).mkdir()
    shutil.copy(shared("data/lab_files/predictions.analysis.h5"), tmp_path / "features/a.h5")
    (tmp_path / "labels/a.csv").write_text("label,start_frame,end_frame\nchase,100,300\n")
    (video,) = DataSet(tmp_path, ReadOptions(), whole=True).videos.values()
    assert video.features().shape == (26 * 25 // 2 + 2 * 26 + 2, 3000)
    assert np.isfinite(video.features()).all()
