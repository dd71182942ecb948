import io
import mmap
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import torch

from dass.data import DataSet, ReadOptions, limits
from dass.data.feature_files import open_features
from dass.data.features import Scratch
from tests.stack.lab import FEATURES, assert_reads_right, assert_refused, place_of, table

NAMES, ROWS = ["acc_x", "acc_y", "gyro z"], FEATURES.T.tolist()


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array


def save_matlab_73(path, array):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["X"] = array.T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


SAVERS = {
    "a.npz": lambda path, x: np.savez_compressed(path, x, fps=30, labels=np.arange(100)),
    "a.pt": lambda path, x: torch.save(torch.tensor(x, requires_grad=True).half(), path),
    "a.pth": lambda path, x: torch.save({"x": torch.tensor(x).bfloat16(), "name": "a"}, path),
    "a.mat": lambda path, x: scipy.io.savemat(path, {"X": x, "Y": np.arange(100), "fps": 30}),
    "a.MAT": save_matlab_73,
    "a.h5": lambda path, x: save_hdf5(path, **{"video/features": x.astype(">f8")}),
    "a.hdf5": lambda path, x: save_hdf5(path, features=x, scores=np.ones((100, 4))),
    "a.csv": lambda path, x: np.savetxt(path, x, delimiter=","),
    "a.tsv": lambda path, x: np.savetxt(path, x, delimiter="\t"),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("arrange", [np.asarray, np.transpose])
def test_every_format_either_way_round(lab, name, arrange):
    SAVERS[name](place_of(lab, f"features/{name}"), arrange(FEATURES))
    assert_reads_right(lab)


@pytest.mark.parametrize("name", [name for name in SAVERS if not name.endswith("sv")])
def test_a_cut_off_file_is_named(lab, name):
    SAVERS[name](path := place_of(lab, f"features/{name}"), FEATURES)
    path.write_bytes(path.read_bytes()[:300])
    assert_refused(lab, name, "not a complete")


def test_several_arrays_need_a_key(lab):
    np.savez(place_of(lab, "features/a.npz"), rgb=FEATURES, flow=-FEATURES)
    assert_refused(lab, "a.npz", "--key", "'flow' (3, 100)")
    assert_refused(lab, "a.npz", "no array 'depth'", key="depth")
    assert_reads_right(lab, key="rgb")


def test_a_pickle_runs_no_code(lab, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save(Trap(), place_of(lab, "features/a.pt"))
    assert_refused(lab, "a.pt")
    np.savez(place_of(lab, "features/a.npz"), np.full((3, 100), Trap()))
    assert_refused(lab, "a.npz")
    assert not (tmp_path / "sprung").exists()


def test_hdf5_reads_no_other_file(lab, tmp_path):
    FEATURES.tofile(tmp_path / "other")
    with h5py.File(place_of(lab, "features/a.h5"), "w") as file:
        file.create_dataset("x", (3, 100), "f4", external=[(str(tmp_path / "other"), 0, 1200)])
    assert_refused(lab, "a.h5", "holds none")


def test_sizes_past_the_limits_are_refused_unread(lab):
    with h5py.File(place_of(lab, "features/a.h5"), "w") as file:
        file.create_dataset("x", (10**7, 10**4), "f4", chunks=True)
    assert_refused(lab, "a.h5", "limit of 8 GB")
    header = io.BytesIO()
    shape = {"descr": "<f4", "fortran_order": False, "shape": (3, 10**8)}
    np.lib.format.write_array_header_1_0(header, shape)
    with zipfile.ZipFile(place_of(lab, "features/a.npz"), "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    assert_refused(lab, "a.npz", "16,000,000 frames")
    torch.save(torch.zeros(1, 1).expand(10**6, 10**6), place_of(lab, "features/a.pt"))
    assert_refused(lab, "a.pt", "limit")
    with place_of(lab, "features/a.csv").open("wb") as file:
        file.truncate(limits.MAX_UNMAPPED_BYTES + 1)
    assert_refused(lab, "a.csv", "limit")


def commas(rows):
    return [[str(cell).replace(".", ",") for cell in row] for row in rows]


def beside(first, *last):
    return [[first(index), *row, *last] for index, row in enumerate(ROWS)]


POSE_HEADER = [["scorer", *["DLC_net"] * 3], ["bodyparts", *["nose"] * 3]]
POSE_HEADER += [["coords", "x", "y", "likelihood"]]
TABLES = {
    "header": table([NAMES, *ROWS]),
    "windows": "\ufeff" + table([NAMES, *ROWS]).replace("\n", "\r\n"),
    "decimal commas": "sep=;\n" + table([NAMES, *commas(ROWS)], ";"),
    "title and empty rows": "Subject 12,,\n,,\nRate,50\n"
    + table([NAMES, *ROWS]).replace("\n", "\n,,\n"),
    "units": table([NAMES, ["g", "g", "rad/s"], *ROWS]),
    "quoted and spaced": table([[f'"{cell}"' for cell in row] for row in [NAMES, *ROWS]], ", "),
    "trailing separator": table([NAMES, *ROWS]).replace("\n", ",\n"),
    "typeset minus": table([NAMES, *ROWS]).replace("-", "−"),
    "spaces": table(ROWS, "  "),
    "time": table([["Time (s)", *NAMES], *beside(lambda n: n / 10)]),
    "a clock and a temperature": table([["sample", "T", *NAMES[1:]], *beside(int)]),
    "dates": table([["when", *NAMES], *beside(lambda n: f"2026-01-02 10:00:{n / 10:04.1f}")]),
    "pandas": table([["", 0, 1, 2], *beside(int)]),
    "pandas without index": table([[0, 1, 2], *ROWS]),
    "named rows": table([name, *row] for name, row in zip(NAMES, FEATURES.tolist(), strict=True)),
    "answers": table([["frame", *NAMES, "Label", "site"], *beside(int, 2, "Lyon")]),
    "DeepLabCut": table([*POSE_HEADER, *beside(int)]),
    "animals": table([POSE_HEADER[0], ["individuals", *"mmm"], *POSE_HEADER[1:], *beside(int)]),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_people_save_it(lab, name):
    place_of(lab, "features/a.csv").write_bytes(TABLES[name].encode())
    data = assert_reads_right(lab)
    assert not any("cut to the shorter" in note for note in data.notes)
    if name == "answers":
        assert [note.rpartition(": ")[2] for note in data.notes] == ["frame, site.", "Label."]


def test_a_table_with_a_long_row_for_each_channel(tmp_path):
    np.savetxt(tmp_path / "a.csv", np.tile(FEATURES, 100), delimiter=",")
    assert open_features(tmp_path / "a.csv", ReadOptions(), Scratch()).shape == (3, 10_000)


def test_deeplabcuts_own_name_and_hdf5_table(lab):
    records = np.zeros(100, [("index", "i8"), ("values_block_0", "f8", 3)])
    records["values_block_0"] = FEATURES.T
    path = place_of(lab, "features/aDLC_resnet50_reachJun1shuffle1_1000.h5")
    save_hdf5(path, **{"df_with_missing/table": records})
    assert_reads_right(lab)


def test_columns_are_matched_by_name(lab):
    (lab / "features/b.npy").unlink()
    place_of(lab, "features/a.csv").write_text(TABLES["header"])
    turned = [row[::-1] for row in [[name.upper() for name in NAMES], *ROWS]]
    (lab / "features/b.csv").write_text(table(turned))
    assert DataSet(lab, ReadOptions(), columns=NAMES).columns == NAMES
    data = DataSet(lab, ReadOptions())
    np.testing.assert_array_equal(*(video.features() for video in data.videos.values()))
    (lab / "features/b.csv").write_text(table([["acc_x", "acc_y", "heat"], *ROWS]))
    assert_refused(lab, ".csv", "needs the column")


@pytest.mark.parametrize(
    ("line", "row", "cause"),
    [
        (2, ["oops", 1.5, 2.5], "line 2, column 1: expected a number, not 'oops'"),
        (2, ["", "NA", 2.5], "line 2, column 1: the value is missing"),
        (2, ["#DIV/0!", 1.5, 2.5], "line 2, column 1: expected a number"),
        (60, [1.5, '"1,234"', 2.5], "without thousands separators"),
        (60, [1.5, "1e999", 2.5], "line 60, column 2: expected a number"),
        (60, [1.5, 2.5], "line 60: has 2 cells"),
        (101, [1, 5, 2, 5], "line 101: has 4 cells"),
    ],
)
def test_a_bad_row_is_named(lab, line, row, cause):
    rows = [NAMES, *ROWS]
    rows[line - 1] = row
    place_of(lab, "features/a.csv").write_text(table(rows))
    assert_refused(lab, "a.csv", cause)


def test_gaps_are_filled_only_when_asked(lab):
    gappy = FEATURES.copy()
    gappy[1, [0, 40]] = np.nan
    expected = FEATURES.copy()
    expected[1, [0, 40]] = FEATURES[1, 1], FEATURES[1, [39, 41]].mean()
    np.save(lab / "features/b.npy", gappy)
    text = table([NAMES, *gappy.T.tolist()]).replace("nan", "")
    place_of(lab, "features/a.csv").write_text(text)
    assert_refused(lab, "--fill-gaps")
    for video in DataSet(lab, ReadOptions(fill_gaps=True)).videos.values():
        np.testing.assert_array_equal(video.features(), expected)


def test_features_of_any_format_stay_on_disk(lab):
    SAVERS["a.npz"](place_of(lab, "features/a.npz"), FEATURES)
    for video in DataSet(lab, ReadOptions()).videos.values():
        owner = video.features()
        while not isinstance(owner, mmap.mmap):
            owner = owner.base


def test_two_files_for_one_video(lab):
    np.savez(lab / "features/a.npz", FEATURES)
    assert_refused(lab, "a.npy", "a.npz", "keep one")
