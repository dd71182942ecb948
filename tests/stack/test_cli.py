import csv
import json
import shutil
import subprocess
import sys
import tomllib

import matplotlib.image
import numpy as np
import pytest

from dass.report.predictions import TimedSegment, write_segments
from dass.report.timeline import write_timeline
from testing.models import SMALL_MODELS
from testing.shared import ROOT
from tests.stack.conftest import snapshot


def quick(model):
    options = (f"--option={name}={value}" for name, value in SMALL_MODELS[model].items())
    return ["--model", model, "--device", "cpu", "--epochs", 2, *options]


QUICK = quick("dass")


@pytest.mark.parametrize("model", SMALL_MODELS)
def test_train_eval_predict_and_score_agree(dass, data, tmp_path, model):
    run = tmp_path / "run"
    trained = dass("train", data, "--out", run, *quick(model))
    assert trained.code == 0 and "cpu backend" in trained.err and "epoch 2/2" in trained.err
    results = json.loads((run / "results.json").read_text())
    assert f"{results['acc']:.1f}" in trained.out and "last epoch" in trained.out
    assert (results["backend"], results["background"]) == ("cpu", ["background"])

    (tmp_path / "new").mkdir()
    shutil.copy(data / "features/synthetic-06.npy", tmp_path / "new")
    (tmp_path / "new/~$open-in-excel.csv").write_bytes(b"\x05owner")
    assert dass("predict", run, tmp_path / "new", "--out", tmp_path / "predicted").code == 0
    recognised = ["--out", tmp_path / "recognised", "--format", "mstcn"]
    assert dass("predict", run, tmp_path / "new", *recognised).code == 0
    header, labels = (tmp_path / "recognised/synthetic-06").read_text().split("\n")
    assert header == "### Frame level recognition: ###"
    assert labels.split(" ") == (tmp_path / "predicted/synthetic-06.txt").read_text().splitlines()
    for command in (
        ["eval", run],
        ["eval", run, "--backend", "reference"],
        ["score", data / "groundTruth", run / "predictions"],
        ["score", data / "groundTruth", tmp_path / "predicted"],
    ):
        scores = json.loads(dass(*command, "--json").out)
        for key in ("acc", "edit", "f1", "background", "last_segment_end"):
            assert scores[key] == results[key]


def test_sparse_and_attention_are_flags(dass, data, tmp_path):
    flags = ["--sparse", "--attention", "both", *quick("asrf")]
    assert dass("train", data, "--out", tmp_path / "run", *flags).code == 0
    options = json.loads((tmp_path / "run/run.json").read_text())["config"]["options"]
    assert (options["first_dilation"], options["attention"]) == (4, "both")


def test_the_mstcn_format_refuses_names_that_it_would_split(dass, data, run, tmp_path):
    (run / "run.json").write_text((run / "run.json").read_text().replace("background", "no action"))
    flags = ["--out", tmp_path / "out", "--format", "mstcn"]
    dass("predict", run, data / "features", *flags).assert_error("'no action'")


def test_a_run_is_not_overwritten_unasked(dass, data, run):
    before = snapshot(run)
    dass("train", data, "--out", run, *QUICK).assert_error(run, "--overwrite")
    assert snapshot(run) == before
    assert dass("train", data, "--out", run, "--overwrite", *QUICK).code == 0
    assert json.loads((run / "results.json").read_text())["epoch"] == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--split", 2], "train.split2.bundle"),
        (["--model", "lstm"], "unknown model"),
        (["--option", "depth=3"], "no option 'depth'"),
        (["--option", "window=4"], "window must be"),
        (["--option", "dropout=lots"], "bad option"),
        (["--option", "window"], "NAME=VALUE"),
        (["--attention", "wide"], "attention must be"),
        (["--model", "edtcn", "--sparse"], "no option 'sparse'"),
        (["--model", "edtcn", "--option", "mid_channels=[4, -1]"], "bad option"),
        (["--model", "bcn", "--option", "dataset=mine"], "dataset must be"),
        (["--pretrain-epochs", 3], "dass is not pretrained"),
        (["--epochs", 0], "epochs should be greater than 0"),
        (["--backend", "tpu"], "unknown backend"),
        (["--device", "tpu"], "unknown device"),
        (["--device", "cuda:99"], "cannot use cuda:99"),
        (["--precision", "int8"], "unknown precision"),
        (["--protocol", "new"], "unknown protocol"),
        (["--layout", "sideways"], "unknown layout"),
        (["--background", "SIL"], "'SIL' is not in"),
    ],
)
def test_a_bad_flag_gets_one_line_and_no_folder(dass, data, tmp_path, arguments, cause):
    dass("train", data, "--out", tmp_path / "run", *arguments).assert_error(cause)
    assert not (tmp_path / "run").exists()


def test_a_bad_test_video_stops_training_before_it_starts(dass, data, tmp_path):
    path = data / "features/synthetic-06.npy"
    np.save(path, np.load(path) * np.nan)
    dass("train", data, "--out", tmp_path / "run").assert_error(path, "NaN")
    assert not (tmp_path / "run").exists()


