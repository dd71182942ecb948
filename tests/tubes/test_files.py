import csv

import numpy as np
import pytest
import scipy.io
from PIL import Image

from dass import DassError
from dass.files import write_atomically
from dass.tubes import Source
from dass.tubes.box_tables import read_box_table
from dass.tubes.boxes import Mark, annotation_step, as_annotated, tubes_of
from dass.tubes.corpus import read_corpus
from dass.tubes.evaluation import MeanAP, boxes_of_tubes
from testing.shared import shared


def described(tubes):
    return [(tube.label, tube.start, tube.boxes.tolist()) for tube in tubes]


@pytest.mark.parametrize(
    "text",
    [
        "frame,class,x1,y1,x2,y2\n2,run,1.5,2,11.5,22\n",
        "My boxes\r\n\r\nLabel;Frame;XMin;YMin;XMax;YMax;Note\r\n;;;\r\nrun;2;1,5;2;11,5;22;x\r\n",
        "frame\taction\tx\ty\tw\th\n2.0\t run \t1.5\t2\t10\t20",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, newline="")
    assert read_box_table(tmp_path / "a.csv") == {"": [Mark(1, "run", (1.5, 2, 11.5, 22))]}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("0,dark,1,1,9,9", "line 26: frames count from 1"),
        ('"1,000",dark,1,1,9,9', "line 26: the frame and the box must be numbers, not '1,000'"),
        ("3,dark,1,1,9", "the frame and the box must be numbers, not ''"),
        ("3,dark,9,1,1,9", "no width"),
        ("3,dark,0.1,0.1,0.5,0.5", "not fractions of the frame"),
        ("3,,1,1,9,9", "has no class"),
        ("3,dark,1,1,9,9\n3,dark,1,1,9,9", "repeats the box or track of line 26"),
        ("25,dark,1,1,9,9", "has a box in frame 25"),
        ("3,dark,96,1,120,9", "frame 3 lies outside .* 96 × 64"),
        ("3,dusk,1,1,9,9", "'dusk' is not in .*mapping.txt"),
    ],
)
def test_a_bad_row_is_named(data, row, words):
    (data / "mapping.txt").write_text("0 dark\n1 bright\n")
    (data / "boxes/v1.csv").write_text((data / "boxes/v1.csv").read_text() + row)
    with pytest.raises(DassError, match=f"v1.csv.*{words}"):
        read_corpus(Source(str(data)))


def test_one_table_may_hold_every_video_and_lists_may_split_them(data):
    before = {v.name: described(v.tubes) for v in read_corpus(Source(str(data))).train}
    rows = ["video,frame,class,x1,y1,x2,y2"]
    for path in sorted((data / "boxes").iterdir()):
        rows += [f"{path.stem.upper()}.mp4,{row}" for row in path.read_text().split()[1:]]
        path.unlink()
    (data / "boxes.csv").write_text("\n".join(rows))
    write_atomically(data / "splits/train.split1.bundle", "\n".join(before))
    write_atomically(data / "splits/test.split1.bundle", min({"v0", "v1", "v2"} - set(before)))
    assert {v.name: described(v.tubes) for v in read_corpus(Source(str(data))).train} == before
    with pytest.raises(DassError, match="or its subject, is listed already"):
        read_corpus(Source(str(data), group_by="v"))


def test_boxes_form_tubes_by_their_track_or_else_by_overlap():
    near, far = (0, 0, 9, 9), (20, 0, 29, 9)
    marks = [Mark(n, "a", box) for n, box in ((0, near), (0, far), (1, far), (2, near), (4, near))]
    assert [(t.start, t.end) for t in tubes_of(marks)] == [(0, 1), (0, 2), (2, 3), (4, 5)]
    followed = tubes_of(mark._replace(track=7) for mark in marks[1:])
    assert [(t.start, t.end) for t in followed] == [(0, 3), (4, 5)]


def test_weizmanns_tubes_are_its_clips():
    root = shared("data/weizmann_silhouettes")
    corpus = read_corpus(Source(str(root), folds=3))
    with (root / "clips.csv").open() as file:
        clips = [
            (r["video"], r["class"], int(r["first"]) - 1, int(r["last"]))
            for r in csv.DictReader(file)
        ]
    videos = corpus.train + corpus.test
    assert {(v.name, t.label, t.start, t.end) for v in videos for t in v.tubes} == set(clips)


