"""Runs the GPU kernels' own source on the CPU, and watches their memory accesses."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pybind11
import torch
from filelock import FileLock

from dass_kernels import cuda, dispatch
from dass_kernels.gpu import first_use, hardware
from testing.shared import ROOT

GUARD_BYTES, GUARD_PATTERN = 4096, 0xFF


def build_emulated_cuda(sanitizer=""):
    """csrc/cuda compiled against testing/emulator. The result is kept until a source changes."""
    bindings = ROOT / "csrc/bindings/cuda.cpp"
    sources = [bindings, ROOT / "testing/emulator/instructions.cpp"]
    sources += sorted(ROOT.glob("csrc/cuda/*.cu"))
    headers = sorted([*ROOT.glob("csrc/cuda/*h"), *ROOT.glob("testing/emulator/*")])
    flags = ["-std=c++17", "-fPIC", "-pthread", "-fno-strict-aliasing", "-fvisibility=hidden"]
    flags += (
        ["-O1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else ["-O2"]
    )
    flags += [f"-I{p}" for p in (ROOT / "testing/emulator", pybind11.get_include())]
    flags += [f"-I{sysconfig.get_path('include')}"]
    digest = hashlib.sha256(
        b"".join([*(p.read_bytes() for p in sources + headers), str(flags).encode()])
    )
    folder = ROOT / "build/emulator" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    header = folder / "precompiled.h"

    def compile_one(source):
        output = folder / f"{source.stem}.o"
        own = ["-include", header]
        if source == bindings:
            # Optimising pybind11 is slow, and only the benchmarks of the host's time need it.
            own = ["-O0"] if sanitizer else []
        subprocess.run(["g++", *flags, *own, "-x", "c++", "-c", source, "-o", output], check=True)
        return output

    with FileLock(folder / "lock"):
        if not (folder / "_cuda.so").exists():
            header.write_text("#include <cuda_runtime.h>\n")
            subprocess.run(["g++", *flags, "-x", "c++-header", header], check=True)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects = list(pool.map(compile_one, sources))
            header.with_suffix(".h.gch").unlink()
            subprocess.run(
                ["g++", *flags, "-shared", *objects, "-o", folder / "_cuda.so"], check=True
            )
    return folder / "_cuda.so"


@functools.cache
def _emulated_cuda():
    path = build_emulated_cuda(os.environ.get("DASS_TEST_SANITIZER", ""))
    spec = importlib.util.spec_from_file_location("emulated._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def guard_zones():
    """Each buffer that a launcher allocates starts as NaN, between two zones that must stay so."""
    buffers = []

    def new_empty_strided(self, shape, strides, dtype=None):
        dtype = dtype or self.dtype
        if type(self) is not torch.Tensor:
            return torch._C.TensorBase.new_empty_strided(self, shape, strides, dtype=dtype)
        size = int(np.prod(shape)) * dtype.itemsize
        buffers.append(torch.full((size + 2 * GUARD_BYTES,), GUARD_PATTERN, dtype=torch.uint8))
        inner = buffers[-1].untyped_storage()[GUARD_BYTES : GUARD_BYTES + size]
        return torch.empty(0, dtype=dtype).set_(inner, 0, shape, strides)

    def new_empty(self, shape, dtype=None, **others):
        if others or type(self) is not torch.Tensor:
            return torch._C.TensorBase.new_empty(self, shape, dtype=dtype, **others)
        like = torch.empty(shape, device="meta")
        return new_empty_strided(self, like.shape, like.stride(), dtype)

    with mock.patch.multiple(
        torch.Tensor, new_empty=new_empty, new_empty_strided=new_empty_strided
    ):
        yield
    for buffer in buffers:
        zones = torch.cat([buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]])
        assert (zones == GUARD_PATTERN).all(), "a kernel wrote outside its buffer"


@contextmanager
def _triton_bounds_checks():
    """The interpreter follows any pointer. This holds each load and store to one argument."""
    from triton.runtime import interpreter

    extents = []
    launch = interpreter.GridExecutor.__call__

    def checked_launch(self, *args, **kwargs):
        storages = [a.untyped_storage() for a in (*args, *kwargs.values()) if torch.is_tensor(a)]
        extents[:] = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        return launch(self, *args, **kwargs)

    def checked(access, mask_position):
        def call(self, pointers, *args, **kwargs):
            used = pointers.data[
                np.broadcast_to(args[mask_position].data, pointers.data.shape) != 0
            ]
            if used.size:
                low, high = used.min(), used.max()
                assert any(start <= low and high < end for start, end in extents), "out of bounds"
            return access(self, pointers, *args, **kwargs)

        return call

    builder = interpreter.InterpreterBuilder
    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", checked_launch),
        mock.patch.object(builder, "create_masked_load", checked(builder.create_masked_load, 0)),
        mock.patch.object(builder, "create_masked_store", checked(builder.create_masked_store, 1)),
        # NumPy warns where a GPU just gives inf or NaN, or wraps an integer.
        np.errstate(all="ignore"),
    ):
        yield


def _bfloat16_rounded_to_nearest():
    """The interpreter cuts a float32 down to bfloat16, where a GPU rounds it."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounded(values, source, target, mode):
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.astype(np.uint32) << 16
        if (source, target) != (tl.float32, tl.bfloat16):
            return convert(values, source, target, mode)
        return torch.tensor(np.array(values)).bfloat16().view(torch.uint16).numpy()

    return mock.patch.object(interpreter, "_convert_float", rounded)


