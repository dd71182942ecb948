"""Prediction: of a whole video, and by a causal model on frames as they arrive."""

import functools
from typing import Any

import numpy as np
import onnxruntime
import torch

from benchmarks.work import CLASSES, FUSED, INPUTS, Work, in_float64
from dass.inference.exporting import convert
from dass.models import build
from dass.runs.record import RunRecord
from dass.training import Predictor, TrainConfig


def untrained(name: str, channels: int = INPUTS, **options: Any) -> Predictor:
    torch.manual_seed(0)
    options["n_stages"] = 4
    record = RunRecord(TrainConfig(""), [str(n) for n in range(CLASSES)], channels, {})
    return Predictor(build(name, channels, CLASSES, **options).eval(), record, {}, 0, 0)


def inference(form: str, frames: int, name: str) -> Work:
    """From features in memory to probabilities. Neither form decodes labels."""
    predictor, x = untrained(name), torch.rand(1, INPUTS, frames)
    document = b"" if form == FUSED else convert(predictor, labels=False).SerializeToString()

    @functools.cache
    def session(threads: int) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(document, options, ["CPUExecutionProvider"])

    @torch.no_grad()
    def run() -> Any:
        if form == FUSED:
            return predictor.model(x).logits.softmax(1).numpy()
        return session(torch.get_num_threads()).run(None, {"features": x.numpy()})[0]

    def check() -> None:
        expected = in_float64(predictor.model)(x.double()).logits.softmax(1).detach()
        np.testing.assert_allclose(run(), expected, atol=1e-4)

    return Work(run, check)


def stream(form: str, size: int) -> Work:
    predictor = untrained("dass", causal=True)
    frames = torch.rand(1000, INPUTS).numpy()
    pieces = np.split(frames, len(frames) // size)
    running = predictor.stream("frames-first")

    def check() -> None:
        streamed = np.concatenate([running.push_probabilities(piece) for piece in pieces], 1)
        np.testing.assert_allclose(streamed, predictor.probabilities(frames), atol=1e-5)

    return Work(lambda: [running.push(piece) for piece in pieces], check)
