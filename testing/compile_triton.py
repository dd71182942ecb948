"""Compiles, for a card that need not be there, each Triton kernel that some calls would launch.

    python -m testing.compile_triton 80,86 tf32

Cards of one generation get the same PTX from Triton, so it is made for the first and assembled for
each. This prints a line of JSON for each kernel and card. The real launchers choose the
arguments, so each kernel gets the specialisations and alignment hints of a real launch.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

import dass_kernels as dk
from dass.models import asformer, build
from dass_kernels.ops.frame_smoothing import frame_smoothing
from dass_kernels.reference.attention_residual import convolution_shapes
from dass_kernels.triton.repeated import Repeated
from testing import emulation, tensors
from testing.targets import tf32

# The tile rule shows in the PTX, and assembling takes half the time.
WITHOUT_ASSEMBLING = bool(os.environ.get("DASS_TEST_PTX_ONLY"))
# The stored dtype, the products' dtype, and whether TF32 is allowed.
PRECISIONS = {
    "float32": (torch.float32, torch.float32, False),
    "tf32": (torch.float32, torch.float32, True),
    "float16": (torch.float16, torch.float16, False),
    "bfloat16": (torch.bfloat16, torch.bfloat16, False),
    "autocast": (torch.float32, torch.bfloat16, False),
}


def model_steps(stored, frames):
    """Every kernel in the layouts and at the widths of the standard models."""
    x = torch.zeros(1, 2048, frames, dtype=stored)
    lengths, labels = torch.tensor([frames]), torch.zeros(1, frames).long()
    # The mask only adds code to ASFormer's layers, so half precision compiles that form instead.
    layers = partial(asformer.attention_layers, mask=None if stored == torch.float32 else x)
    for model, own in (
        (build("dass", 2048, 19, n_stages=1, n_layers=2, first_dilation=1), x),
        (build("asformer", 64, 19, n_stages=1, n_layers=4), x[:, :64].mT.contiguous().mT),
    ):
        with mock.patch.object(asformer, "attention_layers", layers):
            model.loss(model.to(stored)(own, lengths), labels).backward()
    q = x[:, :32].clone().requires_grad_()
    options = {"blocks": "released", "lengths": lengths, "mask": x}
    dk.window_attention(q, q, q, frames // 2 * 2, **options).sum().backward()
    options = {"lengths": lengths, "mask": x > 0, "dropout": 0.2, "training": True}
    for window in (5, None):
        dk.window_attention(q, q, q, window, dilation=8, **options).sum().backward()
    dk.span_max_pool(q[..., :256], lengths=lengths.clamp(max=256)).sum().backward()


def wide_layers(stored):
    x, *parameters = (
        tensor.to(stored).requires_grad_()
        for tensor in (torch.zeros(1, 100, 256).mT, *tensors.layers(2, 256))
    )
    options = {"dropout": 0.5, "training": True, "lengths": torch.tensor([100]), "mask": x.detach()}
    dk.dilated_stack(x, tensors.in_fours(parameters), [1, 2], **options).backward(x.detach())


def other_forms(stored):
    """The layers with their longest activation, and ASRF's smoothing."""
    x, lengths = torch.zeros(1, 100, 64, dtype=stored, requires_grad=True).mT, torch.tensor([100])
    options = {"dropout": 0.5, "training": True, "lengths": lengths, "mask": x.detach()}
    layers = tensors.in_fours([tensor.to(stored) for tensor in tensors.layers(2, 64)])
    y = dk.dilated_stack(x, layers, [1, 2], activation="gelu", **options)
    shapes = convolution_shapes(64, 32, 32)
    layer = [[tensor.to(stored) for tensor in tensors.convolution(*shape)] for shape in shapes]
    y = asformer.attention_layers(y, [layer] * 4, [1, 2, 4, 8], activation="gelu", **options)
    frame_smoothing([y], torch.zeros(1, 2048, 100), lengths, 1.0, 16.0, 1.0).backward()


