"""Prediction files, long videos and streams."""

import csv
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from pympi import Elan

import dass_kernels as dk
from dass import DassError, load
from dass.data import read_split
from dass.models import build, chunks, resolve_options, stages
from dass.runs.folder import Checkpoint
from dass.runs.record import RunRecord, SegmentationFolder
from dass.training import Predictor, TrainConfig, train
from testing import tensors
from testing.models import SMALL_MODELS, VARIANTS
from tests.stack.conftest import snapshot
from tests.stack.lab import table

CLASSES = ["background", "<i>a & b", "c"]


def centre(head, _, logits):
    head.bias -= logits.mean((0, 2))
    return logits - logits.mean(2, keepdim=True)


def untrained(name, options, channels=6, **settings):
    options = resolve_options(name, SMALL_MODELS[name] | options)
    config = TrainConfig("", model=name, options=options, **settings)
    model = build(name, channels, len(CLASSES), **options)
    with torch.no_grad():
        # Centred logits, or every frame would get one class.
        for parameter in model.parameters():
            parameter.mul_(2.0 if parameter.dim() == 3 else 0.1)
        heads = [m for m in model.modules() if getattr(m, "out_channels", 0) == len(CLASSES)]
        hooks = [head.register_forward_hook(centre) for head in heads]
        model.eval()(torch.tensor(video(1000, channels))[None])
        for hook in hooks:
            hook.remove()
    scaling = {"mean": torch.randn(channels, 1) / 9, "deviation": 1 + torch.rand(channels, 1)}
    return Predictor(model.eval(), RunRecord(config, CLASSES, channels, {}), scaling, 1, 1)


def saved(predictor, path):
    folder = SegmentationFolder(path)
    folder.start(predictor.record, keep_checkpoint=False)
    state = predictor.model.state_dict()
    folder.write_checkpoint(Checkpoint([1.0], state, {}, predictor.normalization))
    return path


def video(frames, channels=6):
    return 2 * tensors.smooth(1, channels, frames)[0].numpy()


def test_every_format_holds_the_same_timed_segments(dass, tmp_path):
    predictor, x = untrained("mstcn", {}), video(400)
    run, source = saved(predictor, tmp_path / "run"), tmp_path / "in/clip.csv"
    source.parent.mkdir()
    np.savetxt(source, x.T, delimiter=",")
    for ending in ("vtt", "eaf"):
        dass("predict", run, source, "--out", tmp_path / f"x.{ending}").assert_error("--fps")
    for ending in ("csv", "json", "eaf", "vtt"):
        flags = ["--format", ending, "--fps", 8, "--timeline", tmp_path / f"{ending}.png"]
        assert dass("predict", run, source.parent, "--out", tmp_path / "out", *flags).code == 0
    assert (tmp_path / "vtt.png").read_bytes().startswith(b"\x89PNG")

    segments = json.loads((tmp_path / "out/clip.json").read_text())["segments"]
    assert [
        s["label"] for s in segments for _ in range(s["start_frame"], s["end_frame"])
    ] == predictor.predict(x)
    assert CLASSES[1] in {segment["label"] for segment in segments}
    probabilities = predictor.probabilities(x)
    rows = csv.DictReader((tmp_path / "out/clip.csv").read_text().splitlines())
    annotations = Elan.Eaf(tmp_path / "out/clip.eaf").get_annotation_data_for_tier("label")
    title, *cues = (tmp_path / "out/clip.vtt").read_text().split("\n\n")
    assert title == "WEBVTT"
    for segment, row, annotation, cue in zip(segments, rows, annotations, cues, strict=True):
        label, start, end = segment["label"], segment["start_frame"], segment["end_frame"]
        mean = probabilities[CLASSES.index(label), start:end].mean()
        assert segment["confidence"] == pytest.approx(mean, abs=6e-4)
        assert row == {key: str(value) for key, value in segment.items()}
        assert annotation == (125 * start, 125 * end, label)
        text = label.replace("&", "&amp;").replace("<i>", "&lt;i&gt;")
        assert cue.startswith(f"00:00:{start / 8:06.3f} --> 00:00:{end / 8:06.3f}\n{text} (")

    before = snapshot(source.parent)
    dass("predict", run, source, "--out", source, "--overwrite").assert_error("the input itself")
    assert snapshot(source.parent) == before


@pytest.mark.parametrize("ending", ["csv", "eaf"])
def test_a_prediction_reads_back_as_labels(dass, data, run, ending):
    (data / "groundTruth/synthetic-06.txt").unlink()
    out = data / f"groundTruth/synthetic-06.{ending}"
    dass("predict", run, data / "features/synthetic-06.npy", "--out", out, "--fps", 29.97)
    split = read_split(data, 1, fps=29.97, tracks=["label"])
    labels = [split.classes.names[label] for label in split.test[0].labels]
    assert labels == (run / "predictions/synthetic-06.txt").read_text().split()


def test_a_run_knows_its_columns_by_name(config, data, tmp_path):
    names = [f"sensor {letter}" for letter in "abcdefghij"]
    for path in list((data / "features").iterdir()):
        x = np.load(path)
        path.with_suffix(".csv").write_text(table([names, *x.T.tolist()]))
        path.unlink()
    train(config, tmp_path / "run")
    (tmp_path / "turned.csv").write_text(table([names[::-1], *x[::-1].T.tolist()]))
    predictor = load(tmp_path / "run")
    np.testing.assert_allclose(
        predictor.probabilities(tmp_path / "turned.csv"), predictor.probabilities(x), atol=1e-6
    )


