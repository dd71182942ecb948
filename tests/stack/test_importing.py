import inspect
import json
import os

import numpy as np
import pytest
import torch

from dass import DassError, load
from dass.models import MODELS, build, import_state_dict
from dass.models.registry import spec_of
from testing.compare import GOLDEN_OUTPUT, assert_close
from testing.models import SMALL, SMALL_MODELS
from testing.shared import golden, golden_case, golden_state, shared
from tests.stack.conftest import snapshot


@pytest.fixture
def checkpoint(data, tmp_path):
    """For `data`, with the original MS-TCN's keys."""
    classes = len((data / "mapping.txt").read_text().splitlines())
    state = build("mstcn", 10, classes, **SMALL).state_dict()
    path = tmp_path / "epoch-50.model"
    torch.save({key.replace("conv_in", "conv_1x1"): value for key, value in state.items()}, path)
    return path


@pytest.fixture
def opening(dass, data, tmp_path):
    return lambda path, *flags: dass(
        "import", path, "--mapping", data / "mapping.txt", "--out", tmp_path / "imported", *flags
    )


@pytest.mark.parametrize("name", ["gtea", "50salads"])
def test_real_checkpoints_open_and_predict(dass, tmp_path, name):
    path, mapping = (
        shared(f"data/ckpt_mstcn/{name}-split1.model"),
        f"data/labels_{name}/mapping.txt",
    )
    assert dass("import", path, "--mapping", shared(mapping), "--out", tmp_path / "run").code == 0
    predictor, state = load(tmp_path / "run", "cpu"), torch.load(path, "cpu")
    assert torch.equal(predictor.model.stages[2].conv_out.weight, state["stages.2.conv_out.weight"])
    assert len(predictor.predict(np.random.default_rng(0).random((2048, 50)))) == 50


@pytest.mark.parametrize(
    ("file", "flags", "result"),
    [
        ("mstcn2", [], "output"),
        ("asformer", ["--option", "window=corrected"], "output_fixed_window"),
        ("asrf", [], "output_cls"),
        ("edtcn", [], "output"),
        ("dass_att", ["--option", "first_stage=att"], "output"),
        ("bcn", ["--option", "dataset=breakfast", "--post-processor", "post.pt"], "output_post"),
    ],
)
def test_each_peer_becomes_a_run(dass, tmp_path, monkeypatch, file, flags, result):
    monkeypatch.chdir(tmp_path)
    arrays = golden(file)
    expected = arrays[result].flatten(0, -3)[-1]
    state = {f"module.{key}": value for key, value in golden_state(arrays).items()}
    torch.save({"epoch": 3, "state_dict": state}, "weights.pt")
    torch.save({k[14:]: v for k, v in arrays.items() if k.startswith("resized_state/")}, "post.pt")
    (tmp_path / "mapping.txt").write_text("".join(f"{i} c{i}\n" for i in range(len(expected))))
    assert (
        dass("import", "weights.pt", "--mapping", "mapping.txt", "--out", "run", *flags).code == 0
    )
    predictor, x = load("run", "cpu"), arrays["input"][0]
    if file == "bcn":
        assert predictor.predict(x) == [f"c{i}" for i in expected.argmax(0)]
    else:
        probabilities = torch.from_numpy(predictor.probabilities(x))
        assert_close(probabilities, expected.softmax(0), 10 * GOLDEN_OUTPUT)


def test_an_imported_run_says_what_is_not_known(dass, opening, checkpoint, data, tmp_path):
    run = tmp_path / "imported"
    assert opening(checkpoint).code == 0
    dass("eval", run).assert_error(run, "--data and --split")
    scores = json.loads(dass("eval", run, "--data", data, "--split", 1, "--json").out)
    assert scores["epoch_choice"] == "unknown"
    assert scores["notes"] == ["Which videos epoch-50.model was trained on is not known."]
    before = snapshot(run)
    dass("train", data, "--out", run, "--resume").assert_error("it was dass import")
    opening(checkpoint).assert_error(run, "--overwrite")
    checkpoint.write_bytes(b"")
    opening(checkpoint, "--overwrite").assert_error(checkpoint)
    assert snapshot(run) == before