def blocks(stored):
    """The tails that hold the most in registers, with each kind of norm."""
    x, residual = (torch.zeros(1, 100, n, dtype=stored).mT.requires_grad_() for n in (256, 128))
    options = {"activation": "glu", "dropout": 0.5, "training": True, "residual": residual}
    for norm in (torch.nn.BatchNorm1d(256), torch.nn.LayerNorm(256)):
        y = dk.conv_block(x, norm=norm, post="gelu", lengths=torch.tensor([100]), **options)
        y.backward(y.detach())


def describe_code(kernel, card):
    return {
        "kernel": kernel.name,
        "card": card,
        "triton": triton.__version__,
        "warps": kernel.metadata.num_warps,
        "wgmma": "wgmma" in kernel.asm["ptx"],
        "shared": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "atomics": bool(re.search(r"\b(atom|red)\.", kernel.asm["ptx"])),
    }


def describe(kernel, card):
    if WITHOUT_ASSEMBLING:
        return describe_code(kernel, card)
    tools = triton.knobs.nvidia
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        if card == kernel.metadata.target.arch:
            cubin.write_bytes(kernel.asm["cubin"])
        else:
            ptx.write_text(kernel.asm["ptx"])
            subprocess.run([tools.ptxas.path, f"-arch=sm_{card}", ptx, "-o", cubin], check=True)
        command = [tools.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.check_output(command, text=True)
    return describe_code(kernel, card) | {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


@contextmanager
def checked_repeats():
    """Each repeated launch must give the launcher what an ordinary launch gives it."""
    launches, direct, repeat = [], set(), Repeated.__call__

    def record(kernel, x, y, z, stream, function, packed, metadata, enter, leave, *arguments):
        values = [u.data_ptr() if torch.is_tensor(u) else u for u in arguments]
        launches[:] = [*launches[-1:], (kernel.hash, x, y, z, stream, values)]
        if not any(map(torch.is_tensor, arguments)):
            direct.add(kernel.name)

    def both_ways(self, *numbers):
        launches.clear()
        repeat(self, *numbers)
        self.kernel[self.grid](*numbers, *self.shared, **self.options)
        repeated, ordinary = launches
        assert repeated == ordinary, (self.kernel, repeated, ordinary)

    with emulation.triton_launcher(record), mock.patch.object(Repeated, "__call__", both_ways):
        yield
    assert len(direct) == 8, direct


def main(capabilities, *precisions):
    cards = [int(card) for card in capabilities.split(",")]
    triton.runtime.driver.set_active(emulation.triton_driver(cards[0]))
    if WITHOUT_ASSEMBLING:
        CUDABackend.make_cubin = lambda *_: b""
    launch, kernels = triton.JITFunction.run, {}

    def describe_new(self, *args, **kwargs):
        kernel = launch(self, *args, **kwargs)
        if kernel.hash not in kernels:
            kernels[kernel.hash] = kernel
            sizes = {key: value for key, value in kwargs.items() if key.isupper()}
            for card in cards:
                print(
                    json.dumps(
                        describe(kernel, card)
                        | {"precision": name, "options": sizes, "has_input": args[0] is not None}
                    )
                )
        return kernel

    with (
        mock.patch.object(triton.JITFunction, "run", describe_new),
        checked_repeats(),
        mock.patch.object(dk.triton, "why_missing", lambda device: None),
        emulation.unchecked(),
        dk.backend("triton"),
    ):
        for name in precisions or PRECISIONS:
            stored, dtype, allowed = PRECISIONS[name]
            torch.backends.cuda.matmul.allow_tf32 = allowed
            with tf32(allowed), torch.autocast("cpu", dtype, enabled=dtype != stored):
                if os.environ.get("DASS_TEST_OTHER_FORMS"):
                    other_forms(stored)
                    continue
                # A channels-first 1×1 has two kernels, which the first-use check compiles together.
                model_steps(stored, 100)
                model_steps(stored, 101)
                count = len(kernels)
                for frames in (2, 16, 1024):
                    model_steps(stored, frames)
                assert len(kernels) == count, "a video's length caused a compilation"
                wide_layers(stored)
                # A tail has no products, so it compiles alike in every precision.
                if stored != torch.float32:
                    blocks(stored)


if __name__ == "__main__":
    main(*sys.argv[1:])
