"""A server that has only a mapping learns from its sites what the model's input must be."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from dass import DassError, load
from dass.data import read_split
from dass.data.origins import Extraction
from dass.federated import join
from dass.federated import site as site_module
from dass.federated.site import LocalTrainer
from dass.federated.site_data import FeatureSchema
from dass.video import VideoPredictor, extract
from testing.films import write_film
from tests.federated.conftest import PATIENCE, wait_for
from tests.stack.conftest import assert_same_weights
from tests.video.conftest import backbone, extractor  # noqa: F401
from tests.video.test_runs import coloured, red_then_blue

COLUMNS = [f"sensor_{letter}" for letter in "abcdefghij"]
SHUFFLED = [3, 0, 9, 1, 2, 8, 4, 5, 7, 6]


def as_tables(data, root, order=range(10), spelling=str):
    shutil.copytree(data, root, ignore=shutil.ignore_patterns("*.npy"))
    split, order = read_split(data, 1), list(order)
    for video in (*split.train, *split.test):
        header = ",".join(spelling(COLUMNS[n]) for n in order)
        path, values = root / f"features/{video.name}.csv", video.features().T[:, order]
        np.savetxt(path, values, "%.6f", ",", header=header, comments="")
    return root


def test_sites_that_share_a_process_draw_their_own_dropout(
    data, config, tmp_path, start_server, monkeypatch
):
    config, loss = replace(config, rounds=1), LocalTrainer._loss
    for name, pauses in (("expected", {"a": 0.02, "b": 0}), ("actual", {"a": 0, "b": 0.02})):

        def slowed(*arguments, pauses=pauses):
            time.sleep(pauses[threading.current_thread().name[0]])
            return loss(*arguments)

        monkeypatch.setattr(LocalTrainer, "_loss", slowed)
        address, _, server = start_server(data / "mapping.txt", config, sites=2)
        with ThreadPoolExecutor(1, "a") as first, ThreadPoolExecutor(1, "b") as second:
            first.submit(join, data, address, name="a")
            second.submit(join, data, address, name="b")
            server.result(PATIENCE)
        (tmp_path / "run").rename(tmp_path / name)
    assert_same_weights(tmp_path / "actual", tmp_path / "expected")


def test_columns_are_matched_by_name(data, config, tmp_path, start_server):
    plain = as_tables(data, tmp_path / "plain")
    shuffled = as_tables(data, tmp_path / "shuffled", SHUFFLED, str.upper)
    config, run = replace(config, rounds=1), tmp_path / "run"
    for second in (plain, shuffled):
        address, heard, server = start_server(data / "mapping.txt", config, sites=2)
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(join, plain, address, name="first")
            wait_for(lambda lines=heard.lines: "Site first" in str(lines))
            join(second, address, name="second")
            first.result(PATIENCE)
        server.result(PATIENCE)
        if second is plain:
            run.rename(tmp_path / "expected")
    assert_same_weights(run, tmp_path / "expected")

    predictor, table = load(run), next(plain.glob("features/*")).relative_to(plain)
    assert predictor.record.columns == COLUMNS
    np.testing.assert_array_equal(*(predictor.open(r / table).read() for r in (plain, shuffled)))

    # The stored run decides the order, whoever comes first.
    address, _, server = start_server(data / "mapping.txt", replace(config, rounds=2), resume=True)
    try:
        with pytest.raises(DassError, match="only the others' features have named columns"):
            join(data, address)
    finally:
        join(shuffled, address)
    server.result(PATIENCE)
    assert (load(run).record.columns, load(run).epoch) == (COLUMNS, 2)

    with pytest.raises(DassError, match="cannot resume with seed 1"):
        start_server(data / "mapping.txt", replace(config, seed=1), resume=True)[2].result(PATIENCE)


def test_the_run_takes_a_video_and_no_path_leaves_the_site(
    backbone,  # noqa: F811
    extractor,  # noqa: F811
    config,
    tmp_path,
    start_server,
    monkeypatch,
):
    labels, site, sent, pack = red_then_blue(12, 22), tmp_path / "site", [], site_module.pack
    write_film(tmp_path / "videos/a.mp4", coloured(labels))
    extract(tmp_path / "videos", site, extractor)
    (site / "groundTruth").mkdir()
    (site / "groundTruth/a.txt").write_text("\n".join(labels))
    (tmp_path / "mapping.txt").write_text("0 red\n1 blue\n")
    monkeypatch.setattr(site_module, "pack", lambda n, *a, **k: sent.append(n) or pack(n, *a, **k))
    address, _, server = start_server(tmp_path / "mapping.txt", replace(config, rounds=1))
    join(site, address)
    server.result(PATIENCE)
    assert extractor.settings["digest"] in repr(sent) and backbone not in repr(sent)

    predictor, features = load(tmp_path / "run"), site / "features/a.npy"
    with pytest.raises(DassError, match="does not say where its backbone is; pass --weights"):
        VideoPredictor(predictor).segments(tmp_path / "videos/a.mp4")
    segments = VideoPredictor(predictor, weights=[backbone]).segments(tmp_path / "videos/a.mp4")
    assert segments == predictor.segments(features)
    with pytest.raises(DassError, match=r"has no other\.dass\.json beside it"):
        predictor.segments(shutil.copy(features, tmp_path / "other.npy"))


def extracted(fps=25.0, **settings):
    extractor = {"backbone": "lab/model", "digest": "1", "size": 32} | settings  # noqa: F811
    return FeatureSchema(False, 2, None, Extraction(extractor, fps, fps, None))


@pytest.mark.parametrize(
    ("others", "site", "words"),
    [
        (
            FeatureSchema(False, 2, ["x", "y"]),
            FeatureSchema(False, 2, ["x", "z"]),
            "needs the column 'y'",
        ),
        (
            FeatureSchema(False, 2, ["x", "y"]),
            FeatureSchema(False, 2, ["x"]),
            "names 1 columns for 2 channels",
        ),
        (
            FeatureSchema(False, 2),
            FeatureSchema(False, 2, ["x", "y"]),
            "only its features have named columns",
        ),
        (extracted(), FeatureSchema(False, 2), "only the others' features have the records"),
        (extracted(), extracted(size=64), "made with size 64, not 32"),
        (
            extracted(backbone="/secret"),
            extracted(digest="2"),
            "lab/model, not a model in a folder",
        ),
    ],
)
def test_features_that_differ_are_refused_with_the_cause(others, site, words):
    with pytest.raises(DassError, match=words):
        others.merged_with(site)


def test_the_run_has_the_frame_rates_of_all_sites():
    extraction = extracted(25).merged_with(extracted(30)).merged_with(extracted(10)).extraction
    assert (extraction.lowest_fps, extraction.highest_fps) == (10, 30)


def test_a_name_on_the_hub_travels_and_files_of_weights_do_not():
    assert extracted().without_paths() == extracted()
    own = extracted(backbone="i3d", weights=["/secret/rgb.pt"])
    assert own.without_paths() == extracted(backbone="i3d", weights=[])
