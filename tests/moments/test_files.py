import json

import numpy as np
import pytest

from dass import DassError
from dass.data import ReadOptions
from dass.metrics.spans import Instance
from dass.moments import Source
from dass.moments.corpus import read_corpus, templates
from dass.moments.sentences import clean_spans, read_durations, read_sentences
from dass.moments.text import read_glove
from testing.shared import shared


def write(path, text):
    path.write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("name", "kept", "notes"),
    [
        ("activitynet_captions/train", 306, ["4 of 310 spans left out, as they do not end after"]),
        ("activitynet_captions/val", 299, ["2 of 299 spans cut to their video"]),
        ("tacos/train", 336, []),
    ],
)
def test_real_files_flaws_are_counted(name, kept, notes):
    path = shared(f"data/moments_annotations/{name}.json")
    sentences, found = clean_spans(path, read_sentences(path))
    assert len(sentences) == kept and len(found) == len(notes), found
    assert all(words in note for words, note in zip(notes, found, strict=True))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "features").mkdir()
    for name, frames in (("a", 40), ("b", 6), ("c", 20)):
        np.save(tmp_path / f"features/{name}.npy", np.arange(frames * 6.0).reshape(frames, 6))
    return tmp_path


def corpus(root, train, test, *durations, **options):
    paths = (
        str(write(root / f"{n}.{'txt' if isinstance(c, str) else 'json'}", c))
        for n, c in (("train", train), ("test", test))
    )
    return read_corpus(
        Source(str(root), 1, *paths, list(map(str, durations)), ReadOptions(**options)), "2d-tan"
    )


def entry(spans, **length):
    return {"timestamps": spans, "sentences": [" She pours."] * len(spans), **length}


def test_the_three_formats_give_the_same_spans(root):
    table = write(
        root / "lengths.csv", 'Lengths\n\nid;script;Length\nA;"x; ""y""";10,0\nb;;3\nc;;5\n'
    )
    lines = (
        "a 1.0 2.5##She pours.\r\n\r\nA 8 12##She pours.\r\nb 0 1.5## She pours.",
        "c 1 2##She pours.",
    )
    captions = {"a": entry([[1, 2.5], [8, 12]], duration=10), "b": entry([[0, 1.5]], duration=3)}
    tacos = {
        "a.avi": entry([[30, 75], [240, 360]], fps=30, num_frames=300),
        "b.avi": entry([[0, 3]], fps=2, num_frames=6),
    }
    test = {"c": entry([[1, 2]], duration=5)}
    for read in (
        corpus(root, *lines, table),
        corpus(root, captions, test),
        corpus(root, tacos, test),
    ):
        spans = [[tuple(t[:3]) for t in video.truths] for video in (*read.train, *read.test)]
        said = "She pours."
        assert spans == [[(said, 4, 10), (said, 32, 40)], [(said, 0, 3)], [(said, 4, 8)]]
        assert read.notes[0].endswith("1 of 3 spans cut to their video.")
        # The square file lies as the others do.
        assert read.train[1].features.read()[:, 0].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        ("a 1 2 pours", r"train\.txt, line 1: expected ID START END##"),
        ("a 1 2##x\na 1 nan##x", "line 2: expected a number, not 'nan'"),
        ("a 1 2##x", "the length of a is not known; pass --durations"),
        ("d 1 2##x", r"d\.npy: no such file.*train\.txt"),
        ("c 1 2##x", "c is in the training sentences too"),
        ("", "has no sentences"),
        ([], "expected each video's id"),
        ({"a": {"sentences": []}}, "video a: expected the lists"),
        ({"a": entry([[1, 2]])}, "it has no duration"),
        ({"a": entry([[1]], duration=3)}, "a start and an end"),
        ({"a": entry([[1, 2]], duration=3) | {"sentences": []}}, "1 timestamps and 0 sentences"),
        ({"a": entry([[5, 6]], duration=3)}, "no sentence with a span inside"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(root, train, cause):
    with pytest.raises(DassError, match=cause):
        corpus(root, train, {"c": entry([[1, 2]], duration=5)})


def test_a_table_without_lengths_is_named(tmp_path):
    with pytest.raises(DassError, match=r"a\.csv: has no header with the columns id and length"):
        read_durations([str(write(tmp_path / "a.csv", "id,scene\na,kitchen"))])


def test_glove(tmp_path):
    path = write(tmp_path / "glove.txt", "3 2\nthe 1 2\n, 0 0\nat a@b 9 9\nmilk 3 4.5\n")
    words, vectors = read_glove(path, {"milk", "at"})
    assert words == ["the", "milk"] and vectors.tolist() == [[1, 2], [3, 4.5]]
    with pytest.raises(DassError, match="line 2: expected a word and 2 numbers"):
        read_glove(write(path, "the 1 2\nmilk 3"), {"milk"})


def test_templates():
    actions = [Instance(name, n, n + 1) for n, name in enumerate(["take", "cut_Tomato", "take"])]
    said = [each.label for each in templates(actions)]
    assert said == ["take the first time", "cut tomato", "take the second time"]
