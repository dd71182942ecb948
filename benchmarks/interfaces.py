"""Times each feature through the interface that users call, beside a floor or a peer.

    python -m benchmarks.interfaces [WORDS]

With WORDS, only the rows whose titles hold them are timed, and the page stays as it is.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

import dass
import dass_kernels as dk
from benchmarks import docs, summary
from benchmarks.prediction_work import untrained
from benchmarks.work import CLASSES
from dass.data import write_synthetic_data
from dass.data.dataset import DataSet
from dass.data.options import ReadOptions
from dass.data.simulated_lab import write_simulated_lab
from dass.files import write_atomically
from dass.models import build
from dass.models.priors import SegmentPriors
from dass.runs.processes import ProcessGroup
from dass.training import TrainConfig
from dass.training.planning import plan_run
from dass.training.trainer import Trainer
from testing.hosts import convolutional

Run = Callable[[], Any]
PLAIN, REFERENCE = "PyTorch", ("--backend", "reference")
# The keywords of `write_synthetic_data`. An action lasts about 52 frames.
SETS: dict[str, dict[str, int]] = {
    "20 recordings": {},
    "5,000 short recordings": {"videos": 6250, "actions": 2},
    "600,000 frames": {"videos": 2, "actions": 11_540, "channels": 64},
}
_SECONDS_A_ROW, _MOST_ROUNDS = 4, 9


class Pair(NamedTuple):
    title: str
    ours: Run
    against: str
    theirs: Run


class PeakMemory(float):
    """A command's result, in MB."""


def python(*arguments: object) -> Run:
    def run() -> PeakMemory:
        command = [sys.executable, *map(str, arguments)]
        quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        # Linux would start a child's peak at this process's, so the child's own is read.
        child = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **quiet)
        peak = 0.0
        while child.poll() is None:
            with contextlib.suppress(OSError, IndexError):
                status = Path(f"/proc/{child.pid}/status").read_text()
                peak = int(status.split("VmHWM:")[1].split()[0]) / 1024
            time.sleep(0.02)
        assert child.returncode == 0, command
        return PeakMemory(peak)

    return run


def on_reference(run: Run) -> Run:
    def other() -> None:
        with dk.backend("reference"):
            run()

    return other


def commands(folder: Path, wanted: str) -> Iterator[Pair]:
    command = functools.partial(python, "-m", "dass")
    yield Pair("`dass --help`", command("--help"), "Importing NumPy", python("-c", "import numpy"))
    for number, (name, sizes) in enumerate(SETS.items()):
        data, run, out = (folder / f"{kind}{number}" for kind in ("data", "run", "out"))
        if wanted and name not in wanted and wanted not in name:
            continue
        write_synthetic_data(data, **sizes)
        read = (
            f"import numpy, pathlib; [p.read_bytes() for p in pathlib.Path('{data}').glob('*/*')]"
        )
        floor = "Reading the files", python("-c", read)
        train = "train", data, "--epochs", 1, "--device", "cpu", "--overwrite", "--out"
        yield Pair(
            f"`dass train`, one epoch, {name}",
            command(*train, run),
            PLAIN,
            command(*train, out, *REFERENCE),
        )
        for verb, *more in (
            ("eval",),
            ("predict", data / "features", "--out", f"{out}-labels", "--overwrite"),
        ):
            own = verb, run, *more, "--device", "cpu"
            yield Pair(f"`dass {verb}`, {name}", command(*own), PLAIN, command(*own, *REFERENCE))
        yield Pair(f"`dass check`, {name}", command("check", data), *floor)
        yield Pair(f"`dass score`, {name}", command("score", data, run), *floor)
        table = "--out", f"{out}.csv", "--overwrite"
        yield Pair(f"`dass summarize`, {name}", command("summarize", data, *table), *floor)


def lab_commands(folder: Path, wanted: str) -> Iterator[Pair]:
    command = functools.partial(python, "-m", "dass")
    lab, run, out = (folder / name for name in ("lab", "lab run", "lab out"))
    write_simulated_lab(lab)
    train = "train", lab, "--multi-label", "--epochs", 10, "--device", "cpu", "--overwrite", "--out"
    command(*train, run)()
    title = "`dass train --multi-label`, 10 epochs of the tutorial's poses"
    yield Pair(title, command(*train, run), PLAIN, command(*train, out, *REFERENCE))
    inputs = run, lab / "features", "--device", "cpu", "--overwrite", "--out"
    floor = "`dass predict`", command("predict", *inputs, f"{out}-labels", "--format", "csv")
    for verb in ("review", "summarize"):
        yield Pair(f"`dass {verb}` with that run", command(verb, *inputs, f"{out}.csv"), *floor)
    export = command("export", run, "--out", f"{out}.onnx", "--overwrite")
    imports = python("-c", "import torch._dynamo, torch.onnx, onnxscript, onnxruntime")
    yield Pair("`dass export` of that run", export, "Importing its libraries", imports)


