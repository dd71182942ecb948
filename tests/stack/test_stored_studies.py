"""Studies that are run again. Never regenerate a stored one: add a folder for each new format."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dass import DassError
from dass.files import write_atomically
from dass.study import run_study, running
from dass.training import TrainConfig, train
from tests.stack.conftest import snapshot
from tests.stack.test_identity import change_last_value

TINY = {"n_stages": 1, "n_layers": 1, "n_features": 2}
TABLES = ("results.csv", "results.json", "results.tex", "report.html")


def write_data(root, videos="abc"):
    for video in videos:
        write_atomically(root / f"labels/{video}.txt", "background\n" * 5 + "pour\n" * 7)
        (root / "features").mkdir(exist_ok=True)
        np.save(root / f"features/{video}.npy", np.arange(36.0).reshape(3, 12) * ord(video) % 17)
    return root


@pytest.fixture(autouse=True)
def trained(monkeypatch):
    """Trains in this process, which is quicker, and lists the runs."""

    def run_jobs(jobs, devices, options, on_epoch, on_finish):
        failures = []
        for job in jobs:
            runs.append(str(job))
            try:
                train(job.config, job.folder, resume=True, additions=options["additions"])
            except DassError as error:
                failures.append((job, str(error)))
        return failures

    runs = []
    monkeypatch.setattr(running, "run_jobs", run_jobs)
    return runs


@pytest.fixture
def study(request, tmp_path):
    """The rows first and second, on split 1 of 3 with seed 0."""
    stored = Path(__file__).parent / f"stored_studies/format_{getattr(request, 'param', 2)}"
    out, data = shutil.copytree(stored, tmp_path / "out"), write_data(tmp_path / "data")
    config = TrainConfig(str(data), model="mstcn", options=TINY, epochs=1)

    def again(name="first", seeds=1, splits=(1,), overwrite=False, **changes):
        own = {name: replace(config, **changes)}
        return run_study(own, out, seeds=seeds, splits=splits, overwrite=overwrite)

    again.out, again.data = out, data
    again.results = lambda: json.loads((out / "results.json").read_text())
    return again


@pytest.mark.parametrize("study", [1, 2], indirect=True)
def test_a_stored_study_opens_whole(study):
    expected = study.results()["models"]
    weights = {path: path.read_bytes() for path in study.out.rglob("*.safetensors")}
    assert not study("second", learning_rate=0.1).failures
    assert study.results()["models"] == expected and list(expected) == ["first", "second"]
    assert all(path.read_bytes() == content for path, content in weights.items())
    assert all("by video" in (study.out / name).read_text() for name in TABLES)
    (study.out / "study.json").write_text('{"format_version": 3}')
    with pytest.raises(DassError, match="upgrade dass"):
        study()


def test_every_row_gets_every_split_and_seed(study, trained):
    study("third", splits=[2], epochs=2)
    assert len(trained) == 4 and study.results()["protocol"]["splits"] == [1, 2]
    rows = study.results()["models"]
    assert [(name, len(row["runs"])) for name, row in rows.items()] == [
        ("first", 2),
        ("second", 2),
        ("third", 2),
    ]
    study("third", overwrite=True)
    assert len(trained) == 6 and study.results()["models"]["second"] == rows["second"]


def test_a_refused_or_failed_rerun_keeps_the_tables(study):
    study()
    before = snapshot(study.out)
    with pytest.raises(DassError, match="protocol legacy; it was mstcn"):
        study("third", protocol="legacy")
    assert snapshot(study.out) == before
    assert study(overwrite=True, learning_rate=1e30, epochs=3).failures
    assert all((study.out / name).read_bytes() == before[study.out / name] for name in TABLES)


def test_no_score_outlasts_its_features(study, trained):
    (tested,) = study().truths
    change_last_value(study.data / f"features/{tested}.npy")
    study()
    assert len(trained) == 2
    change_last_value(study.data / f"features/{min(set('abc') - {tested})}.npy")
    with pytest.raises(DassError, match=r"other features.*--overwrite"):
        study()
    assert "second has no row" in study(overwrite=True).notes[0]
    assert list(study.results()["models"]) == ["first"]
    assert "second has no row" in study().notes[0]


def test_a_study_takes_a_new_video_only_when_it_starts_anew(study):
    def videos(name):
        return json.loads((study.out / f"runs/{name}/split1/seed0/run.json").read_text())[
            "features"
        ]

    study()
    write_data(study.data, "d")
    summary = study("third")
    assert "labelled later" in summary.notes[0] and len(summary.models) == 3
    assert videos("third") == videos("first")
    assert not study(overwrite=True).failures and "d" in videos("first")
