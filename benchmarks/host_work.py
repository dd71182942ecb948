"""Other people's models, as they are and after `accelerate`, with their own loss and optimiser."""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dass_kernels as dk
from benchmarks import on_gpu
from benchmarks.work import (
    CLASSES,
    CPU,
    FUSED,
    INPUTS,
    Work,
    check_step,
    loss_and_gradient,
    random_video,
)
from testing.hosts import attending, convolutional

SIZES = {"inputs": INPUTS, "classes": CLASSES, "stages": 4, "width": 64, "depth": 10}
HOSTS = {
    "MS-TCN": convolutional.MSTCN,
    "MS-TCN++": convolutional.MSTCN2,
    "ASRF": convolutional.ASRF,
    # The released code slices out each block in Python, and is many times slower than this.
    "ASFormer": functools.partial(attending.ASFormer, cut="unfold"),
    "DASS": functools.partial(attending.DASS, window=151),
}


def arguments(name: str, x: Tensor) -> tuple[Tensor, ...]:
    return (x, x.new_ones(1, CLASSES, x.shape[2])) if name in ("MS-TCN", "ASFormer") else (x,)


def _loss(model: nn.Module, name: str, x: Tensor, labels: Tensor) -> Tensor:
    stages: Any = model(*arguments(name, x))
    losses = []
    if name == "ASRF":
        stages, boundaries = stages if model.training else ([stages[0]], [stages[1]])
        cuts = F.pad(labels.diff() != 0, (1, 0))[:, None].float()
        losses += [0.1 * F.binary_cross_entropy_with_logits(each, cuts) for each in boundaries]
    for logits in stages:
        logs = logits.log_softmax(1)
        jumps = (logs[:, :, 1:] - logs.detach()[:, :, :-1]).square().clamp(max=16)
        losses.append(F.nll_loss(logs, labels) + 0.15 * jumps.mean())
    return torch.stack(losses).sum()


def step(form: str, frames: int, name: str, device: torch.device = CPU) -> Work:
    """Forward, loss, backward and Adam."""
    torch.manual_seed(0)
    model, (x, labels) = HOSTS[name](**SIZES).to(device), random_video(frames, 1, device)
    untouched = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 5e-4, fused=True)
    if form in (FUSED, on_gpu.REPLAY):
        dk.accelerate(model)
    loss = functools.partial(_loss, model, name)
    if form == on_gpu.REPLAY:
        loss = on_gpu.recorded_in_both_modes(loss, model, x, labels)

    def run() -> None:
        optimizer.zero_grad()
        loss(x, labels).backward()
        optimizer.step()

    def check() -> None:
        actual = loss_and_gradient(model.eval(), loss(x, labels))
        expected = loss_and_gradient(untouched, _loss(untouched.eval(), name, x, labels))
        model.train()
        check_step(actual, expected, x)

    return Work(run, check)


def patching(form: str, name: str) -> Work:
    model = HOSTS[name](**SIZES)

    def check() -> None:
        report = dk.accelerate(model)
        report.undo()
        assert len(report.accelerated) >= 40 and not report.refused

    return Work(lambda: dk.accelerate(model).undo(), check)
