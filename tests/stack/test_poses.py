"""SLEAP's and DeepLabCut's files give the same named columns in each of their forms."""

import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

from dass import DassError
from dass.data import DataSet, ReadOptions
from dass.data.feature_files import open_features
from dass.data.features import Scratch, video_name
from testing.shared import shared
from tests.stack.lab import FEATURES, assert_reads_right, assert_refused, place_of, table

PARTS, KINDS = ["snout", "neck", "rump"], ["x", "y", "likelihood"]
# (frames, animals, parts, x and y and score)
POSES = np.random.default_rng(0).uniform(1, 500, (100, 2, 3, 3)).round(2)


def columns_of(path, **options):
    file = open_features(path, ReadOptions(**options), Scratch())
    (features,) = file.orientations(None)
    values = file.checked(features, None, options.get("fill_gaps", False), Scratch()).read()
    return dict(zip(file.columns, values.tolist(), strict=True))


def deeplabcut_csv(path, poses, parts=PARTS):
    header = [["scorer", *["net"] * 9], ["bodyparts", *np.repeat(parts, 3)], ["coords", *KINDS * 3]]
    path.write_text(table([*header, *([n, *row.ravel()] for n, row in enumerate(poses))]))
    return path


def deeplabcut_h5(path, poses, parts, fixed=False):
    with h5py.File(path, "w") as file:
        if fixed:
            file["df/block0_values"], file["df/axis1"] = poses.reshape(-1, 9), np.arange(len(poses))
            levels = [(["net"], [0] * 9), (parts, np.arange(9) // 3), (KINDS, np.arange(9) % 3)]
            for n, (names, labels) in enumerate(levels):
                file[f"df/block0_items_level{n}"] = np.array(names, "S")
                file[f"df/block0_items_label{n}"] = labels
            return path
        records = np.zeros(len(poses), [("index", "i8"), ("values_block_0", "f8", 9)])
        records["index"], records["values_block_0"] = np.arange(len(poses)), poses.reshape(-1, 9)
        names = [("net", part, kind) for part in parts for kind in KINDS]
        item = file.create_dataset("df_with_missing/table", data=records)
        item.attrs["values_block_0_kind"] = np.bytes_(pickle.dumps(names, 0))
    return path


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("parts", [PARTS, ["1", "2", "3"]])
def test_deeplabcuts_h5_has_the_columns_of_its_csv(tmp_path, parts, fixed):
    expected = columns_of(deeplabcut_csv(tmp_path / "a.csv", POSES[:, 0], parts))
    assert expected[f"{parts[1]} y"] == pytest.approx(POSES[:, 0, 1, 1])
    assert (
        columns_of(deeplabcut_h5(tmp_path / "a.h5", POSES[:, 0, ::-1], parts[::-1], fixed))
        == expected
    )


def test_the_names_in_an_h5_file_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    with h5py.File(deeplabcut_h5(tmp_path / "a.h5", POSES[:, 0], PARTS), "r+") as file:
        file["df_with_missing/table"].attrs["values_block_0_kind"] = np.bytes_(
            pickle.dumps(Trap(), 0)
        )
    with pytest.raises(DassError, match=r"a\.h5"):
        columns_of(tmp_path / "a.h5")
    assert not (tmp_path / "sprung").exists()


def test_minus_one_for_both_coordinates_is_a_missing_point(tmp_path):
    poses = POSES[:, 0].copy()
    poses[10, 1], poses[20, 0, 0] = -1, -1
    path = deeplabcut_csv(tmp_path / "a.csv", poses)
    with pytest.raises(DassError, match=r"line 14.*'neck x'.*--fill-gaps"):
        columns_of(path)
    found = columns_of(path, fill_gaps=True)
    assert found["neck x"][10] == pytest.approx(poses[[9, 11], 1, 0].mean())
    assert found["snout x"][20] == -1


@pytest.mark.parametrize("fill_gaps", [False, True])
def test_a_part_that_is_never_seen_is_named(tmp_path, fill_gaps):
    poses = POSES[:, 0].copy()
    poses[:, 1] = np.nan
    path = deeplabcut_csv(tmp_path / "a.csv", poses)
    with pytest.raises(DassError, match=r"'neck x' has no value.*--drop-column"):
        columns_of(path, fill_gaps=fill_gaps)
    assert len(columns_of(path, drop_columns=["neck *"])) == 6


@pytest.mark.parametrize("axes", ["tcnf", "fnct"])
@pytest.mark.parametrize("animals", [1, 2])
def test_sleaps_h5_has_the_columns_of_its_csv(tmp_path, animals, axes):
    poses = POSES[:, :animals].copy()
    poses[:3, 0] = poses[40:50, -1] = np.nan
    scores = poses[..., 2].mean(2)
    header = ["track", "frame_idx", "instance.score"]
    header += [f"{part}.{kind}" for part in PARTS for kind in ("x", "y", "score")]
    rows = [
        [f"track_{a}", n, scores[n, a], *poses[n, a].ravel()]
        for n, a in np.argwhere(np.isfinite(scores))
    ]
    (tmp_path / "a.csv").write_text(table([header, *rows]))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["tracks"] = np.einsum(f"ftnc->{axes}", poses[..., :2])
        file["point_scores"] = np.einsum(f"ftn->{axes.replace('c', '')}", poses[..., 2])
        file["instance_scores"] = scores.T if axes[0] == "t" else scores
        file["track_occupancy"] = np.isfinite(scores).astype(np.uint8)
        file["node_names"] = np.array(PARTS, "S")
        file["track_names"] = np.array([f"track_{a}" for a in range(animals)], "S")
    found = columns_of(tmp_path / "a.h5", fill_gaps=True)
    assert found == columns_of(tmp_path / "a.csv", fill_gaps=True)
    assert found["neck.y" if animals == 1 else "track_0 neck.y"][60] == pytest.approx(
        POSES[60, 0, 1, 1]
    )


@pytest.mark.parametrize(
    "name",
    [
        "labels.v001.012_day.1_m2.analysis.csv",
        "day.1_m2.analysis.h5",
        "day.1_m2.mp4.predictions.analysis.h5",
        "day.1_m2.mp4.predictions.000_day.1_m2.analysis.csv",
        "day.1_m2DLC_resnet50_reachJun1shuffle1_1000_el_filtered.csv",
        "day.1_m2DLC_Resnet50_reachJun1shuffle1_snapshot_200.h5",
        "day.1_m2DeepCut_resnet50_reachMay9shuffle1_1030000.csv",
        "day.1_m2_superanimal_topviewmouse_hrnet_w32.h5",
        "day.1_m2_DLC_3D.csv",
    ],
)
def test_what_the_trackers_add_to_a_name_is_not_the_videos(name):
    assert video_name(Path(name)) == "day.1_m2"


def test_labels_may_have_the_whole_name_of_the_poses(lab):
    (lab / "features/a.npy").rename(lab / "features/p.000_a.analysis.npy")
    assert_reads_right(lab)
    (lab / "groundTruth/a.txt").rename(lab / "groundTruth/p.000_a.analysis.txt")
    assert list(DataSet(lab, ReadOptions()).videos) == ["b", "p.000_a.analysis"]


def test_real_sleap_poses():
    path = shared("data/lab_files/predictions.analysis.h5")
    found = columns_of(path, fill_gaps=True)
    with h5py.File(path) as file:
        expected = file["tracks"][1, 0, 1]
    known = np.isfinite(expected)
    assert len(found) == 2 * 13 * 2
    np.testing.assert_allclose(
        np.array(found["track_1 thorax.x"])[known], expected[known], rtol=1e-6
    )


def test_real_deeplabcut_poses_with_their_boris_events(tmp_path):
    folder = shared("data/lab_files")
    (poses,), (events,) = folder.glob("*_filtered.csv"), folder.glob("*_reencode.csv")
    for file, place in (
        (poses, f"features/{poses.name}"),
        (events, f"labels/{video_name(poses)}.csv"),
    ):
        (tmp_path / place).parent.mkdir()
        shutil.copy(file, tmp_path / place)
    data = DataSet(tmp_path, ReadOptions(), whole=True)
    (video,) = data.videos.values()
    assert (len(data.poses.points), data.fps, data.columns[0]) == (14, 30, "adult nose x")
    assert video.labels[[895, 896, 1041, 1042]].tolist() == [0, 1, 1, 0]


def test_bare_numbers_in_txt_files(lab):
    np.savetxt(place_of(lab, "features/a.txt"), FEATURES.T, "%14.6f")
    assert_refused(lab, "a.txt", "is not read")
    np.savetxt(lab / "features/b.txt", FEATURES.T, "%14.6f")
    (lab / "features/b.npy").unlink()
    assert_reads_right(lab)


def test_an_array_inside_matlab_structs(lab):
    content = {"trial": {"fps": 10, "name": "a", "emg": {"raw": FEATURES}}}
    scipy.io.savemat(place_of(lab, "features/a.mat"), content)
    assert_reads_right(lab)
    content["trial"]["eeg"] = -FEATURES
    scipy.io.savemat(lab / "features/a.mat", content)
    assert_refused(lab, "--key", "'trial/emg/raw' (3, 100)")
    assert_reads_right(lab, key="trial.emg.raw")
