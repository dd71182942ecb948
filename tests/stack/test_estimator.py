import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score

import dass as api
from dass import DassError, SequenceClassifier
from testing.models import SMALL

QUICK = dict(options=SMALL, epochs=30, learning_rate=0.01)


@pytest.fixture(scope="module")
def recordings():
    random = np.random.default_rng(0)
    y = [random.permutation(np.arange(6) % 3).repeat(random.integers(15, 30, 6)) for _ in range(6)]
    return [np.eye(3)[own] + 0.3 * random.normal(size=(len(own), 3)) for own in y], y


@pytest.mark.parametrize("classes", [[7, 3, 11], ["walk", "background", "eat"], [0.0, 1.0, 2.0]])
def test_labels_come_back_in_their_own_kind(recordings, classes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = recordings[0], [np.array(classes)[own] for own in recordings[1]]
    state = torch.get_rng_state()
    fitted = SequenceClassifier(**QUICK).fit(X[:5], y[:5])
    assert torch.equal(state, torch.get_rng_state()) and not list(tmp_path.iterdir())
    (found,), (chances,) = fitted.predict(X[5:]), fitted.predict_proba(X[5:])
    assert fitted.classes_.tolist() == sorted(classes)
    assert fitted.score(X[5:], y[5:]) == np.mean(found == y[5]) > 0.9
    assert np.mean(fitted.classes_[chances.argmax(1)] == y[5]) > 0.9


def test_scikit_learn_can_clone_search_and_cross_validate(recordings):
    model = SequenceClassifier("mstcn", **QUICK)
    assert clone(model).get_params() == model.get_params()
    assert cross_val_score(model, *recordings, cv=2, error_score="raise").min() > 0.8
    search = GridSearchCV(model, {"learning_rate": [1e-9, 0.01]}, cv=GroupKFold(2))
    assert search.fit(*recordings, groups=[0, 0, 0, 1, 1, 1]).best_params_ == {
        "learning_rate": 0.01
    }


def test_it_pickles_repeats_and_saves_an_ordinary_run(dass, recordings, tmp_path):
    X, y = recordings
    fitted = SequenceClassifier(**QUICK, fps=10).fit(X, y)
    for twin in (pickle.loads(pickle.dumps(fitted)), clone(fitted).fit(X, y)):
        np.testing.assert_array_equal(twin.predict_proba(X)[0], fitted.predict_proba(X)[0])
    fitted.save(tmp_path / "run")
    np.testing.assert_array_equal(
        api.load(tmp_path / "run").probabilities(X[0]).T, fitted.predict_proba(X)[0]
    )
    np.save(tmp_path / "a.npy", X[0])
    assert (
        dass("predict", tmp_path / "run", tmp_path / "a.npy", "--out", tmp_path / "a.eaf").code == 0
    )
    with pytest.raises(DassError, match="holds a run already"):
        fitted.save(tmp_path / "run")


@pytest.mark.parametrize(("names", "mark"), [("abc", None), ("abc", np.nan), ((0, 1, 2), -1)])
def test_unknown_labels_are_no_class(recordings, names, mark):
    X, y = recordings
    hidden = [[mark if n % 40 < 10 else names[k] for n, k in enumerate(own)] for own in y]
    fitted = SequenceClassifier(**QUICK).fit(X, hidden)
    assert fitted.classes_.tolist() == list(names) and fitted.score(X, hidden) > 0.9


def test_overlapping_classes(recordings):
    X, y = recordings[0], [np.stack([own > 0, own < 2], 1) for own in recordings[1]]
    fitted = SequenceClassifier(**QUICK, class_names=["up", "down"]).fit(X, y)
    assert fitted.predict(X)[0].shape == y[0].shape and fitted.score(X, y) > 0.9
    assert fitted.predictor_.classes == ["up", "down"]


def test_bad_input_is_named(recordings):
    (X, y), model = recordings, SequenceClassifier(**QUICK)
    with pytest.raises(NotFittedError):
        model.predict(X)
    for arguments, cause in [
        ((X[0], y[0]), r"pass \[X\]"),
        ((X, y[1:]), "labels for 5 recordings"),
        ((X[:2], [y[0], y[1][1:]]), r"y\[1\]: has shape"),
        (([X[0], X[1][:, :2]], y[:2]), r"X\[1\]: has shape"),
        (([X[0] * np.nan], y[:1]), r"X\[0\]: holds NaN"),
        ((X[:1], [y[0] * 0 - 1]), "every frame"),
        ((X[:1], [y[0] + 0.5 * np.arange(len(y[0])) / 1000]), "whole numbers"),
    ]:
        with pytest.raises(DassError, match=cause):
            model.fit(*arguments)
