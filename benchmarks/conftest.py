import dataclasses
import os
import time
from pathlib import Path

import pytest
import torch

from benchmarks import machine, on_gpu, summary, work
from benchmarks.timing import Turns
from dass_kernels import cpu
from testing.targets import default_gpu_dispatch

TABLES = pytest.StashKey[dict]()
ALL_THREADS = sorted({1, torch.get_num_threads()})
REHEARSED_FRAMES = 20


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="time the benchmarks")
    parser.addoption("--instruction-set", help="avx512, avx2 or portable; by default the fastest")
    parser.addoption("--table", type=Path, help="write the tables there after each benchmark")
    parser.addoption(
        "--rehearse",
        action="store_true",
        help="run the GPU's benchmarks small, on emulated kernels",
    )


def pytest_configure(config):
    config.stash[TABLES] = {}
    # Its own table would hold the times of whole rounds.
    config.option.benchmark_quiet = True
    if name := config.getoption("--instruction-set"):
        cpu.native.set_instruction_set(name)
    if config.getoption("--rehearse"):
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_generate_tests(metafunc):
    """A benchmark marked `gpu` runs on the CPU too, unless it says `only=True`."""
    mark = metafunc.definition.get_closest_marker("gpu")
    if mark is not None:
        has_gpu = torch.cuda.is_available() or metafunc.config.getoption("--rehearse")
        gpu = pytest.param("gpu", marks=pytest.mark.skipif(not has_gpu, reason="needs a GPU"))
        metafunc.parametrize(
            "place", [gpu] if mark.kwargs.get("only") else ["cpu", gpu], indirect=True
        )


@pytest.fixture
def place(request):
    return getattr(request, "param", "cpu")


@pytest.fixture
def sized(request, place):
    """Makes a size small in a rehearsal."""
    rehearses = place == "gpu" and request.config.getoption("--rehearse")
    return lambda size, most=REHEARSED_FRAMES: min(size, most) if rehearses else size


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(torch=torch.__version__, instruction_set=cpu.native.instruction_set())
    if torch.cuda.is_available():
        machine_info["gpu"] = torch.cuda.get_device_name()


@pytest.fixture
def report(request, benchmark, place):
    if not request.config.getoption("--benchmark"):
        pytest.skip("pass --benchmark")

    def add(rows):
        benchmark.extra_info["rows"] = [dataclasses.asdict(row) for row in rows]
        topic = summary.topic(request.node.name)
        request.config.stash[TABLES].setdefault((topic, place), []).extend(rows)
        if path := request.config.getoption("--table"):
            tables = (f"## {title}\n\n{text}\n" for title, text in _tables(request.config))
            path.write_text("\n".join(tables), encoding="utf-8")

    return add


@pytest.fixture
def measure(benchmark, report, place):
    """Checks the result of `maker(form, *arguments)` for each form, then times them in turns."""

    def run(
        title,
        maker,
        forms,
        *arguments,
        threads=ALL_THREADS,
        memory=False,
        seconds=3,
        least=5,
        backends=on_gpu.BACKENDS,
        graphs=True,
    ):
        torch.compiler.reset()
        torch.set_num_threads(1)
        if place == "cpu":
            works = {form: maker(form, *arguments) for form in (work.FUSED, *forms)}
            for piece in works.values():
                piece.check()
            rows = in_turns(title, works, threads, seconds, least)
        else:
            with default_gpu_dispatch(checked=True) as device:

                def make(form):
                    return maker(form, *arguments, device=torch.device(device))

                works = on_gpu.forms(make, forms, backends, graphs)
                rows = in_turns(title, works, [0], 0, 5 if device == "cuda" else 1)
        for row in rows:
            if memory and row.threads == 1 and row.form != work.COMPILED:
                row.memory = machine.peak_memory(maker, row.form, *arguments)
        report(rows)

    def in_turns(title, works, threads, seconds, least):
        turns, start = Turns(works, threads), time.perf_counter()
        turns.round()
        rounds = max(least, int(seconds / (time.perf_counter() - start)))
        turns.forget()
        benchmark.pedantic(turns.round, rounds=rounds)
        return turns.rows(title)

    return run


def _tables(config):
    gpu = "a rehearsal on the CPU, and no GPU's figures"
    if torch.cuda.is_available():
        gpu = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, TF32 convolutions"
    for (topic, place), rows in config.stash[TABLES].items():
        where = gpu if place == "gpu" else f"float32, {cpu.native.instruction_set()}"
        yield f"{topic}: {where}, medians", "\n".join(summary.table(rows))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    for title, text in _tables(config):
        terminalreporter.section(title)
        terminalreporter.line(text)
