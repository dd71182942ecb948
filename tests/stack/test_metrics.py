import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dass import DassError
from dass.metrics import evaluate
from dass.metrics.segments import edit_score
from dass.report.folders import score_folders
from testing.shared import shared

VARIANTS = ["mstcn", "legacy", "bcn_breakfast", "bcn_50salads"]


@pytest.fixture(scope="module")
def golden():
    return json.loads(shared("golden/metrics.json").read_text())


def frames(runs):
    return [label for label, length in runs for _ in range(length)]


def score(golden, pairs, variant):
    rules = golden["variants"][variant]
    return evaluate(
        [frames(pair["truth"]) for pair in pairs],
        [frames(pair["prediction"]) for pair in pairs],
        background=rules["background"],
        protocol={"T": "mstcn", "T-1": "legacy"}[rules["last_end"]],
    )


def assert_scores(scores, expected, name):
    for key, value in expected.items():
        if key != "error" and value != "nan":
            assert getattr(scores, key) == pytest.approx(value, abs=1e-9), (name, key)
    assert all(0 <= value <= 100 for value in (scores.acc, scores.edit, *scores.f1))


@pytest.mark.parametrize("variant", VARIANTS)
def test_single_videos_match_the_golden_scores(golden, variant):
    assert len(golden["pairs"]) == 42
    for pair in golden["pairs"]:
        assert_scores(score(golden, [pair], variant), pair["scores"][variant], pair["name"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_splits_match_the_golden_scores(golden, variant):
    for name, pooled in golden["pooled"].items():
        pairs = [pair for pair in golden["pairs"] if pair["name"] in pooled["pairs"]]
        assert_scores(score(golden, pairs, variant), pooled["scores"][variant], name)


def test_scores_where_the_original_code_has_none():
    quiet, acting = ["background"] * 4, ["background", "a", "a", "background"]
    both = evaluate([quiet], [quiet])
    assert (both.acc, both.edit, both.f1) == (100, 100, [0, 0, 0])
    invented = evaluate([quiet], [acting])
    assert (invented.acc, invented.edit, invented.fp) == (50, 0, [1, 1, 1])
    short = evaluate([["a"] * 10], [["a"] * 9])
    assert (short.acc, short.edit, short.f1) == (90, 100, [100, 100, 100])


def test_arrays_and_tensors_of_class_numbers():
    truth, prediction = [0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 0, 2]
    expected = evaluate([truth], [prediction], background=[0])
    assert expected.tp == [2, 2, 2]
    assert evaluate(np.array([truth]), torch.tensor([prediction]), background=[0]) == expected


@pytest.mark.parametrize(
    ("truths", "predictions", "message"),
    [
        ([], [], "0 true videos"),
        ([["a"]], [["a"], ["a"]], "1 true videos and 2 predicted"),
        ([["a"] * 100], [["a"] * 93], "100 true labels and 93 predicted"),
        ([["a"] * 100], [["a"] * 107], "100 true labels and 107 predicted"),
        (["take", "take"], ["take", "pour"], "lists of videos"),
        ([0, 1], [0, 1], "lists of videos"),
        ([["a"]], [[0]], "has class names, and the other has class numbers"),
    ],
)
def test_mistakes_are_named(truths, predictions, message):
    with pytest.raises(DassError, match=message):
        evaluate(truths, predictions)


@pytest.mark.parametrize(("name", "accuracy"), [("gtea", 77.8), ("50salads", 82.9)])
def test_real_mstcn_predictions(name, accuracy):
    truth, splits = shared(f"data/labels_{name}/groundTruth"), shared(f"data/pred_mstcn/{name}")
    scores = [score_folders(truth, split).scores.acc for split in splits.iterdir()]
    assert np.mean(scores) == pytest.approx(accuracy, abs=0.05)


@pytest.mark.parametrize("name", ["background", "Background", "BACKGROUND"])
def test_the_default_background_is_found_in_any_letter_case(name):
    scores = evaluate([[name, "pour", name]], [[name, "stir", name]])
    assert (scores.edit, scores.f1, scores.background) == (0, [0, 0, 0], [name])


@given(*[st.lists(st.integers(0, 2), max_size=150)] * 2)
def test_the_edit_score_is_that_of_the_textbook_table(first, second):
    row = list(range(len(second) + 1))
    for done, label in enumerate(first, start=1):
        above, row = row, [done]
        for n, other in enumerate(second):
            row.append(min(above[n] + (label != other), above[n + 1] + 1, row[n] + 1))
    expected = 100 * (1 - row[-1] / max(1, len(first), len(second)))
    assert edit_score(np.array(first), np.array(second)) == expected
