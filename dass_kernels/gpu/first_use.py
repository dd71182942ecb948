"""Checks each variant of an op against the float64 reference, before its first use on a device.

A compiler can miscompile one tile shape and not the next, so the check uses the call's own widths,
layouts, precision and options. Only the videos are shorter than the call's.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import Precision
from dass_kernels.gpu.variant import Variant
from dass_kernels.reference.activation import NAMES, Activation

# Tolerances are relative to the largest expected value.
_TF32_TOLERANCE = 1e-2
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_LENGTHS, _SEED = (100, 37), 0x1234_5678_9ABC_DEF0
# A stack's first, middle and last layers each run their own code.
_DILATIONS = (1, 40, 8)


class Sample:
    """Makes the inputs of a small call. Every sample of one variant draws the same values."""

    def __init__(self, variant: Variant, device: torch.device | None) -> None:
        """Without a device, the inputs are float64 on the CPU, for the reference."""
        self.variant, self.is_reference = variant, device is None
        self.device = device or torch.device("cpu")
        self.random = torch.Generator().manual_seed(0)
        self.leaves: list[Tensor] = []
        # A trial sets this if rounded attention weights pass through further layers, which widens
        # the tolerance.
        self.amplifies_rounding = False
        self.videos, self.frames = len(_LENGTHS), max(_LENGTHS)
        self.lengths = torch.tensor(_LENGTHS, device=self.device) if self.has("lengths") else None
        self.rate = 0.5 if self.has("dropout") else 0.0
        self.dilations = list(_DILATIONS[: variant.depth])

    def has(self, part: str) -> bool:
        return part in self.variant.has

    def activation(self) -> Activation:
        """The variant's. These slopes keep leaky ReLU exact, and ELU's derivative continuous."""
        name = next(filter(self.has, NAMES), "relu")
        return Activation(name, {"leaky_relu": -1.0, "elu": 1.0}.get(name, 0.0))

    def seeds(self, count: int = 1) -> Tensor | None:
        return torch.arange(count, device=self.device) + _SEED if self.rate else None

    def integers(self, *shape: int, density: float = 1.0) -> Tensor:
        """Random −1, 0 and 1. Their sums are exact, so rounding cannot flip a ReLU's input sign."""
        values = torch.randint(-1, 2, shape, generator=self.random, dtype=torch.float64)
        return values * (torch.rand(shape, generator=self.random, dtype=torch.float32) < density)

    def place(
        self, values: Tensor, dtype: torch.dtype = torch.float32, grad: bool = False
    ) -> Tensor:
        placed = values.to(self.device, torch.float64 if self.is_reference else dtype)
        if grad:
            self.leaves.append(placed.requires_grad_())
        return placed

    def input(
        self, width: int = 0, order: int = 0, *, grad: bool = True, values: Tensor | None = None
    ) -> Tensor:
        """An input batch. `width` and `order` are indices into the variant's widths and layouts."""
        if values is None:
            values = self.integers(self.videos, self.variant.widths[width], self.frames)
        arranged = layout.empty(values, self.variant.layouts[order] == "last").copy_(values)
        return self.place(arranged, self.variant.stored, grad and self.has("gradients"))

    def parameter(self, values: Tensor) -> Tensor:
        return self.place(values, grad=self.has("gradients"))

    def convolution(self, outs: int, ins: int, taps: int = 1) -> tuple[Tensor, Tensor]:
        weight = self.integers(outs, ins, taps, density=3 / (ins * taps))
        return self.parameter(weight), self.parameter(self.integers(outs))

    def mask(self) -> Tensor | None:
        holes = self.integers(self.videos, 1, self.frames, density=0.15).abs()
        return self.place(1 - holes) if self.has("mask") else None


# A trial runs one op on the named backend, with inputs from the sample.
Trial = Callable[[str, Sample], Tensor]
_trials: dict[str, Trial] = {}
_verdicts: dict[tuple[str, Variant, torch.device, tuple[bool, bool]], str | None] = {}


def trial(op: str) -> Callable[[Trial], Trial]:
    """A decorator that registers the trial of `op`."""
    return lambda function: _trials.setdefault(op, function)


def failure(backend: str, variant: Variant, device: torch.device) -> str | None:
    """Why the backend must not run this variant, or None. The check runs once, and is cached."""
    tf32 = Precision.of(variant.products, device).tf32, Precision.of_matmul(variant.products).tf32
    key = backend, variant, device, tf32
    if key not in _verdicts:
        if is_capturing(device):
            return (
                f"{variant} was first called inside a CUDA graph capture, where the {backend} "
                "backend cannot be checked; run the same call once before capturing it"
            )
        tolerance = _TF32_TOLERANCE if any(tf32) else _TOLERANCES[variant.products]
        tolerance = max(tolerance, _TOLERANCES[variant.stored])
        # A new thread has none of the caller's autograd, autocast or dispatch modes.
        with ThreadPoolExecutor(1) as thread:
            fault = thread.submit(_find_fault, backend, variant, device, tolerance).result()
        _verdicts[key] = fault and (
            f"the {backend} backend failed its check of {variant} on {device}: {fault}. "
            "Please report this"
        )
    return _verdicts[key]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _find_fault(
    backend: str, variant: Variant, device: torch.device, tolerance: float
) -> str | None:
    sample = Sample(variant, None)
    expected = _results("reference", sample)
    try:
        actual = _results(backend, Sample(variant, device))
    except torch.OutOfMemoryError:
        raise  # This is no fault of the kernels, so it must not be cached as a failure.
    except Exception as error:
        # A compiler's message starts with the source, and ends with the cause.
        return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    if sample.amplifies_rounding:
        tolerance *= 2 if variant.products == torch.float32 else 8
    for name, wanted in expected.items():
        difference, size = float((actual[name] - wanted).abs().max()), float(wanted.abs().max())
        # Inputs are of order one, so a smaller result may be the effect of cancellation.
        if not difference <= tolerance * max(size, 1):
            return f"{name} is off by {difference:.3g}, where its largest value is {size:.3g}"
    return None


def _results(backend: str, sample: Sample) -> dict[str, Tensor]:
    y = _trials[sample.variant.op](backend, sample)
    results = {"the output": y.detach()}
    if sample.leaves:
        # A loss is a mean over frames. This factor brings its gradients to order one.
        values = sample.integers(*y.shape) if y.dim() else torch.tensor(2.0 * sample.frames)
        # The caller may be autograd's own thread for this device, recomputing a checkpoint.
        with torch.autograd.set_multithreading_enabled(False):
            grads = torch.autograd.grad(y, sample.leaves, torch.empty_like(y).copy_(values))
        results |= {f"the gradient of input {index}": grad for index, grad in enumerate(grads)}
    return {name: result.cpu().double() for name, result in results.items()}
