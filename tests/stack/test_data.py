import numpy as np
import pytest

from dass import DassError, files
from dass.data import read_split

LABELS = ["background"] * 40 + ["cut tomato"] * 35 + ["stir"] * 25
MAPPING = "0 background\n1 cut tomato\n2 stir\n"
FEATURES = np.arange(800, dtype=np.float32).reshape(8, 100)


@pytest.fixture
def root(tmp_path):
    for folder in ("features", "groundTruth", "splits"):
        (tmp_path / folder).mkdir()
    for video in "abc":
        np.save(tmp_path / "features" / f"{video}.npy", FEATURES)
        (tmp_path / "groundTruth" / f"{video}.txt").write_text("\n".join(LABELS) + "\n")
    (tmp_path / "mapping.txt").write_text(MAPPING)
    (tmp_path / "splits/train.split1.bundle").write_text("a.txt\nb.txt\n")
    (tmp_path / "splits/test.split1.bundle").write_text("c.txt\n")
    return tmp_path


def assert_reads_as_clean(root):
    split = read_split(root, 1)
    assert split.classes.names == ["background", "cut tomato", "stir"]
    assert ([v.name for v in split.train], [v.name for v in split.test]) == (["a", "b"], ["c"])
    for video in split.train + split.test:
        assert [split.classes.names[label] for label in video.labels] == LABELS
        assert video.features().dtype == np.float32
        np.testing.assert_array_equal(video.features(), FEATURES)
    assert split.notes == []


def assert_refused(root, *words, **options):
    with pytest.raises(DassError) as error:
        read_split(root, 1, **options)
    assert "\n" not in str(error.value)
    for word in words:
        assert word in str(error.value)


@pytest.mark.parametrize("file", ["mapping.txt", "groundTruth/a.txt", "splits/train.split1.bundle"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.rstrip("\n"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", " \t\n\n"),
        lambda text: text.replace("\n", ";;\n") + ";;\n",
        lambda text: "# exported 2026\n" + text,
    ],
    ids=["no-newline", "crlf", "cr", "bom", "empty-rows", "empty-cells", "comment"],
)
def test_text_as_people_save_it(root, file, save):
    (root / file).write_bytes(save((root / file).read_text()).encode())
    assert_reads_as_clean(root)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("mapping.txt", "7 stir\n1 background\n3 cut tomato\n"),
        ("mapping.txt", "0\tbackground\n1\tcut tomato\n2\tstir\n"),
        ("mapping.txt", 'Kitchen study\nid;name\n0;background\n"1";"cut tomato"\n2;stir\n'),
        ("groundTruth/a.txt", "\n".join(LABELS).upper()),
        ("groundTruth/a.txt", "\n".join(f'"{label}"' for label in LABELS)),
        ("splits/train.split1.bundle", "A\n./data/groundTruth/b.TXT\n"),
    ],
)
def test_other_spellings(root, file, text):
    (root / file).write_text(text)
    assert_reads_as_clean(root)


@pytest.mark.parametrize("dtype", ["float16", "float64", ">f4", "int32"])
@pytest.mark.parametrize("arrange", [np.asarray, np.transpose, lambda a: a.T.copy()])
def test_features_of_any_type_either_way_round(root, dtype, arrange):
    np.save(root / "features/a.npy", arrange(FEATURES.astype(dtype)))
    assert_reads_as_clean(root)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_square_file_follows_the_others(root, transposed):
    for number, (video, frames) in enumerate(zip("abc", (8, 100, 100), strict=True)):
        features = FEATURES[:, :frames] + number
        np.save(root / f"features/{video}.npy", features.T if transposed else features)
    (root / "groundTruth/a.txt").write_text("stir\n" * 8)
    np.testing.assert_array_equal(read_split(root, 1).train[0].features(), FEATURES[:, :8])


