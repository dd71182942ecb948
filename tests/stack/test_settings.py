"""One declaration of each setting checks it, and gives its flag and its key in a file."""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

from dass import DassError, federated, load, moments, tubes
from dass.cli import app
from dass.data import ReadOptions
from dass.settings import about
from dass.training import TrainConfig, read_settings
from dass.video import two_stream

MAKERS = {
    "train": lambda **values: TrainConfig("data", **values),
    "reading": ReadOptions,
    "moments": moments.Config.preset,
    "moments source": lambda **values: moments.Source("data", **values),
    "tubes": tubes.Config.preset,
    "tubes source": lambda **values: tubes.Source("data", **values),
    "two-stream": two_stream.Config.preset,
    "federated": federated.Config,
}


def wrong_values(kind):
    kind = str(kind).replace("None", "")
    if "list[" in kind or "tuple[" in kind or "dict[" in kind:
        return ["text", 1]
    if "bool" in kind:
        return ["no", 0]
    if "float" in kind:
        return [-1, float("nan"), float("inf"), "1", True]
    return [-1, 2.5, "1", True] if "int" in kind else [1, object()]


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_every_setting_refuses_a_wrong_type_or_range(make):
    for field in dataclasses.fields(make()):
        for value in wrong_values(field.type) if field.name != "data" else ():
            with pytest.raises(DassError, match=field.name):
                make(**{field.name: value})


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_misspelt_setting_is_named_with_the_likely_one(make):
    name = dataclasses.fields(make())[-1].name
    with pytest.raises(DassError, match=f"{name}x is not one of the settings; did you mean {name}"):
        make(**{f"{name}x": 1})
    with pytest.raises(DassError, match="zzz is not one of the settings; they are"):
        dataclasses.replace(make(), zzz=1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"weight_decay": -1}, "weight_decay should be greater than or equal to 0, not -1"),
        ({"epochs": 2.5}, "epochs should be a valid integer, not 2.5"),
        ({"standardize": "no"}, "standardize should be a valid boolean, not 'no'"),
        ({"protocol": "new"}, "unknown protocol 'new'; choose from mstcn, legacy"),
        ({"labelled": []}, "labelled should have at least 1 item"),
    ],
)
def test_the_message_gives_the_rule_and_the_value(values, message):
    with pytest.raises(DassError, match=message):
        TrainConfig("data", **values)


def test_paths_tuples_and_numpy_numbers_become_what_json_holds():
    config = TrainConfig(
        Path("a/b"), seed=np.int64(3), fps=np.float32(2), background=("x",), options={"m": (1, 2)}
    )
    assert config == TrainConfig("a/b", seed=3, fps=2, background=["x"], options={"m": [1, 2]})
    assert TrainConfig(**json.loads(json.dumps(dataclasses.asdict(config)))) == config
    assert pickle.loads(pickle.dumps(config)) == config


def test_paths_in_a_file_start_at_its_folder(tmp_path):
    text = 'data = "d"\ngroup-by = "who.csv"\nlabelled = ["cut", "seen.TSV"]'
    (tmp_path / "my.toml").write_text(text)
    assert read_settings(tmp_path / "my.toml") == {
        "data": str(tmp_path / "d"),
        "group_by": str(tmp_path / "who.csv"),
        "labelled": ["cut", str(tmp_path / "seen.TSV")],
    }


def test_every_training_setting_has_a_flag():
    flags = typer.main.get_command(app).commands["train"].params
    assert {own.name for own in dataclasses.fields(TrainConfig)} <= {flag.name for flag in flags}
    assert all(about(own).help for own in dataclasses.fields(TrainConfig))


def test_a_run_that_was_trained_with_loose_values_opens_as_it_behaved(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "stored_runs/format_4", tmp_path / "run")
    content = json.loads((run / "run.json").read_text())
    content["config"] |= {"standardize": "no", "average": 1, "warmup_epochs": 0.5}
    (run / "run.json").write_text(json.dumps(content))
    config = load(run).record.config
    assert (config.standardize, config.average, config.warmup_epochs) == (True, True, 1)