@pytest.fixture
def layout(tmp_path):
    for video, colour in (("Run/v_1", "black"), ("Dive/v_2", "blue")):
        (tmp_path / "rgb-images" / video).mkdir(parents=True)
        for frame in (1, 2, 3):
            picture = Image.new("RGB", (320, 240), colour)
            picture.save(tmp_path / f"rgb-images/{video}/{frame:05}.jpg")
        write_atomically(tmp_path / f"labels/{video}/00002.txt", "1 1 1 10 20\n")
        write_atomically(tmp_path / f"labels/{video}/00003.txt", "1 201 1 300 240\n")
    (tmp_path / "trainlist.txt").write_text("labels/Run/v_1/00002.txt\nRun/v_1/00003.txt\n")
    (tmp_path / "testlist.txt").write_text("Dive/v_2/00002.txt\n")
    return tmp_path


def test_the_authors_layout_counts_from_one_and_its_mat_file_does_not_overflow(layout):
    corpus, boxes = read_corpus(Source(str(layout))), [[0, 0, 10, 20], [200, 0, 300, 240]]
    assert corpus.classes == ["Dive", "Run"]
    assert [described(v.tubes) for v in corpus.train] == [[("Run", 1, boxes)]]
    own = {"sf": 3, "ef": 3, "class": 2, "boxes": np.array([[201, 1, 99, 239]], np.uint8)}
    annot = {"name": "Dive/v_2", "num_imgs": 3, "tubes": own}
    scipy.io.savemat(layout / "finalAnnots.mat", {"annot": annot})
    assert described(read_corpus(Source(str(layout))).test[0].tubes) == [("Dive", 2, boxes[1:])]


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("labels/Run/v_1/00002.txt", "1 1 1 10", "line 1: expected 'class x1 y1 x2 y2'"),
        ("testlist_video.txt", "../v_2", "line 1: expected <class>/<video>"),
        ("trainlist.txt", "Dive/v_2", "is in the test list too"),
        ("finalAnnots.mat", "text", "damaged"),
    ],
)
def test_a_bad_file_of_the_layout_is_named(layout, file, text, words):
    (layout / file).write_text(text)
    with pytest.raises(DassError, match=f"{file}.*{words}"):
        read_corpus(Source(str(layout)))


def test_boxes_at_every_third_frame_make_whole_tubes(data):
    (dense,) = read_corpus(Source(str(data))).test
    for path in data.glob("boxes/*"):
        header, *rows = path.read_text().splitlines(keepends=True)
        path.write_text("".join([header, *rows[::3]]))
    corpus = read_corpus(Source(str(data)))
    (sparse,) = corpus.test
    assert "annotated every 3 frames" in corpus.notes[0]
    for own, whole in zip(sparse.tubes, dense.tubes, strict=True):
        np.testing.assert_allclose(own.boxes, whole.boxes[:10])
    assert [(t.start, t.end) for t in as_annotated(sparse.tubes)] == [
        (n, n + 1) for n in range(0, 24, 3)
    ]
    # A faultless detector.
    tubes, frames = MeanAP(), MeanAP()
    tubes.add_tubes(dense.tubes, sparse.tubes, 0.75)
    frames.add_frames(boxes_of_tubes(dense.tubes), sparse.tubes, annotated_only=True)
    assert tubes.mean() == frames.mean() == 100 and sum(frames.truths.values()) == 8
    events = [Mark(frame, "hit", (0, 0, 9, 9)) for frame in (3, 10, 30, 41, 77, 90, 130)]
    assert annotation_step([events]) == annotation_step([[]]) == 1


def test_folds_keep_the_subjects_in_the_names_whole(data):
    for number, name in enumerate(("user1_a", "user1_b", "user2_a")):
        for path in list(data.rglob(f"v{number}.*")):
            path.rename(path.with_stem(name))
    corpus = read_corpus(Source(str(data)))
    assert corpus.folds == "by subject" and [v.name for v in corpus.train] == ["user2_a"]