def test_predict_writes_timed_segments(dass, data, tmp_path):
    dass("train", data, "--out", tmp_path / "run", "--fps", 10, *QUICK)
    source = data / "features/synthetic-06.npy"
    assert dass("predict", tmp_path / "run", source, "--out", tmp_path / "out.csv").code == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    frames = [r["label"] for r in rows for _ in range(int(r["start_frame"]), int(r["end_frame"]))]
    assert frames == (tmp_path / "run/predictions/synthetic-06.txt").read_text().splitlines()
    assert float(rows[-1]["end_seconds"]) == len(frames) / 10


def test_predict_refuses_what_it_cannot_do_right(dass, data, run, tmp_path):
    source, out = tmp_path / "video.npy", tmp_path / "out.txt"
    dass("predict", run, source, "--out", out).assert_error(source, "No such file")
    dass("predict", data, source, "--out", out).assert_error(data, "not a run folder")
    np.save(source, np.zeros((11, 50)))
    dass("predict", run, source, "--out", out).assert_error(source, "(11, 50)", "10 channels")
    np.save(source, np.zeros((10, 10)))
    dass("predict", run, source, "--out", out).assert_error(source, "--layout")
    dass("predict", run, source, "--out", tmp_path / "out.xls").assert_error("out.xls", ".csv")
    assert not out.exists()
    before = snapshot(data)
    dass("predict", run, data / "features", "--out", data / "groundTruth").assert_error("exists")
    assert snapshot(data) == before


@pytest.fixture
def folders(tmp_path):
    for folder in ("truth", "predicted"):
        (tmp_path / folder).mkdir()
    for video in "ab":
        (tmp_path / f"truth/{video}.txt").write_text("Background\n" * 5 + "[bold]cut\n" * 5)
    (tmp_path / "predicted/a").write_text(
        "### Frame level recognition: ###\n" + "background " * 4 + "[bold]cut " * 7
    )
    return tmp_path / "truth", tmp_path / "predicted"


def test_score_states_its_protocol_and_what_it_covers(dass, folders):
    scores = json.loads(dass("score", *folders, "--json").out)
    assert (scores["acc"], scores["tp"], scores["background"]) == (90, [1, 1, 1], ["Background"])
    table = dass("score", *folders, "--protocol", "legacy", "--background", "[bold]cut").out
    table = " ".join(table.split())
    for words in ("classes: [bold]cut.", "ends at T-1", "1 of the 2 labelled", "differ in length"):
        assert words in table


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("c.txt", "cut\n", "no labels for this video"),
        ("a.txt", "cut\n", "the same video"),
        ("b.txt", "cut\n" * 5, "5 frames"),
        ("a", "1\n" * 10, "class numbers"),
    ],
)
def test_score_refuses_files_that_do_not_pair_up(dass, folders, file, text, cause):
    (folders[1] / file).write_text(text)
    dass("score", *folders).assert_error(folders[1], cause)


def test_class_names_stay_text(tmp_path):
    names = ["=1+1", "@cmd", 'a,"b"', r"$\nonsense$", "_hidden"]
    segments = [TimedSegment(name, n, n + 1, None, None, 1.0) for n, name in enumerate(names)]
    write_segments(tmp_path / "out.csv", "csv", segments, "video", None)
    cells = [row[0] for row in csv.reader((tmp_path / "out.csv").read_text().splitlines())]
    assert cells[1:] == ["'=1+1", "'@cmd", *names[2:]]
    write_timeline(tmp_path / "out.png", {"prediction": {r"$\video$": names}})
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_the_timeline_draws_truth_above_prediction(tmp_path):
    write_timeline(
        tmp_path / "out.png",
        {"truth": {"v": ["a"] * 100}, "prediction": {"v": ["a"] * 25 + ["b"] * 75}},
    )
    pixels = matplotlib.image.imread(tmp_path / "out.png")
    first_colour = np.abs(pixels - matplotlib.colormaps["tab20"](0)).max(2) < 0.01
    widths = [width for width in first_colour.sum(1) if width > 100]
    assert widths[-1] / widths[0] == pytest.approx(0.25, abs=0.01)


def test_info_says_which_backend_and_why(dass):
    assert "cpu: the first choice" in dass("info").out


def test_the_demo_learns_and_says_that_its_data_is_synthetic(dass, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo-1").mkdir(parents=True)
    result = dass("demo")
    assert "Synthetic data" in result.out
    assert json.loads((tmp_path / "runs/demo-2/run/results.json").read_text())["acc"] > 80
    dass("demo", "--out", "runs/demo-2").assert_error("already exists")


def test_the_version_is_the_projects(dass):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert dass("--version").out == f"dass {version}\n"


def test_export_without_its_extra_says_how_to_install_it(dass, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    result = dass("export", tmp_path / "run", "--out", tmp_path / "model.onnx")
    result.assert_error("onnxscript", '-m pip install "dass[export]"')


def test_help_needs_neither_torch_nor_an_extra():
    script = """
import contextlib, sys
sys.modules.update(dict.fromkeys(["torch", "av", "cv2", "flwr", "transformers", "pydantic"]))
from dass.cli import main
for command in ("train", "tubes train", "moments train", "two-stream train", "federate serve"):
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT
    )
    assert result.stdout.count("--seed") == 5, result.stderr
