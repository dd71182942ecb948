"""A training step of each form of network, before and after `accelerate`, on one core.

    python -m benchmarks.forms [NAME ...]

Without names, it rewrites the table in docs/accelerate.md.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import dass_kernels as dk
from benchmarks import docs, machine
from benchmarks.work import CLASSES
from testing.compare import assert_close
from testing.hosts import convolutional, generic, long_range

LENGTHS, _ROUNDS, _LEAST_SECONDS = (1500, 6000), 3, 1.0
_GRADIENT_TOLERANCE = 5e-3


class Form(NamedTuple):
    layer: str
    make: Callable[..., nn.Module]
    # The number of input channels. A wide input would hide the layers behind its projection.
    inputs: int = 64
    mask: torch.dtype | None = None


def _tcn(block: Any, width: int, depth: int, **options: Any) -> Callable[..., nn.Module]:
    return functools.partial(generic.TCN, block, width=width, depth=depth, **options)


def _stage(layer: Any, width: int, **options: Any) -> Callable[..., nn.Module]:
    return functools.partial(convolutional.Stage, layer, width=width, depth=10, **options)


def _dual(width: int) -> Callable[..., nn.Module]:
    return functools.partial(convolutional.DualStage, width=width, depth=10, skips_last=True)


def _published(host: Any) -> Callable[..., nn.Module]:
    return functools.partial(host, **long_range.PUBLISHED_SIZES[host])


FORMS = {
    "locuslab's TCN": Form(
        "2 × 5 taps, weight norm, width 150", _tcn(generic.ChompedBlock, 150, 4)
    ),
    "pytorch-tcn": Form("2 × 4 taps, weight norm, width 64", _tcn(generic.OptionsBlock, 64, 8)),
    "pytorch-tcn, batch norm": Form(
        "The same with batch norm", _tcn(generic.OptionsBlock, 64, 8, norm="batch", causal=False)
    ),
    "pytorch-tcn, gated": Form(
        "The same with layer norm, a gate, GELU and replicated padding",
        _tcn(
            generic.OptionsBlock,
            64,
            8,
            norm="layer",
            gated=True,
            activation=nn.GELU,
            mode="replicate",
        ),
    ),
    "daart": Form("2 × 9 taps, channel dropout, width 32", _tcn(generic.LeakyBlock, 32, 4)),
    "C2F-TCN": Form(
        "2 × 5 taps, batch norm, widths 128–384",
        functools.partial(
            generic.CoarseToFine, widths=(256, 256, 256, 128, 128, 128, 128), width=128
        ),
    ),
    "ED-TCN": Form(
        "25 taps, normalised ReLU, widths 128 and 160",
        functools.partial(generic.EncoderDecoder, widths=(128, 160)),
    ),
    "FACT, layer norm": Form(
        "Residual layer and layer norm, width 128", _stage(convolutional.Optional, 128, norm=True)
    ),
    "DLC2Action": Form("Residual layer, both ways, width 128", _stage(generic.BothWays, 128)),
    "FACT, 256": Form("Dual layer, width 256", _dual(256)),
    "FACT, 512": Form("Dual layer, width 512", _dual(512)),
    "DiffAct": Form(
        "Attention over 5 dilated taps, widths 64 and 24", _published(long_range.DiffAct)
    ),
    "LTContext": Form(
        "Attention over blocks and every 64th frame, width 64",
        _published(long_range.LTContext),
        mask=torch.bool,
    ),
    "UVAST": Form(
        "ASFormer's attention with GELU, width 64", _published(long_range.UVAST), mask=torch.float32
    ),
}


def _loss(model: nn.Module, arguments: tuple[Tensor, ...], labels: Tensor) -> Tensor:
    outputs = [y for y in tree_leaves(model(*arguments)) if y.shape[-2] == CLASSES]
    stages = [stage for y in outputs for stage in (y if y.dim() == 4 else [y])]
    return torch.stack([F.cross_entropy(logits, labels) for logits in stages]).sum()


def _observe(model: nn.Module, *inputs: Any) -> tuple[Tensor, Tensor]:
    torch.manual_seed(1)  # for the noise that DiffAct draws
    loss = _loss(model.eval(), *inputs)
    grads = torch.autograd.grad(loss, list(model.train().parameters()), allow_unused=True)
    return loss.detach(), torch.cat([grad.flatten() for grad in grads if grad is not None])


def measure(form: Form, frames: int) -> tuple[float, float, float]:
    """Seconds as it is and accelerated, and the latter's share of the peak."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(form.make(inputs=form.inputs, classes=CLASSES))
    dk.accelerate(models[1])
    x = torch.randn(1, form.inputs, frames)
    arguments = (x, torch.ones(1, 1, frames, dtype=form.mask)) if form.mask else (x,)
    inputs = arguments, torch.randint(CLASSES, (1, frames))
    with FlopCounterMode(display=False) as counter:
        _loss(models[0].eval(), *inputs).backward()
    (expected_loss, expected), (loss, gradient) = (_observe(model, *inputs) for model in models)
    assert_close(loss, expected_loss)
    # Among a million ReLUs, rounding flips a few, so single elements of the gradient may differ.
    assert torch.dist(gradient, expected) < _GRADIENT_TOLERANCE * expected.norm()

    optimizers = [torch.optim.Adam(model.parameters(), 1e-4, fused=True) for model in models]
    times: list[list[float]] = [[], []]
    while len(times[0]) < _ROUNDS or sum(times[0]) < _LEAST_SECONDS:
        for model, optimizer, own in zip(models, optimizers, times, strict=True):
            start = time.process_time()
            optimizer.zero_grad()
            _loss(model, *inputs).backward()
            optimizer.step()
            own.append(time.process_time() - start)
    plain, fused = map(min, times)
    return plain, fused, counter.get_total_flops() / fused / machine.fma_peak()


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for name, form in FORMS.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            results = [measure(form, frames) for frames in LENGTHS]
            gains = [f"{plain / fused:.1f}× ({1e3 * fused:.0f} ms)" for plain, fused, _ in results]
            rows.append([name, form.layer, *gains, f"{results[-1][2]:.0%}"])
            print(*rows[-1][:1], *rows[-1][2:], sep="  ", flush=True)
    if not sys.argv[1:]:
        header = ["Like", "Layer", *(f"{n:,} frames" for n in LENGTHS), "Of the peak"]
        docs.fill("accelerate.md", {"forms": docs.table(header, rows)})


if __name__ == "__main__":
    main()