CHUNKED = [
    *VARIANTS,
    ("dass", {"causal": True}),
    ("dass", {"scale": None}),
    ("bcn", {"dataset": "gtea"}),
]


@pytest.mark.parametrize(("name", "options"), CHUNKED, ids=str)
def test_a_video_in_chunks_gives_what_it_gives_whole(name, options, monkeypatch):
    predictor, x = untrained(name, options, subsample=2), video(4501)
    whole = predictor.probabilities(x), predictor.predict(x)
    assert len(set(whole[1])) > 1
    monkeypatch.setattr(chunks, "CHUNK_FRAMES", 128)
    monkeypatch.setattr(predictor.model, "forward", None)
    np.testing.assert_allclose(predictor.probabilities(x), whole[0], atol=1e-4)
    assert predictor.predict(x) == whole[1]


def test_priors_decode_a_video_in_chunks_as_they_do_a_whole_one(monkeypatch):
    predictor, x = untrained("dass", {}), video(3000)
    without = predictor.predict(x)
    predictor.model.fit_loss_weights([torch.arange(len(CLASSES)).repeat_interleave(30).repeat(3)])
    whole = predictor.predict(x)
    monkeypatch.setattr(chunks, "CHUNK_FRAMES", 128)
    monkeypatch.setattr(predictor.model, "forward", None)
    assert predictor.predict(x) == whole != without


def test_the_reported_ltam_weights_are_those_that_the_op_uses():
    predictor, x = untrained("dass", {"window": 21}), video(300)
    seen = []
    predictor.model.stage1.attention.register_forward_hook(lambda _, u, y: seen.extend([*u, y]))
    predictor.predict(x)
    taps = torch.tensor(predictor.ltam_weights(x)).float()[None, None]
    filtered = torch.conv1d(seen[0].transpose(0, 1), taps, padding=10).transpose(0, 1)
    torch.testing.assert_close((seen[0] + filtered) / 2, seen[1], rtol=0, atol=1e-4)
    assert untrained("mstcn", {}).ltam_weights(x) is None


def test_gtam_refuses_a_video_past_its_limit():
    predictor = untrained("dass", {"attention": "global"})
    with pytest.raises(DassError, match="200,000 at most"):
        predictor.predict(np.zeros((6, stages.MAX_GTAM_FRAMES + 1), np.float32))


PEAK = """
import re, sys, dass
predictor = dass.load(sys.argv[1], "cpu")
for path in sys.argv[2:]:
    print(len(predictor.predict(path)))
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_a_million_frames_take_little_more_memory_than_a_tenth_of_them(tmp_path):
    run = saved(untrained("dass", {"n_features": 64}, channels=64), tmp_path / "run")
    piece = video(100_000, 64)
    np.save(tmp_path / "short.npy", piece)
    np.save(tmp_path / "long.npy", np.tile(piece, 10))
    command = [sys.executable, "-c", PEAK, run, tmp_path / "short.npy", tmp_path / "long.npy"]
    _, short_kb, frames, long_kb = map(int, subprocess.check_output(command).split())
    # The features alone are 256 MB, and so is each layer's result.
    assert frames == 10**6 and long_kb - short_kb < 100_000


@pytest.mark.parametrize(("name", "subsample"), [("dass", 1), ("mstcn", 3)])
@pytest.mark.parametrize("sizes", [[1], [0, 7, 2, 6], [500]], ids=str)
def test_a_stream_gives_the_offline_output_in_pieces_of_any_size(name, subsample, sizes):
    predictor, x = untrained(name, {"causal": True}, subsample=subsample), video(300)
    stream, parts = predictor.stream(), []
    for size in sizes * (300 // sum(sizes) + 1):
        parts.append(stream.push_probabilities(x[:, stream.frames :][:, :size]))
    np.testing.assert_allclose(np.concatenate(parts, 1), predictor.probabilities(x), atol=1e-5)


def test_a_stream_takes_single_frames_and_outlives_a_bad_one():
    predictor, x = untrained("dass", {"causal": True}), video(60)
    stream = predictor.stream("frames-first")
    labels = stream.push(x.T[:6])
    for bad, cause in ((np.full(6, np.nan), "frame 6 holds NaN"), (x[:, :4], "6 channels")):
        with pytest.raises(DassError, match=cause):
            stream.push(bad)
    labels += [label for frame in torch.tensor(x.T[6:]) for label in stream.push(frame)]
    assert labels == predictor.predict(x)


def test_only_a_model_without_attention_is_causal(dass, config, data, tmp_path):
    with pytest.raises(DassError, match="--causal"):
        untrained("dass", {}).stream()
    for flags, cause in (
        (["--attention", "local"], "whole video"),
        (["--model", "asrf"], "only dass"),
    ):
        dass("train", data, "--out", tmp_path / "run", "--causal", *flags).assert_error(cause)
    train(replace(config, options=config.options | {"causal": True}), tmp_path / "run")
    model = load(tmp_path / "run").model
    assert model.causal and not any(
        isinstance(m, dk.nn.SelfLocalAttention) for m in model.modules()
    )