def threads(folder: Path, wanted: str) -> Iterator[Pair]:
    write_synthetic_data(data := folder / "long videos", actions=60)

    def train(runs: int, *flags: object) -> None:
        command = [
            sys.executable,
            "-m",
            "dass",
            "train",
            data,
            "--epochs",
            10,
            "--overwrite",
            *flags,
        ]
        commands = [
            [*map(str, command), "--device=cpu", f"--out={folder}/{n}"] for n in range(runs)
        ]
        with ThreadPoolExecutor(runs) as pool:
            list(
                pool.map(
                    functools.partial(subprocess.run, check=True, capture_output=True), commands
                )
            )

    for title, runs in (("One run", 1), ("Two runs at once", 2)):
        ours, single = (functools.partial(train, runs, "--threads", n) for n in (2, 1))
        yield Pair(f"{title} of `dass train`, on two threads", ours, "One thread", single)


def write_ordered_data(root: Path, channels: int, frames: int) -> None:
    """Eight training videos, whose classes separate and keep their order.

    So all of the augmentation runs.
    """
    random = np.random.default_rng(0)
    means, names = random.normal(size=(channels, CLASSES)), [f"v{n}" for n in range(9)]
    labels = np.repeat(np.arange(20) % CLASSES, frames // 20)
    (root / "features").mkdir()
    for name in names:
        features = means[:, labels] + random.normal(size=(channels, frames))
        np.save(root / f"features/{name}.npy", np.ascontiguousarray(features, np.float32))
        write_atomically(root / f"groundTruth/{name}.txt", "".join(f"c{n}\n" for n in labels))
    write_atomically(root / "splits/train.split1.bundle", "\n".join(names[1:]))
    write_atomically(root / "splits/test.split1.bundle", names[0])


def epoch(data: Path, **settings: Any) -> Run:
    plan = plan_run(TrainConfig(str(data), **settings), DataSet(data, ReadOptions()))
    trainer = Trainer(*plan, ProcessGroup(torch.device("cpu")))
    trainer.prepare()
    return lambda: trainer.run_epoch(lambda: None)


def recipes(folder: Path, wanted: str) -> Iterator[Pair]:
    for channels, frames in ((128, 1000), (2048, 6000)):
        size = f"8 videos of {channels} × {frames:,}"
        if not any(wanted in f"{kind}, {size}" for kind in ("Augmented epoch", "bfloat16 epoch")):
            continue
        (data := folder / f"wide{channels}").mkdir()
        write_ordered_data(data, channels, frames)
        default = epoch(data, adapt=False)
        plain = epoch(data, adapt=False, swap=0, warp=0, class_noise=0)
        yield Pair(f"Augmented epoch, {size}", default, "No augmentation", plain)
        rounded = epoch(data, model="mstcn", precision="bfloat16")
        yield Pair(f"bfloat16 epoch, {size}", rounded, "float32", epoch(data, model="mstcn"))


def backward(model: Any, *inputs: Any) -> Run:
    def run() -> None:
        output = model(*inputs)
        sum(own.square().mean() for own in getattr(output, "stages", output)).backward()

    return run


def library(folder: Path, wanted: str) -> Iterator[Pair]:
    random = np.random.default_rng(0)
    x = [random.normal(size=(300, 12)).astype(np.float32) for _ in range(30)]
    y = [np.repeat(random.permutation(5), 60) for _ in x]
    fit = functools.partial(dass.SequenceClassifier(epochs=2, device="cpu").fit, x, y)
    yield Pair("`SequenceClassifier.fit`, 30 × 300 frames", fit, PLAIN, on_reference(fit))
    for name, frames in (("dass", 100), ("dass", 100_000), ("asformer", 2500), ("bcn", 2500)):
        features = random.normal(size=(40, frames)).astype(np.float32)
        predict = functools.partial(untrained(name, 40).predict, features)
        yield Pair(f"`predict`, `{name}`, {frames:,} frames", predict, PLAIN, on_reference(predict))
    for classes, frames in ((19, 6000), (7, 600_000), (200, 20_000)):
        labels = torch.randint(classes, (frames // 100,)).repeat_interleave(100)
        logits, priors = torch.randn(classes, frames), SegmentPriors(classes)
        logits[labels, torch.arange(frames)] += 4
        priors.fit([labels])
        decode = functools.partial(priors.decode, [logits], logits.argmax(0))
        title = f"Decoding with priors, {classes} classes × {frames:,}"
        yield Pair(title, decode, "NumPy", on_reference(decode))
    for name, width, classes, frames in (
        ("mstcn", 48, 200, 777),
        ("mstcn2", 100, 3, 3333),
        ("asformer", 40, 60, 777),
    ):
        run = backward(build(name, 300, classes, n_features=width), torch.randn(1, 300, frames))
        title = f"`build`, `{name}`, width {width}, {classes} classes, {frames:,} frames"
        yield Pair(title, run, PLAIN, on_reference(run))


def drop_ins(folder: Path, wanted: str) -> Iterator[Pair]:
    for width, videos, frames in ((24, 16, 90), (80, 1, 40_000)):
        sizes = {"inputs": 50, "classes": 11, "stages": 2, "width": width, "depth": 7}
        ours, theirs = (convolutional.MSTCN(**sizes) for _ in range(2))
        dk.accelerate(ours)
        inputs = torch.randn(videos, 50, frames), torch.ones(videos, 11, frames)
        title = f"`accelerate`, MS-TCN of width {width}, {videos} × {frames:,} frames"
        yield Pair(title, backward(ours, *inputs), "As it is", backward(theirs, *inputs))
    for width, taps, frames in ((20, 9, 500), (136, 7, 9000)):
        x = torch.randn(1, width, frames, requires_grad=True)
        layer = backward(dk.nn.DilatedConv1d(width, width, taps, 3), x)
        plain = backward(torch.nn.Conv1d(width, width, taps, dilation=3, padding="same"), x)
        title = f"`dk.nn.DilatedConv1d`, width {width}, {taps} taps, {frames:,} frames"
        yield Pair(title, layer, "`nn.Conv1d`", plain)


def videos(folder: Path, wanted: str) -> Iterator[Pair]:
    from dass.video import render, rendering
    from dass.video.clock import Timed
    from dass.video.decoding import open_video

    title, frames, film = "`render` with labels, 300 frames of 720p", 300, folder / "film.mp4"
    if wanted not in title:
        return
    scene = np.random.default_rng(0).integers(255, size=(90, 160, 3), dtype=np.uint8)
    scene = scene.repeat(8, 0).repeat(8, 1)
    panning = (Timed(np.roll(scene, n, 1), n / 30, (n + 1) / 30) for n in range(frames))
    rendering.write_video(film, panning, 30, mock.Mock())

    def copy() -> None:
        pictures = (Timed(own.item(), *own[1:]) for own in open_video(film).frames())
        rendering.write_video(folder / "copy.mp4", pictures, 30, mock.Mock())

    labels = ["wait", "stir"] * (frames // 2)
    ours = functools.partial(render, sorted(labels), film, folder / "out.mp4", overwrite=True)
    yield Pair(title, ours, "Only re-encoding", copy)


def measure(pair: Pair) -> list[str]:
    """The two sides take turns. The first round counts only if it is the only one."""
    rounds: list[list[float]] = []
    while sum(map(sum, rounds)) < _SECONDS_A_ROW and len(rounds) < _MOST_ROUNDS:
        start, result, middle = time.perf_counter(), pair.ours(), time.perf_counter()
        pair.theirs()
        rounds.append([middle - start, time.perf_counter() - middle])
    ours, theirs = np.median(rounds[1:] or rounds, 0)
    peak = f"{result:,.0f}" if isinstance(result, PeakMemory) else ""
    times = summary.duration(ours), peak, pair.against, summary.duration(theirs)
    return [pair.title, *times, summary.times(theirs / ours)]


def main(wanted: str) -> None:
    torch.set_num_threads(1)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for group in (commands, lab_commands, threads, recipes, library, drop_ins, videos):
            for pair in (own for own in group(Path(folder), wanted) if wanted in own.title):
                rows.append(measure(pair))
                print(*rows[-1], sep=" | ", flush=True)
    if not wanted:
        header = ["Work", "Time", "Peak MB", "Beside", "Its time", "Ours is"]
        docs.fill("performance.md", {"interfaces": docs.table(header, rows)})


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
