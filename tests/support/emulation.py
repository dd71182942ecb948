"""Runs the GPU kernels' own source on the CPU, and watches their memory accesses."""

import dataclasses
import functools
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pybind11
import torch
from filelock import FileLock

from dass_kernels import cuda
from dass_kernels.gpu import first_use
from tests.support.shared import ROOT

GUARD_BYTES, GUARD_PATTERN = 4096, 0xFF


def build_emulated_cuda(sanitizer=""):
    """csrc/cuda compiled against tests/emulator. The result is kept until a source changes."""
    sources = [ROOT / "csrc/bindings/cuda.cpp", *sorted(ROOT.glob("csrc/cuda/*.cu"))]
    headers = sorted([*ROOT.glob("csrc/cuda/*h"), *ROOT.glob("tests/emulator/*")])
    flags = ["-std=c++17", "-fPIC", "-pthread", "-fno-strict-aliasing", "-fvisibility=hidden"]
    flags += (
        ["-O1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else ["-O2"]
    )
    flags += [f"-I{p}" for p in (ROOT / "tests/emulator", pybind11.get_include())]
    flags += [f"-I{sysconfig.get_path('include')}"]
    digest = hashlib.sha256(
        b"".join([*(p.read_bytes() for p in sources + headers), str(flags).encode()])
    )
    folder = ROOT / "build/emulator" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)

    def compile_one(source):
        output = folder / f"{source.stem}.o"
        subprocess.run(["g++", *flags, "-x", "c++", "-c", source, "-o", output], check=True)
        return output

    with FileLock(folder / "lock"):
        if not (folder / "_cuda.so").exists():
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects = list(pool.map(compile_one, sources))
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


@contextmanager
def _quicker_interpreter():
    """Leaves out work that takes most of its time and changes no result."""
    from triton.runtime import interpreter

    patched = set()
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def patch_once_a_launch(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    # It works out every overflow check, and then ignores them outside debug mode.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
        mock.patch.object(interpreter, "_patch_lang", patch_once_a_launch),
        mock.patch.object(builder, "options", options),
    ):
        yield


def unchecked():
    """Leaves out the first-use check, which would double the time of most emulated tests."""
    return mock.patch.object(first_use, "failure", lambda *_: None)


@contextmanager
def emulate(*backends):
    with ExitStack() as stack:
        if "triton" in backends:
            stack.enter_context(_triton_bounds_checks())
            stack.enter_context(_quicker_interpreter())
        if "cuda" in backends:
            module = _emulated_cuda()
            stack.enter_context(
                mock.patch.multiple(cuda, native=lambda: module, why_missing=lambda device: None)
            )
        # A sanitizer has its own zones around each allocation, and sees reads too.
        if not os.environ.get("DASS_TEST_SANITIZER"):
            stack.enter_context(guard_zones())
        yield
