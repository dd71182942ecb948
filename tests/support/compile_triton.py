"""Compiles, for a card that need not be there, each Triton kernel that some calls would launch.

    python -m tests.support.compile_triton 80,86 tf32

Cards of one generation get the same PTX from Triton, so it is made for the first and assembled for
each. This prints a line of JSON for each kernel and card. The real launchers choose the
arguments, so each kernel gets the specialisations and alignment hints of a real launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import dass_kernels as dk
from dass.models import build
from tests.support import emulation, tensors
from tests.support.targets import tf32

# The stored dtype, the products' dtype, and whether TF32 is allowed.
PRECISIONS = {
    "float32": (torch.float32, torch.float32, False),
    "tf32": (torch.float32, torch.float32, True),
    "float16": (torch.float16, torch.float16, False),
    "bfloat16": (torch.bfloat16, torch.bfloat16, False),
    "autocast": (torch.float32, torch.bfloat16, False),
}


def model_step(stored, frames=100):
    """Every kernel in the layouts and at the widths of the standard model."""
    model = build("dass", 2048, 19, n_stages=1, n_layers=3, first_dilation=1).to(stored)
    x = torch.zeros(1, 2048, frames, dtype=stored)
    lengths = torch.tensor([frames])
    model.loss(model(x, lengths), torch.zeros(1, frames).long()).backward()
    q = x[:, :32].clone().requires_grad_()
    options = {"blocks": "released", "lengths": lengths, "mask": x}
    dk.window_attention(q, q, q, frames, **options).sum().backward()
    dk.span_max_pool(q[..., :256], lengths=lengths.clamp(max=256)).sum().backward()


def other_tiles(stored):
    """The layer's narrow tile and its wide path, with a mask."""
    for channels in (24, 256):
        x, *parameters = (
            tensor.to(stored).requires_grad_()
            for tensor in (torch.zeros(1, 100, channels).mT, *tensors.layers(2, channels))
        )
        options = {"dropout": 0.5, "training": True, "lengths": torch.tensor([100])}
        options["mask"] = x.detach()
        dk.dilated_stack(x, tensors.in_fours(parameters), [1, 2], **options).backward(x.detach())


def describe(kernel, card):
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
    return {
        "kernel": kernel.name,
        "card": card,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "wgmma": "wgmma" in kernel.asm["ptx"],
        "warps": kernel.metadata.num_warps,
        "triton": triton.__version__,
        "atomics": bool(re.search(r"\b(atom|red)\.", kernel.asm["ptx"])),
    }


def main(capabilities, *precisions):
    cards = [int(card) for card in capabilities.split(",")]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", cards[0], 32),
        )
    )
    launch, kernels = triton.JITFunction.run, {}

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        if kernel.hash not in kernels:
            kernels[kernel.hash] = kernel
            sizes = {key: value for key, value in kwargs.items() if key.isupper()}
            for card in cards:
                print(json.dumps(describe(kernel, card) | {"precision": name, "options": sizes}))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(dk.triton, "why_missing", lambda device: None),
        emulation.unchecked(),
        dk.backend("triton"),
    ):
        for name in precisions or PRECISIONS:
            stored, dtype, allowed = PRECISIONS[name]
            torch.backends.cuda.matmul.allow_tf32 = allowed
            with tf32(allowed), torch.autocast("cpu", dtype, enabled=dtype != stored):
                model_step(stored)
                count = len(kernels)
                for frames in (2, 16, 64, 1000, 1024):
                    model_step(stored, frames)
                assert len(kernels) == count, "a video's length caused a compilation"
                other_tiles(stored)


if __name__ == "__main__":
    main(*sys.argv[1:])
