"""Exports, and the steps that have an ONNX form of their own."""

import functools
import gc
import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import helper

import dass_kernels as dk
from dass import DassError
from dass.inference import exporting
from dass.models import onnx_forms, priors
from dass.models.barriers import PostProcessor
from testing import tensors
from tests.stack.test_results import CLASSES, saved, untrained, video

RUNTIME = """
import json, sys
sys.modules.update(dass=None, dass_kernels=None, torch=None)
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
print(session.get_modelmeta().custom_metadata_map["classes"])
for frames in map(int, sys.argv[3:]):
    x = numpy.load(sys.argv[2])[None, :, :frames]
    print(json.dumps([own[0].tolist() for own in session.run(None, {"features": x})]))
"""
TINY = {"n_stages": 1, "n_layers": 3}


@pytest.fixture(autouse=True, scope="module")
def without_collecting():
    """Tracing makes millions of objects, and the garbage collector would visit them repeatedly."""
    gc.disable()
    yield
    gc.enable()


def random_labels(classes=3, longest=50):
    return [torch.randint(classes, (20,)).repeat_interleave(torch.randint(1, longest, (20,)))]


@pytest.mark.parametrize(
    ("name", "options", "subsample"),
    [
        ("dass", TINY | {"attention": "both"}, 2),
        ("mstcn2", TINY | {"first_layers": 2}, 1),
        ("asformer", {"n_layers": 2}, 1),
        ("asrf", {"n_stages": 1, "n_layers": 1}, 1),
        ("bcn", {"n_layers": 1, "dataset": "breakfast"}, 1),
        ("edtcn", {}, 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_export_runs_at_any_length_without_this_package(
    dass, tmp_path, name, options, subsample
):
    torch.manual_seed(0)
    predictor, x = untrained(name, options, subsample=subsample), video(700)
    predictor.model.fit_loss_weights(random_labels())
    out, flags = tmp_path / "model.onnx", ["--no-labels"] * (name == "mstcn2")
    result = dass("export", saved(predictor, tmp_path / "run"), "--out", out, *flags)
    assert result.code == 0 and ("has no labels" in result.err) == bool(flags)
    assert b"site-packages" not in out.read_bytes()
    assert {node.domain for node in onnx.load(out).graph.node} == {""}
    np.save(tmp_path / "x.npy", x)
    # BCN's post-processor has 300 cells.
    lengths = [1, 2, 3, 75, 299, 300, 301, 699]
    command = [sys.executable, "-c", RUNTIME, out, tmp_path / "x.npy", *map(str, lengths)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    classes, *results = map(json.loads, done.stdout.splitlines())
    assert classes == CLASSES and b"[W:onnxruntime:, " not in done.stderr
    for frames, (actual, *labels) in zip(lengths, results, strict=True):
        np.testing.assert_allclose(actual, predictor.probabilities(x[:, :frames]), atol=1e-4)
        expected = [CLASSES.index(label) for label in predictor.predict(x[:, :frames])]
        assert labels == ([] if flags else [expected])
    assert (expected != np.argmax(actual, 0).tolist()) == (name in ("dass", "asrf", "bcn"))
    if name == "dass":
        predictor.model.priors = None
        with pytest.raises(DassError, match="labels from ONNX Runtime differ"):
            exporting._check(out.read_bytes(), predictor, out)


@functools.cache
def session_of(name, kinds, result):
    inputs = [helper.make_tensor_value_info(f"x{n}", *kind) for n, kind in enumerate(kinds)]
    node = helper.make_node(name, [own.name for own in inputs], ["y"], domain="dass")
    graph = helper.make_graph([node], name, inputs, [helper.make_tensor_value_info("y", *result)])
    opsets = [helper.make_opsetid("", onnx_forms.OPSET), helper.make_opsetid("dass", 1)]
    model = helper.make_model(
        graph, opset_imports=opsets, functions=onnx_forms.FUNCTIONS, ir_version=10
    )
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.fixture
def untraced(monkeypatch):
    """Runs each ONNX function at once in ONNX Runtime."""

    def call(name, inputs, dtype, *shape):
        arrays = [own.numpy() for own in (*inputs, torch.zeros(shape, dtype=dtype))]
        *kinds, result = (
            (helper.np_dtype_to_tensor_dtype(own.dtype), (None,) * own.ndim) for own in arrays
        )
        feed = {f"x{n}": own for n, own in enumerate(arrays[:-1])}
        (y,) = session_of(name, tuple(kinds), result).run(None, feed)
        assert y.shape == shape
        return torch.from_numpy(y)

    monkeypatch.setattr(onnx_forms, "call", call)


@pytest.mark.parametrize("window", [3, 256])
def test_both_forms_of_the_priors_give_the_same_labels(untraced, monkeypatch, window):
    monkeypatch.setattr(priors, "_MAX_PIECES_IN_A_SEGMENT", window)
    torch.manual_seed(window)
    for frames in (*range(1, 10), *torch.randint(10, 300, (20,)).tolist(), 1500):
        model = priors.SegmentPriors(classes := int(torch.randint(1, 8, ())))
        model.fit(random_labels(classes, int(torch.randint(2, 60, ()))))
        logits = 3 * tensors.smooth(1, classes, frames)[0] + torch.randn(classes, frames)
        given = [logits], logits.argmax(0)
        assert torch.equal(priors.OnnxPriors(model).decode(*given), model.decode(*given))


@pytest.mark.parametrize(("window", "alpha"), [(1, 1.0), (7, 1.0), (99, 0.2), (159, 2.0)])
def test_both_forms_of_barrier_pooling_agree(untraced, window, alpha):
    torch.manual_seed(window)
    for frames in (1, 2, 50, 300):
        given = torch.randn(1, 3, frames), torch.rand(1, 1, frames) ** 8, window, alpha
        torch.testing.assert_close(onnx_forms.barrier_pool(*given), dk.barrier_pool(*given))


def test_the_post_processor_takes_the_frames_that_torchs_resizing_takes():
    for cells in (300, 400):
        post = PostProcessor(1, 1, cells, 99, upsample=False)
        for frames in range(1, 3000, 7):
            x = torch.arange(float(frames))[None, None]
            assert torch.equal(post.resize(x), F.interpolate(x, cells))