def test_square_files_alone_need_a_layout(root):
    square = np.arange(10_000.0).reshape(100, 100)
    for video in "abc":
        np.save(root / f"features/{video}.npy", square)
    assert_refused(root, "a.npy", "--layout")
    video = read_split(root, 1, layout="frames-first").test[0]
    np.testing.assert_array_equal(video.features(), square.T)


@pytest.mark.parametrize("frames", [98, 99, 101, 102])
def test_a_frame_or_two_off_is_accepted_and_said(root, frames):
    np.save(root / "features/b.npy", np.zeros((8, frames)))
    np.save(root / "features/c.npy", -FEATURES)
    split = read_split(root, 1)
    assert split.train[1].features().shape[1] == len(split.train[1].labels) == min(frames, 100)
    assert f"b has {frames} frames and 100 labels" in split.notes[0]
    assert "cut to the shorter" in split.notes[0]


@pytest.mark.parametrize("frames", [6, 93, 107])
def test_more_is_refused_with_both_numbers(root, frames):
    np.save(root / "features/b.npy", np.zeros((8, frames)))
    assert_refused(root, "b.npy", f"(8, {frames})", "100 labels")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.where(FEATURES == 312, np.nan, FEATURES), "NaN at frame 12, channel 3"),
        (np.full((8, 100), 1e300), "infinite"),
        (np.zeros((9, 100)), "other videos have 8 channels"),
        (np.zeros(100), "shape (100,)"),
        (np.zeros((1, 8, 100)), "shape (1, 8, 100)"),
        (np.zeros((8, 100), complex), "not real numbers"),
        (np.full((8, 100), None), "not a complete .npy file"),
    ],
)
def test_bad_features(root, array, cause):
    np.save(root / "features/c.npy", array)
    assert_refused(root, "c.npy", cause)


@pytest.mark.parametrize("size", [0, 5, 60, 1000])
def test_a_cut_off_feature_file(root, size):
    path = root / "features/a.npy"
    path.write_bytes(path.read_bytes()[:size])
    assert_refused(root, "a.npy", "not a complete .npy file")
    assert path.stat().st_size == size


@pytest.mark.parametrize(
    "file", ["features/b.npy", "groundTruth/c.txt", "splits/test.split1.bundle"]
)
def test_a_missing_file(root, file):
    (root / file).unlink()
    assert_refused(root, file, "o such file")


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("groundTruth/b.txt", "stir\n\nfry\n", "line 3: the label 'fry' is not in"),
        ("groundTruth/b.txt", "\n", "no labels"),
        ("mapping.txt", MAPPING + "2 fry\n", "line 4: the id 2 is listed twice"),
        ("mapping.txt", MAPPING + "3 stir\n", "'stir' is listed twice"),
        ("mapping.txt", MAPPING + "fry\n", "line 4: expected"),
        ("mapping.txt", "background\nstir\n", "<id> <name>"),
        ("splits/test.split1.bundle", "c.txt\nB.txt\n", "b is in the training list too"),
        ("splits/test.split1.bundle", "c.txt\nc\n", "on line 1 already"),
        ("splits/test.split1.bundle", "", "lists no videos"),
    ],
)
def test_bad_text(root, file, text, cause):
    (root / file).write_text(text)
    assert_refused(root, file, cause)


def test_a_label_that_could_be_either_of_two_classes(root):
    (root / "mapping.txt").write_text(MAPPING + "3 Stir\n")
    assert read_split(root, 1).train[0].labels[-1] == 2
    (root / "groundTruth/a.txt").write_text("STIR\n" * 100)
    assert_refused(root, "a.txt", "'STIR'")


def test_another_encoding_is_named(root):
    (root / "mapping.txt").write_text(MAPPING, encoding="utf-16")
    assert_refused(root, "mapping.txt", "UTF-8")


def test_a_huge_text_file_is_refused_unread(root):
    with (root / "groundTruth/a.txt").open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    assert_refused(root, "a.txt", "limit of 256 MB")
