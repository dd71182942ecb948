import dataclasses
import time

import pytest
import torch

from benchmarks import machine, summary, work
from benchmarks.timing import Turns
from dass_kernels import cpu

TABLES = pytest.StashKey[dict]()
ALL_THREADS = sorted({1, torch.get_num_threads()})


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="time the benchmarks")
    parser.addoption("--instruction-set", help="avx512, avx2 or portable; by default the fastest")


def pytest_configure(config):
    config.stash[TABLES] = {}
    # Its own table would hold the times of whole rounds.
    config.option.benchmark_quiet = True
    if name := config.getoption("--instruction-set"):
        cpu.native.set_instruction_set(name)


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(torch=torch.__version__, instruction_set=cpu.native.instruction_set())


@pytest.fixture
def report(request, benchmark):
    if not request.config.getoption("--benchmark"):
        pytest.skip("pass --benchmark")

    def add(rows):
        benchmark.extra_info["rows"] = [dataclasses.asdict(row) for row in rows]
        request.config.stash[TABLES].setdefault(summary.topic(request.node.name), []).extend(rows)

    return add


@pytest.fixture
def measure(benchmark, report):
    """Checks the result of `maker(form, *arguments)` for each form, then times them in turns."""

    def run(title, maker, forms, *arguments, threads=ALL_THREADS, memory=False, seconds=3, least=5):
        torch.compiler.reset()
        torch.set_num_threads(1)
        works = {form: maker(form, *arguments) for form in (work.FUSED, *forms)}
        for piece in works.values():
            piece.check()
        turns, start = Turns(works, threads), time.perf_counter()
        turns.round()
        rounds = max(least, int(seconds / (time.perf_counter() - start)))
        turns.forget()
        benchmark.pedantic(turns.round, rounds=rounds)
        rows = turns.rows(title)
        for row in rows:
            if memory and row.threads == 1 and row.form != work.COMPILED:
                row.memory = machine.peak_memory(maker, row.form, *arguments)
        report(rows)

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    for topic, rows in config.stash[TABLES].items():
        terminalreporter.section(f"{topic}: float32, {cpu.native.instruction_set()}, medians")
        terminalreporter.line("\n".join(summary.table(rows)))
