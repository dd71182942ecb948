"""`dass_kernels` works where torch is the only other package."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys

sys.modules.update(dict.fromkeys(["dass", "numpy", "triton", "safetensors", "onnx"]))

import torch
from torch import nn

import dass_kernels as dk


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.dilated, self.pointwise = nn.Conv1d(8, 8, 3, padding=1), nn.Conv1d(8, 8, 1)

    def forward(self, x):
        return x + self.pointwise(self.dilated(x).relu())


x, labels = torch.randn(1, 8, 40, requires_grad=True), torch.zeros(1, 40, dtype=torch.int64)
stage, layer = dk.nn.SingleStageTCN(8, 8, 8, 2, causal=True), Layer()
convolutions = [(torch.randn(8, 8, taps), torch.randn(8)) for taps in (3, 1, 1, 1, 1, 1)]
assert dk.accelerate(layer).accelerated
assert dk.explain().backend == "cpu"
for backend in ("cpu", "reference"):
    with dk.backend(backend):
        y = dk.nn.DualDilatedLayer(1, 2, 8)(dk.nn.DilatedConv1d(8, 8)(layer(stage(x))))
        y = dk.attention_residual(dk.window_attention(y, y, dk.ltam(y), 5), convolutions, 4)
        y = dk.barrier_pool(y, torch.rand(1, 1, 40), 5, 1.0)
        (dk.segmentation_loss([y], labels) + dk.span_max_pool(y).sum()).backward()
        assert dk.CausalStream([stage]).push(x[0].T).shape == (40, 8)
assert x.grad.isfinite().all()
"""


def test_the_ops_run_without_numpy_triton_or_dass():
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[2], check=True)
