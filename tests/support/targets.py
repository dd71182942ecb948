"""A target is one way to run the fused ops. The kernel tests run on each that the machine has."""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

import dass_kernels as dk
from dass_kernels import cpu
from dass_kernels.ops.library import draw_seed
from dass_kernels.reference.dropout import keep_mask
from tests.support.compare import assert_all_close, outputs_and_gradients

DROPOUT_SEED = 1234


@dataclass(frozen=True)
class Target:
    backend: str
    instruction_set: str

    def __str__(self):
        return f"{self.backend}-{self.instruction_set}"

    @contextmanager
    def active(self):
        with dk.backend(self.backend), cpu.instruction_set(self.instruction_set):
            yield

    def run(self, function, inputs, grad_y):
        torch.manual_seed(DROPOUT_SEED)
        return outputs_and_gradients(function, inputs, grad_y)

    def dropout(self, rate):
        """drop(x, offset), with the masks that the first op under `run` will use."""
        with torch.random.fork_rng():
            torch.manual_seed(DROPOUT_SEED)
            seed = int(draw_seed(torch.empty(0), 0.5))
        return lambda x, offset: x * keep_mask(seed, offset, x.shape, rate) / (1 - rate)

    def reference(self, function, inputs, grad_y):
        offsets = itertools.count()

        def dropout(x, rate):
            return self.dropout(rate)(x, next(offsets)) if rate else x

        doubles = [None if tensor is None else tensor.double() for tensor in inputs]
        with dk.backend("reference"), mock.patch("torch.nn.functional.dropout", dropout):
            return outputs_and_gradients(function, doubles, grad_y)

    def check(self, function, inputs, grad_y):
        """Compares the output and every gradient with the float64 reference, and returns them."""
        actual = self.run(function, inputs, grad_y)
        assert_all_close(actual, self.reference(function, inputs, grad_y))
        return actual


# Without the compiled module the list is not empty, so that the tests fail and do not vanish.
TARGETS = [Target("cpu", name) for name in cpu.instruction_sets() or ["portable"]]
