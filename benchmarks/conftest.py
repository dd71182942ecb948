import cpuinfo
import pytest
import torch

from benchmarks import machine, summary, work
from dass_kernels import cpu

ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="time the benchmarks")
    parser.addoption("--instruction-set", help="avx512, avx2 or portable; by default the fastest")


def pytest_configure(config):
    config.stash[ROWS] = []
    if name := config.getoption("--instruction-set"):
        cpu.native.set_instruction_set(name)


@pytest.fixture(
    scope="session", params=sorted({1, torch.get_num_threads()}), ids="{}-threads".format
)
def threads(request):
    torch.set_num_threads(request.param)
    return request.param


@pytest.fixture
def measure(request, benchmark, threads):
    """Checks the result of `maker(form, *arguments)`, then times it."""
    if not request.config.getoption("--benchmark"):
        pytest.skip("pass --benchmark")

    def run(title, maker, form, *arguments, memory=False, once=False):
        torch.compiler.reset()
        piece = maker(form, *arguments)
        piece.check()
        if not once:
            piece.run()
        peak_flops = machine.fma_peak()
        benchmark.group = f"{title}, {threads} threads"
        if once:
            benchmark.pedantic(piece.run)
        else:
            benchmark(piece.run)
        measured = memory and threads == 1 and form != work.COMPILED
        row = summary.Row(
            title,
            threads,
            form,
            benchmark.stats["median"],
            piece.flops,
            peak_flops,
            machine.peak_memory(maker, form, *arguments) if measured else None,
        )
        benchmark.extra_info.update(vars(row), torch=torch.__version__)
        request.config.stash[ROWS].append(row)

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash[ROWS]:
        terminalreporter.section("fused against plain PyTorch: medians, forward and backward")
        terminalreporter.line(
            f"{cpuinfo.get_cpu_info().get('brand_raw')}, {cpu.native.instruction_set()}, "
            f"torch {torch.__version__}, float32"
        )
        for threads, peak in summary.peaks(rows).items():
            terminalreporter.line(f"FMA peak on {threads} thread(s): {peak / 1e9:.0f} GFLOP/s")
        terminalreporter.line("\n".join(summary.table(rows)))
