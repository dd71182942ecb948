"""A causal model on frames as they arrive."""

import numpy as np
import torch

from benchmarks.work import CLASSES, INPUTS, Work
from dass.models import build
from dass.training import Predictor, TrainConfig
from dass.training.run_folder import RunRecord


def stream(form: str, size: int) -> Work:
    torch.manual_seed(0)
    record = RunRecord(TrainConfig(""), [str(n) for n in range(CLASSES)], INPUTS, {})
    predictor = Predictor(build("dass", INPUTS, CLASSES, causal=True), record, {}, 0, 0)
    frames = torch.rand(1000, INPUTS).numpy()
    pieces = np.split(frames, len(frames) // size)
    running = predictor.stream("frames-first")

    def check() -> None:
        streamed = np.concatenate([running.push_probabilities(piece) for piece in pieces], 1)
        np.testing.assert_allclose(streamed, predictor.probabilities(frames), atol=1e-5)

    return Work(lambda: [running.push(piece) for piece in pieces], check)
