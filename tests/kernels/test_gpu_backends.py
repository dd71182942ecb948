"""What is particular to the two GPU backends, on a card or emulated."""

import copy
import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import dass_kernels as dk
from dass_kernels import cuda, dispatch, triton
from dass_kernels.gpu.arguments import Precision
from testing import emulation, tensors
from testing.compare import (
    GOLDEN_GRADIENT,
    TF32_TOLERANCE,
    TOLERANCES,
    assert_all_close,
    assert_all_equal,
)
from testing.hosts import attending, convolutional
from testing.ops import DROPOUT_OPS
from testing.shared import ROOT
from testing.targets import GPU_TARGETS, tf32

DEVICE = torch.device(GPU_TARGETS[0].device)


@pytest.fixture(params=GPU_TARGETS, ids=str)
def target(request):
    with request.param.active():
        yield request.param


@pytest.mark.parametrize("channels", [24, 72])
def test_tf32_follows_torchs_switch_in_convolutions_alone(target, op, channels):
    x, *parameters = op.inputs_for_low_precision(channels)
    inputs, grad_y = [x, *parameters], torch.randn_like(x)
    strict = target.check(op.call, inputs, grad_y)
    with tf32(True):
        rounded = target.check(op.call, inputs, grad_y, TF32_TOLERANCE)
    if not parameters:
        assert_all_equal(rounded, strict)
    else:
        with pytest.raises(AssertionError):
            assert_all_close(rounded, strict)


@pytest.mark.parametrize("causal", [False, True])
def test_a_narrow_stack_in_tf32_with_a_mask_and_dropout(target, causal):
    x, *parameters = DROPOUT_OPS[1].inputs_for_low_precision()
    mask, lengths = torch.randint(2, (2, 1, 70)).float(), torch.tensor([70, 9])

    def stack(x, *parameters):
        options = {"dropout": 0.5, "training": True, "causal": causal, "lengths": lengths}
        return dk.dilated_stack(x, tensors.in_fours(parameters), [1, 4, 16], mask=mask, **options)

    with tf32(True):
        target.check(
            stack, [tensors.nan_padded(x, lengths), *parameters], tensors.small_integers(x)
        )


def test_tf32_is_on_by_default_and_either_switch_turns_it_off():
    assert (
        Precision.of(torch.float32, DEVICE).tf32 and not Precision.of(torch.bfloat16, DEVICE).tf32
    )
    with tf32(False):
        assert not Precision.of(torch.float32, DEVICE).tf32
    switch = torch.backends.cudnn.conv
    try:
        switch.fp32_precision = "ieee"
        assert not Precision.of(torch.float32, DEVICE).tf32
    finally:
        torch.backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize("op", DROPOUT_OPS[:2], ids=str)
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_pair_of_dtypes_on_a_wide_padded_batch(target, op, stored, dtype):
    def plain(*inputs):
        return op.call(*inputs, lengths=torch.tensor([70, 9]))

    x, *parameters = op.inputs_for_low_precision(72)
    inputs, grad_y = (
        [tensors.arranged(x.to(stored), "transposed"), *parameters],
        torch.randn_like(x),
    )
    assert_all_close(
        target.run(torch.autocast(target.device, dtype)(plain), inputs, grad_y),
        target.reference(plain, inputs, grad_y),
        max(TOLERANCES[dtype], TOLERANCES[stored]),
    )


@pytest.mark.without_gpu
def test_a_refused_launch_raises(monkeypatch):
    with emulation.emulate("cuda"), dk.backend("cuda"):
        monkeypatch.setattr("dass_kernels.cuda.ltam.queue", lambda x: (7, 0, None))
        with pytest.raises(RuntimeError, match="CUDA failed to select the device: invalid device"):
            dk.ltam(torch.randn(1, 2, 9))


@pytest.mark.parametrize(
    ("without_cuda", "without_triton", "expected"),
    [(None, None, "cuda"), ("nvcc choked", None, "triton"), ("nvcc choked", "gone", "reference")],
)
def test_the_choice_on_a_gpu(monkeypatch, without_cuda, without_triton, expected):
    monkeypatch.setattr(cuda, "why_missing", lambda device: without_cuda)
    monkeypatch.setattr(triton, "why_missing", lambda device: without_triton)
    monkeypatch.setattr(dispatch, "_warned", set())
    x = SimpleNamespace(device=torch.device("cuda", 0), dtype=torch.float32, is_cuda=True)
    with (
        pytest.warns(dk.SlowBackendWarning, match="nvcc choked") if without_cuda else nullcontext()
    ):
        assert dispatch.select(x) == expected


def test_the_cuda_backend_refuses_cpu_tensors():
    with dk.backend("cuda"), pytest.raises(dk.BackendError, match="tensors on cpu"):
        dk.ltam(torch.randn(1, 2, 9))


@pytest.mark.long
@pytest.mark.without_gpu
@pytest.mark.parametrize(
    ("sanitizer", "library"), [("address,undefined", "asan"), ("thread", "tsan")]
)
def test_the_cuda_source_under_a_sanitizer(sanitizer, library):
    emulation.build_emulated_cuda(sanitizer)
    preload = [
        subprocess.check_output(["g++", f"-print-file-name=lib{name}.so"], text=True).strip()
        for name in (library, "stdc++")
    ]
    variables = {
        "DASS_TEST_SANITIZER": sanitizer,
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1",
        "OMP_NUM_THREADS": "1",
    }
    # ThreadSanitizer cannot map its memory under some kernels' address randomisation.
    command = ["setarch", "-R", sys.executable, "-m", "testing.sanitized_run"]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-6000:]


def test_an_accelerated_host_keeps_its_results(target):
    make = attending.ASFormer if target.backend == "triton" else convolutional.MSTCN
    model = make(stages=1, depth=2).to(target.device).eval()
    original = copy.deepcopy(model)
    assert len(dk.accelerate(model).accelerated) == 2
    (mask,) = target.place(torch.randint(2, (1, 4, 70)).float())
    x, grad_y = torch.randn(1, 5, 70), torch.randn(1, 1, 4, 70)
    results = [target.run(lambda x, m=m: m(x, mask), [x], grad_y) for m in (model, original)]
    assert_all_close(*results, GOLDEN_GRADIENT)
    assert not torch.equal(results[0][0], results[1][0]), "the host's own code ran"