class _State(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("launches", "overlapped", "skips_kernels")]


def cuda_state():
    """The emulator's counts of launches, and its switch that makes them do nothing."""
    return _State.in_dll(ctypes.CDLL(_emulated_cuda().__file__), "emulator_state")


@contextmanager
def card(name):
    """In place of the H100. testing/emulator/cuda_runtime.h describes them."""
    index, capability = {"RTX 3090": (1, 86), "T4": (2, 75)}[name]
    with (
        mock.patch.object(cuda, "index_of", lambda device: index),
        mock.patch.object(hardware, "capability", lambda device: capability),
        no_choices(),
    ):
        yield


@contextmanager
def unchecked():
    """Every first-use check passes unrun, since it would double the time of most emulated tests."""
    with mock.patch.multiple(first_use, _find_fault=lambda *_: None, _verdicts={}), no_choices():
        yield


def no_choices():
    """Dispatch remembers its choices, which a test's stand-ins would outdate."""
    return mock.patch.object(dispatch, "_chosen", {})


def dispatched_as_on_a_gpu():
    return mock.patch.dict(dispatch._PREFERRED, cpu=dispatch._PREFERRED["cuda"])


@contextmanager
def _cuda_backend_on_the_cpu():
    module = _emulated_cuda()
    cuda._card.cache_clear()
    try:
        with mock.patch.multiple(cuda, native=lambda: module, why_missing=lambda device: None):
            yield
    finally:
        cuda._card.cache_clear()


def triton_driver(capability):
    """Lets Triton compile for a card that is not there."""
    from triton.backends.compiler import GPUTarget

    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )


def triton_launcher(launch):
    """Calls `launch(kernel, *arguments)` in place of the launcher that Triton builds for a card."""
    from triton.compiler import CompiledKernel

    return mock.patch.multiple(CompiledKernel, _init_handles=lambda kernel: None, run=launch)


@contextmanager
def stubbed_launches():
    """Ops on CPU tensors do all their host's work for a GPU, and no kernel runs.

    Yields the count of each Triton kernel. Outside its interpreter, Triton still compiles them.
    """
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    counts, state = Counter(), cuda_state()

    def count(kernel, *args, **kwargs):
        counts[kernel.__name__ if isinstance(kernel, InterpretedFunction) else kernel.name] += 1

    state.skips_kernels = True
    try:
        with (
            _cuda_backend_on_the_cpu(),
            dispatched_as_on_a_gpu(),
            unchecked(),
            mock.patch("dass_kernels.triton.why_missing", lambda device: None),
            mock.patch.object(triton.runtime.driver, "_active", triton_driver(90)),
            triton_launcher(count),
            mock.patch.object(InterpretedFunction, "run", count),
        ):
            yield counts
    finally:
        state.skips_kernels = False


@contextmanager
def emulate(*backends):
    with ExitStack() as stack:
        stack.enter_context(no_choices())
        if "triton" in backends:
            from testing.quick_interpreter import quicker_interpreter

            stack.enter_context(_triton_bounds_checks())
            stack.enter_context(quicker_interpreter())
            stack.enter_context(_bfloat16_rounded_to_nearest())
        if "cuda" in backends:
            stack.enter_context(_cuda_backend_on_the_cpu())
        # A sanitizer has its own zones around each allocation, and sees reads too.
        if not os.environ.get("DASS_TEST_SANITIZER"):
            stack.enter_context(guard_zones())
        yield
