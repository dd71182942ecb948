"""Times the CPU convolution against torch's, forward and backward on one thread."""

import argparse
import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

import dass_kernels as dk
from benchmarks import docs
from benchmarks.summary import duration, times
from benchmarks.timing import Turns
from benchmarks.work import FUSED, Work, exactly
from dass_kernels import cpu, layout
from testing import tensors
from testing.compare import GOLDEN_GRADIENT, assert_all_close, outputs_and_gradients

FIRST, LAST = "torch, channels first", "torch, channels last"


class Shape(NamedTuple):
    inputs: int
    outputs: int
    taps: int
    dilation: int = 1
    causal: bool = False

    def __str__(self) -> str:
        title = f"{self.inputs} to {self.outputs}, kernel {self.taps}, dilation {self.dilation}"
        return title + ", causal" * self.causal


SHAPES = [
    Shape(24, 24, 5, 8),
    Shape(32, 32, 9, 2),
    Shape(64, 64, 4, 4, causal=True),
    Shape(64, 64, 5, 8),
    Shape(64, 64, 5, 512),
    Shape(128, 128, 5),
    Shape(128, 128, 7, 64),
    Shape(128, 160, 25),
    Shape(150, 150, 5, 4, causal=True),
    Shape(256, 256, 3, 16),
    Shape(256, 256, 7, 4),
    Shape(384, 384, 5),
    Shape(512, 512, 3, 16),
    Shape(2048, 128, 1),
    Shape(2048, 128, 25),
]


def convolution(form: str, shape: Shape, videos: int, frames: int) -> Work:
    torch.manual_seed(0)
    x, grad_y = (
        layout.arrange(torch.randn(videos, channels, frames), form != FIRST)
        for channels in shape[:2]
    )
    inputs = [x, *tensors.convolution(shape.outputs, shape.inputs, shape.taps)]
    leaves = [tensor.requires_grad_() for tensor in inputs]
    ours = functools.partial(dk.dilated_conv1d, dilation=shape.dilation, causal=shape.causal)

    def torchs(x, weight, bias):
        padding = (shape.taps - 1) * shape.dilation // (1 if shape.causal else 2)
        if form == FIRST:
            y = F.conv1d(x, weight, bias, 1, padding, shape.dilation)
        else:  # conv1d would copy its input to channels first
            image, kernel = x.mT[:, None].permute(0, 3, 1, 2), weight[:, :, None]
            y = F.conv2d(image, kernel, bias, 1, (0, padding), (1, shape.dilation)).squeeze(2)
        return y[..., : x.shape[2]] if shape.causal else y

    function = ours if form == FUSED else torchs

    def check() -> None:
        short, grad = [x[:1, :, :150], *leaves[1:]], grad_y[:1, :, :150]
        actual, expected = outputs_and_gradients(function, short, grad), exactly(ours, short, grad)
        assert_all_close(actual, expected, None if form == FUSED else GOLDEN_GRADIENT)

    flops = 3 * 2 * videos * frames * leaves[1].numel()
    return Work(lambda: torch.autograd.grad(function(*leaves), leaves, grad_y), check, flops)


def row(shape: Shape, videos: int, frames: int, rounds: int) -> list[str]:
    works = {form: convolution(form, shape, videos, frames) for form in (FUSED, FIRST, LAST)}
    for work in works.values():
        work.check()
    turns = Turns(works, [1])
    for _ in range(rounds):
        turns.round()
    fused, *baselines = turns.rows("")
    best = min(baselines, key=lambda baseline: baseline.against_fused)
    return [
        str(shape),
        f"{videos} × {frames}",
        duration(fused.seconds),
        duration(best.seconds),
        times(best.against_fused),
        f"{fused.share:.0%}",
        f"{fused.share / best.against_fused:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, nargs="+", default=[1500])
    parser.add_argument("--videos", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--instruction-set", default=cpu.instruction_sets()[0], help="of ours")
    options = parser.parse_args()
    header = ["Convolution", "Frames", "Fused", "Torch", "Fused is", "Share of peak", "Torch's"]
    with cpu.instruction_set(options.instruction_set):
        rows = [
            row(shape, options.videos, frames, options.rounds)
            for shape in SHAPES
            for frames in options.frames
        ]
    print(*docs.table(header, rows), sep="\n")


if __name__ == "__main__":
    main()
