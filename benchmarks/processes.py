"""Work that is timed as a whole process."""

import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks import machine
from benchmarks.prediction_work import untrained
from benchmarks.summary import Row
from benchmarks.work import FOUR_STAGES, FUSED

_PIECE_FRAMES = 10_000


def training(title: str, data: Path, folder: Path) -> list[Row]:
    """The fused run repeats on one core for as long as the reference one takes on another."""

    def train(backend: str) -> float:
        options = ["--threads", "1", "--backend", backend, "--out", folder / backend, "--overwrite"]
        options += ["--model", "mstcn"]
        options += [f"--option={name}={json.dumps(value)}" for name, value in FOUR_STAGES.items()]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "dass", "train", data, "--device", "cpu", *map(str, options)],
            check=True,
            capture_output=True,
        )
        seconds = time.perf_counter() - start
        losses = json.loads((folder / backend / "results.json").read_text())["losses"]
        assert len(losses) == 50 and losses[-1] < losses[0] / 5
        return seconds

    with ThreadPoolExecutor(1) as thread:
        reference, fused = thread.submit(train, "reference"), []
        while not reference.done():
            fused.append(train("cpu"))
    # The last one had the machine partly to itself.
    seconds = statistics.median(fused[:-1] or fused)
    slow = Row(title, "reference", 1, reference.result(), reference.result() / seconds)
    return [Row(title, FUSED, 1, seconds), slow]


def long_video(name: str, channels: int, frames: int, folder: Path) -> list[Row]:
    """One call of `predict` on a file, and the peak memory of its whole process."""
    path = folder / "video.npy"
    piece = np.random.default_rng(0).random((_PIECE_FRAMES, channels), np.float32)
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (frames, channels)}
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(frames // _PIECE_FRAMES):
            file.write(piece.data)
    call = f"_predict({name!r}, {channels}, {frames}, {str(path)!r})"
    answer = machine.in_a_new_process(f"from benchmarks.processes import _predict; {call}")
    path.unlink()
    threads, seconds, memory = answer.split()
    title = f"`{name}`, {frames:,} frames of {channels} channels"
    return [Row(title, FUSED, int(threads), float(seconds), memory=int(memory))]


def _predict(name: str, channels: int, frames: int, path: str) -> None:
    predictor, start = untrained(name, channels), time.perf_counter()
    assert len(predictor.predict(path)) == frames
    print(torch.get_num_threads(), time.perf_counter() - start, machine.high_water_mark())
