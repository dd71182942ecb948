"""A target is one way to run the fused ops. The kernel tests run on each that the machine has.

Without a GPU, the GPU kernels run in Triton's interpreter and in testing/emulator.
"""

import itertools
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import dass_kernels as dk
from dass_kernels import cpu
from dass_kernels.ops import window_attention
from dass_kernels.ops.library import draw_seed
from dass_kernels.reference.dropout import dropout_of
from testing import emulation
from testing.compare import assert_all_close, outputs_and_gradients

DROPOUT_SEED = 1234


@contextmanager
def tf32(allowed):
    previous, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = previous


@dataclass(frozen=True)
class Target:
    backend: str
    variant: str  # an instruction set, "gpu" or "emulated"

    def __str__(self):
        return f"{self.backend}-{self.variant}"

    @property
    def emulated(self):
        return self.variant == "emulated"

    @property
    def device(self):
        return "cuda" if self.variant == "gpu" else "cpu"

    @contextmanager
    def active(self, checked=False):
        """With strict float32. Emulated kernels have their first-use check only if `checked`."""
        with ExitStack() as stack:
            if self.backend == "cpu":
                stack.enter_context(cpu.instruction_set(self.variant))
            if self.backend == "triton":
                pytest.importorskip("triton")
            if self.emulated:
                stack.enter_context(emulation.emulate(self.backend))
                if not checked:
                    stack.enter_context(emulation.unchecked())
            stack.enter_context(tf32(False))
            stack.enter_context(dk.backend(self.backend))
            yield

    def place(self, *tensors):
        """On the target's device, with their strides and offsets."""
        return [tensor if tensor is None else self._place(tensor) for tensor in tensors]

    def _place(self, tensor):
        if tensor.device.type == self.device:
            return tensor
        storage = tensor.untyped_storage().cuda()
        placed = torch.empty(0, dtype=tensor.dtype, device=self.device)
        placed.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        return placed.requires_grad_(tensor.requires_grad)

    def run(self, function, inputs, grad_y):
        torch.manual_seed(DROPOUT_SEED)
        return outputs_and_gradients(function, self.place(*inputs), *self.place(grad_y))

    def dropout(self, rate):
        """drop(x, offset), with the masks that the first op under `run` will use."""
        return dropout_of(rate, self.seed())

    def seed(self):
        with torch.random.fork_rng():
            torch.manual_seed(DROPOUT_SEED)
            return draw_seed(self.backend, torch.empty(0, device=self.device), 0.5)

    def reference(self, function, inputs, grad_y):
        offsets = itertools.count()

        def dropout(x, rate):
            return self.dropout(rate)(x, next(offsets)) if rate else x

        def channel_dropout(x, rate):
            return x * dropout(x.new_ones(*x.shape[:2], 1), rate)

        doubles = [None if tensor is None else tensor.cpu().double() for tensor in inputs]
        seed = self.seed()
        with (
            dk.backend("reference"),
            mock.patch("torch.nn.functional.dropout", dropout),
            # Attention's weights have no frame axis to hash, so its reference takes the seed.
            mock.patch.object(window_attention, "draw_seed", lambda *_: seed),
            mock.patch("torch.nn.functional.dropout1d", channel_dropout),
        ):
            return outputs_and_gradients(function, doubles, grad_y)

    def check(self, function, inputs, grad_y, tolerance=None):
        """Compares the output and every gradient with the float64 reference, and returns them."""
        actual = self.run(function, inputs, grad_y)
        assert_all_close(actual, self.reference(function, inputs, grad_y), tolerance)
        return actual


@contextmanager
def default_gpu_dispatch(checked=False):
    """Each op gets the backend that a GPU gives it. Yields the device."""
    if torch.cuda.is_available():
        yield "cuda"
        return
    with (
        emulation.emulate("cuda", "triton"),
        nullcontext() if checked else emulation.unchecked(),
        emulation.dispatched_as_on_a_gpu(),
    ):
        yield "cpu"


GPU_TARGETS = [
    Target(backend, "gpu" if torch.cuda.is_available() else "emulated")
    for backend in ("cuda", "triton")
]
# Without the compiled module the list is not empty, so that the tests fail and do not vanish.
TARGETS = [Target("cpu", name) for name in cpu.instruction_sets() or ["portable"]] + GPU_TARGETS