# For each model: the options that import requires, and what it assumes of the others.
UNSHOWN = {
    "asformer": ({}, {"window": "released"}),
    "bcn": (
        {"dataset": "50salads"},
        {"use_lbp": "true", "num_soft_lbp": "1", "post_processor": "null"},
    ),
    "dass": ({"first_stage": "local"}, {"first_dilation": "4", "window": "151", "scale": "null"}),
}


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize(
    "name", [name for name in MODELS if (peer := spec_of(name).peer) and not peer.read_config]
)
def test_every_option_that_import_assumes_is_said(opening, data, tmp_path, name):
    required, assumed = UNSHOWN.get(name, ({}, {}))
    _, *options = inspect.signature(spec_of(name).peer.read_options).parameters
    assert set(options) == {*required, *assumed}
    classes = len((data / "mapping.txt").read_text().splitlines())
    state = build(name, 10, classes, **SMALL_MODELS[name]).state_dict()
    torch.save({k: v for k, v in state.items() if "post_" not in k}, path := tmp_path / "a.pt")
    flags = ["--model", name, "--overwrite", *(f"--option={k}={v}" for k, v in required.items())]
    for option in [None, *(own for own in assumed if own != "post_processor")]:
        flags += [f"--option={option}={assumed.pop(option)}"] if option else []
        result = opening(path, *flags)
        said = " ".join(result.err.split())
        assert result.code == 0 and said.count("is assumed; it may also be") == len(assumed)
        assert all(f"{own}={value} is assumed" in said for own, value in assumed.items())


def changed(change):
    return lambda path: torch.save(change(torch.load(path)), path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "cut short"),
        (lambda path: path.write_text("0 pour\n"), "cannot be read as a PyTorch file"),
        (changed(lambda state: torch.nn.Linear(1, 1)), "state_dict()"),
        (changed(lambda state: list(state.values())), "no state dict"),
        (changed(lambda state: {"fc.weight": torch.ones(1)}), "weights of none of"),
        (changed(lambda state: dict(list(state.items())[:-1])), "Missing key"),
        (changed(lambda state: state | {"extra": torch.ones(1)}), "Unexpected key"),
        (changed(lambda state: {k: v / 0 for k, v in state.items()}), "NaN or infinity"),
    ],
)
def test_a_wrong_file_gets_one_line_and_no_folder(opening, checkpoint, tmp_path, spoil, cause):
    spoil(checkpoint)
    opening(checkpoint).assert_error(checkpoint, cause)
    assert not (tmp_path / "imported").exists()


def test_wrong_flags_and_mappings_are_named(opening, checkpoint, data):
    opening(checkpoint, "--model", "asrf").assert_error(checkpoint, "not asrf weights")
    opening(checkpoint, "--option", "window=released").assert_error("takes no options")
    opening(checkpoint, "--option", "kind=asrf").assert_error("takes no options")
    (data / "mapping.txt").write_text("0 pour\n1 stir\n")
    opening(checkpoint).assert_error("mapping.txt", "has 2 classes")


def test_a_checkpoint_cannot_run_code(opening, checkpoint, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": MakesAFolder()}, checkpoint)
    opening(checkpoint).assert_error(checkpoint)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["diffact", "fact"])
def test_a_checkpoint_with_its_config_predicts_as_in_python(dass, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    config, state, arrays = golden_case(name, "", "")
    model = import_state_dict(state, name, config=config).eval()
    output = model(x := arrays["input"])
    torch.save(state, "weights.pt")
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mapping.txt").write_text(
        "".join(f"{i} c{i}\n" for i in range(output.logits.shape[1]))
    )
    command = ["import", "weights.pt", "--mapping", "mapping.txt", "--out", "run"]
    dass(*command).assert_error("config")
    assert dass(*command, "--option", "config=config.json").code == 0
    assert load("run", "cpu").predict(x[0]) == [f"c{i}" for i in model.decode(output)[0]]
    dass("export", "run", "--out", "model.onnx").assert_error("cannot be exported")
    with pytest.raises(DassError, match="cannot stream"):
        load("run", "cpu").stream()
