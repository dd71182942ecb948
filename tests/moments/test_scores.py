import numpy as np
import pytest

from dass.metrics.spans import (
    Instance,
    average_recall,
    detection_scores,
    grounding_scores,
    mean_average_precision,
    suppress,
)


def test_nms_drops_only_what_overlaps_a_kept_span_by_more_than_the_threshold():
    spans = np.array([[0, 8], [0, 4], [1, 8], [2, 9], [20, 21]], float)
    assert suppress(spans, [0.9, 0.5, 0.8, 0.1, 0.6], 0.5, 5) == [0, 4, 1]
    assert suppress(spans, [0.9, 0.5, 0.8, 0.1, 0.6], 0.5, 2) == [0, 4]


def test_recall_needs_an_iou_strictly_above():
    ranked = [np.array([[0, 5], [0, 9]]), np.array([[20, 30]] * 5 + [[0, 10]])]
    assert grounding_scores(ranked, [(0, 10)] * 2, [0.4, 0.5]) == {
        "R@1 IoU>0.4": 50, "R@1 IoU>0.5": 0, "R@5 IoU>0.4": 50, "R@5 IoU>0.5": 50, "mIoU": 25,
    }  # fmt: skip


def test_average_precision_by_hand():
    truths = {
        "a": [Instance("x", 0, 10), Instance("x", 20, 30)],
        "b": [Instance("x", 0, 10), Instance("y", 0, 4)],
    }
    found = {
        # A hit, its repeat, and a hit at an IoU of exactly 0.5.
        "a": [Instance("x", 0, 10, 0.9), Instance("x", 0, 9, 0.8), Instance("x", 20, 25, 0.7)],
        "b": [Instance("x", 0, 10, 0.6), Instance("z", 0, 4, 1)],
    }
    precisions = mean_average_precision(found, truths)
    assert precisions[0] == pytest.approx(100 * (1 + 3 / 4 + 3 / 4) / 3 / 2)
    assert precisions[1:] == pytest.approx([100 * (1 + 2 / 4) / 3 / 2] * 9)


def test_a_detection_takes_the_next_best_truth_when_the_best_is_claimed():
    truths = {"a": [Instance("x", 0, 10), Instance("x", 0, 8)]}
    found = {"a": [Instance("x", 0, 10, 0.9), Instance("x", 0, 10, 0.8)]}
    assert mean_average_precision(found, truths) == [100] * 7 + [50] * 3


def test_each_video_keeps_the_same_share_of_its_proposals():
    truths = {"a": [Instance("x", 0, 10)], "b": [Instance("x", 0, 10)]}
    misses = [Instance("y", 50, 60, 0.9)]
    found = {
        "a": misses * 2 + [Instance("y", 0, 10, 0.5)] + [Instance("y", 50, 60, 0)] * 3,
        "b": [*misses, Instance("y", 0, 7, 0.1)],
    }
    # Of 6 and 2 they keep 1 and 0, 3 and 1, 4 and 1, and then all.
    assert average_recall(found, truths)[:5] == [0, 50, 50, 75, 75]


def test_the_truth_scores_100_and_nothing_scores_0():
    truths = {"a": [Instance("x", 0, 10)], "b": [Instance("y", 3, 4)]}
    assert list(detection_scores(truths, truths).values()) == [100] * 5 + [99]
    assert set(detection_scores({}, truths).values()) == {0}
