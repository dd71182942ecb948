import numpy as np
import pytest

from dass.tubes.box_tables import read_box_table
from dass.tubes.boxes import tube_iou, tubes_of
from dass.tubes.evaluation import VIDEO_THRESHOLDS, MeanAP, boxes_of_frames, boxes_of_tubes
from dass.tubes.ucf_layout import read_ucf_tubes
from testing.shared import shared
from tests.tubes.conftest import found, tube

BOX, NEXT, FAR = [0, 0, 10, 10], [3, 0, 13, 10], [50, 50, 60, 60]


def frame_map(frames, truths, annotated_only=False):
    tally = MeanAP()
    tally.add_frames(boxes_of_frames(frames, ["a", "b"]), truths, annotated_only)
    return tally.precisions()


def test_a_box_in_a_frame_without_people_counts_unless_only_annotated_frames_do():
    frames = [found([*BOX, 0.9, 1, 0]), found([*BOX, 0.5, 1, 0]), found()]
    truths = [tube("a", 1, [BOX]), tube("b", 2, [BOX])]
    assert frame_map(frames, truths) == {"a": 50, "b": 0}
    assert frame_map(frames, truths, annotated_only=True) == {"a": 100, "b": 0}


def test_a_second_hit_on_the_best_truth_is_false_and_half_an_overlap_is_enough():
    truths = [tube("a", 0, [BOX, BOX]), tube("a", 0, [NEXT])]
    frames = [found([*BOX, 0.9, 1, 0], [1, 0, 11, 10, 0.8, 1, 0]), found([0, 0, 10, 5, 0.7, 1, 0])]
    assert frame_map(frames, truths)["a"] == pytest.approx(100 * (1 + 2 / 3) / 3)


def test_tubes_overlap_in_time_and_in_space():
    first, second = tube("a", 0, [BOX] * 4), tube("a", 2, [BOX, [0, 0, 10, 5], FAR, FAR])
    assert tube_iou(first, second) == pytest.approx(2 / 6 * 0.75)
    assert tube_iou(first, tube("a", 4, [BOX])) == 0


def test_a_tube_takes_the_best_truth_that_is_free():
    truths = [tube("a", 0, [BOX] * 4), tube("a", 0, [NEXT] * 4)]
    tubes = [tube("a", 0, [box] * 4, s) for box, s in ((BOX, 0.9), (FAR, 0.8), (BOX, 0.7))]
    for threshold, expected in ((0.5, 100 * (1 + 2 / 3) / 2), (0.75, 50)):
        (tally := MeanAP()).add_tubes([*tubes, tube("b", 0, [BOX])], truths, threshold)
        assert tally.mean() == pytest.approx(expected)


def ucf():
    videos = read_ucf_tubes(shared("data/tube_labels/ucf24_finalAnnots.mat"))
    assert (len(videos), sum(map(len, videos.values()))) == (3194, 4458)
    boxes = np.concatenate([own.boxes for tubes in videos.values() for own in tubes])
    assert (boxes[:, 2:] > boxes[:, :2]).all()
    assert (boxes.min(), *boxes[:, 2:].max(0)) == (0, 320, 240)
    return videos, 24


def jhmdb():
    marks = read_box_table(shared("data/tube_labels/jhmdb_test_boxes.tsv"))
    assert (len(marks), sum(map(len, marks.values()))) == (268, 9126)
    return {video: tubes_of(own) for video, own in marks.items()}, 21


@pytest.mark.parametrize("read", [ucf, jhmdb])
def test_real_truth_scores_100_against_itself(read):
    (videos, classes), frames, tubes = read(), MeanAP(), MeanAP()
    for own in videos.values():
        frames.add_frames(boxes_of_tubes(own), own, annotated_only=False)
        tubes.add_tubes(own, own, VIDEO_THRESHOLDS[-1])
    for tally in (frames, tubes):
        assert list(tally.precisions().values()) == pytest.approx([100] * classes)
