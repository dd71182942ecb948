"""What the machine can do, and how much memory a piece of work takes on it."""

import ctypes
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.work import Work
from dass_kernels import cpu

Maker = Callable[..., Work]


def fma_peak() -> float:
    """The best FLOP/s of three short bursts of multiply-adds, on torch's current threads."""
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        flops = cpu.native.fma_loop(500_000, torch.get_num_threads())
        rates.append(flops / (time.perf_counter() - start))
    return max(rates)


def peak_memory(make: Maker, form: str, size: int | tuple[int, ...], *rest: object) -> int | None:
    """Bytes by which two runs raise a fresh process's resident memory. Linux only.

    This counts what the C++ kernels allocate, which torch's profiler would miss.
    """
    if sys.platform != "linux":
        return None
    call = f"_measure({make.__name__}, {form!r}, {size!r}, *{rest!r})"
    script = f"from {make.__module__} import {make.__name__}; "
    script += f"from benchmarks.machine import _measure; print({call})"
    return int(in_a_new_process(script))


def in_a_new_process(script: str) -> str:
    root = Path(__file__).resolve().parents[1]
    return subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)


def _measure(make: Maker, form: str, size: int | tuple[int, ...], *rest: object) -> int:
    # A short video first, to page in the libraries' code.
    make(form, min(200, size // 4) if isinstance(size, int) else (200,), *rest).run()
    run = make(form, size, *rest).run
    cpu.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = high_water_mark()
    run()
    run()
    return high_water_mark() - before


def high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
