"""Takes each CUDA kernel down each of its paths, in a process that a sanitizer watches."""

import os

import torch

import dass_kernels as dk
from dass.models import build
from dass.runs.optimizers import FlatAdam
from dass.training.batches import Batch
from dass.training.steps import Step
from testing import tensors
from testing.compare import TOLERANCES, assert_all_close
from testing.ops import DROPOUT_OPS, OPS
from testing.targets import Target, tf32

CASES = [
    (33, "contiguous", torch.float32),
    (72, "transposed", torch.bfloat16),
]
# These differ only in how they address memory.
if os.environ["DASS_TEST_SANITIZER"] != "thread":
    CASES += [(64, "transposed", torch.float32), (67, "contiguous", torch.float16)]


def main():
    target = Target("cuda", "emulated")
    torch.manual_seed(0)
    with target.active():
        for op in (op for op in OPS[:2] + DROPOUT_OPS if "attention" not in op.name):

            def call(*inputs, op=op):
                return op.call(*inputs, lengths=torch.tensor([9, 70]))

            for channels, layout, dtype in CASES:
                x, *parameters = (t.to(dtype) for t in op.inputs_for_low_precision(channels))
                inputs = [tensors.arranged(x, layout), *parameters]
                grad_y = tensors.arranged(torch.randn_like(x), layout)
                actual, expected = (
                    run(call, inputs, grad_y) for run in (target.run, target.reference)
                )
                assert_all_close(actual, expected, TOLERANCES[dtype])

        # Every part of a narrow stage, with both kinds of layer, and then Adam.
        for name, options in (("dass", {"first_dilation": 1}), ("mstcn2", {"first_layers": 1})):
            model = build(name, 3, 5, n_stages=2, n_layers=1, n_features=6, **options)
            batch = Batch(torch.randn(2, 3, 17), torch.randint(5, (2, 17)), torch.tensor([3, 17]))
            with tf32(True):
                step = Step(model, FlatAdam([model.parameters()], 1e-3), torch.float32)
                assert step.run(batch).isfinite()

        labels, lengths = torch.randint(5, (2, 130)), torch.tensor([9, 130])
        target.check(
            lambda stages: dk.segmentation_loss(stages, labels, lengths=lengths, cap=1e3),
            [torch.randn(2, 2, 5, 130)],
            torch.ones(()),
        )


if __name__ == "__main__":
    main()
