import itertools

import numpy as np
import pytest

from dass.tubes import tracking
from dass.tubes.boxes import Detections, box_iou
from dass.tubes.labelling import track_labels
from dass.tubes.tracking import find_tracks
from tests.tubes.conftest import found, tube


def random_frames(random, count):
    frames = []
    for boxes in random.integers(2, 5, count):
        corners = random.uniform(0, 10, (boxes, 2))
        sides, scores = random.uniform(2, 8, (boxes, 2)), random.dirichlet([1, 1], boxes)
        frames.append(Detections(np.c_[corners, corners + sides], random.random(boxes), scores))
    return frames


def worth(frames, path, label):
    total = 0.0
    for (own, i), (later, j) in itertools.pairwise(zip(frames, path, strict=True)):
        (a, b), s, t = (own.boxes[i], later.boxes[j]), own.scores[i, label], later.scores[j, label]
        if min(a[2], b[2]) > max(a[0], b[0]) and min(a[3], b[3]) > max(a[1], b[1]):
            total += s + t + 0.5 * s * t + box_iou(a, b)
    return total


@pytest.mark.parametrize("seed", range(12))
def test_viterbi_finds_what_exhaustive_search_does(seed):
    frames = random_frames(np.random.default_rng(seed), 2 + seed % 4)
    boxes, scores = [own.boxes for own in frames], [own.scores.T for own in frames]
    is_taken = [np.zeros(own.shape, bool) for own in scores]
    for _ in range(2):
        for label, path in enumerate(np.array(tracking.best_paths(boxes, scores, is_taken)).T):
            free = [np.flatnonzero(~taken[label]) for taken in is_taken]
            best = max(worth(frames, other, label) for other in itertools.product(*free))
            assert worth(frames, path, label) == pytest.approx(best)
            for taken, box in zip(is_taken, path, strict=True):
                assert not taken[label, box]
                taken[label, box] = True


def test_a_tube_does_not_jump_to_a_better_box_that_it_does_not_touch():
    left, right = [0, 0, 10, 10], [50, 0, 60, 10]
    frames = [found([*left, 0.3, 1, 0], [*right, score, 1, 0]) for score in (0.01, 1, 0.01, 0.01)]
    tubes = [own for own in tracking.link(frames, ["a", "b"]) if own.label == "a"]
    assert [own.boxes.tolist() for own in tubes] == [[left] * 4, [right] * 4]
    assert [own.score for own in tubes] == pytest.approx([0.3, 1.03 / 4])


def test_an_empty_frame_borrows_the_nearest_boxes_and_the_earlier_on_a_tie():
    frames = [found([x, 0, x + 9, 9, 1, 1, 0]) if x else found() for x in (0, 1, 0, 0, 0, 2, 0)]
    assert tracking.link(frames, ["a", "b"])[0].boxes[:, 0].tolist() == [1, 1, 1, 1, 2, 2, 2]
    assert tracking.link([found()] * 3, ["a", "b"]) == []
    (one, _) = tracking.link([found([0, 0, 9, 9, 0.2, 1, 0], [1, 0, 9, 9, 0.9, 1, 0])], ["a", "b"])
    assert one.score == 0.9


def test_the_work_of_linking_is_linear_in_the_frames(monkeypatch):
    sizes = []

    def counted(first, second):
        sizes.append((overlaps := box_iou(first, second)).size)
        return overlaps

    monkeypatch.setattr(tracking, "box_iou", counted)
    tracking.link([found([0, 0, 9, 9, 1, 1, 0], [5, 0, 20, 9, 1, 1, 0])] * 500, ["a", "b"])
    assert sum(sizes) == 2 * 499 * 2**2


def test_people_are_followed_as_they_come_cross_hide_and_go():
    frames = []
    for n in range(40):
        rows = [[2 * n, 0, 2 * n + 12, 20, 0.9, 1, 0]] * (n not in (5, 6))
        rows += [[70 - 2 * n, 8, 82 - 2 * n, 28, 0.8, 0, 1]] * (10 <= n < 30)
        rows += [[0, 50, 9, 59, 0.9, 1, 0]] * (n == 3) + [[40, 50, 49, 59, 0.15, 1, 0]]
        frames.append(found(*rows[:: 1 if n % 2 else -1]))
    first, second = find_tracks(frames)
    assert (first.start, second.start) == (0, 10)
    assert first.boxes[:, 0].tolist() == list(range(0, 80, 2))
    assert second.boxes[:, 0].tolist() == list(range(50, 10, -2))
    assert np.flatnonzero(first.objectness == 0).tolist() == [5, 6]

    truths = [tube("b", 8, [[50, 8, 62, 28]] * 4), tube("a", 11, second.boxes[1:4])]
    assert track_labels(second, truths, ["a", "b"]) == [1, 0, 0, 0] + [2] * 16
