"""Adam on flat tensors. The same pass can update a running mean of the weights."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from dass_kernels import dispatch
from dass_kernels.cuda import adam as cuda_adam
from dass_kernels.gpu import first_use
from dass_kernels.gpu.arguments import on_device_of
from dass_kernels.gpu.variant import Variant

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


class AdamState(NamedTuple):
    """Flat, dense tensors of one size and dtype, and the number of steps so far in float32."""

    weights: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    steps: Tensor


def adam_step(
    state: AdamState, rate: float, weight_decay: float, mean: Tensor | None = None, power: float = 0
) -> None:
    """Takes one step of Adam in place.

    Args:
        state: The weights, their gradient and Adam's moments.
        rate: The learning rate.
        weight_decay: The L2 penalty, which is added to the gradient.
        mean: A running mean of the weights, of their shape, or None.
        power: After step n, `mean` moves (power + 1) / (power + n) of the way to the weights.
    """
    weights, backend = state.weights, dispatch.COMPOSED
    if weights.dtype == torch.float32 and weights.numel() > 0:
        has = () if mean is None else ("mean",)
        variant = Variant("adam", weights.dtype, weights.dtype, (), (), has=has)
        backend = dispatch.select(weights, "adam", lambda: variant)
    _run(backend, state, rate, weight_decay, mean, power)


def _run(
    backend: str, state: AdamState, rate: float, decay: float, mean: Tensor | None, power: float
) -> None:
    if backend == "cuda":
        with on_device_of(state.weights):
            return cuda_adam.step(state, (rate, _BETA1, _BETA2, _EPSILON, decay), mean, power)
    weights, grad, exp_avg, exp_avg_sq, steps = state
    # Use the functional form, because torch's optimiser classes take over a second to import.
    adam(
        [weights], [grad], [exp_avg], [exp_avg_sq], [], [steps],
        fused=True, capturable=weights.is_cuda, amsgrad=False, maximize=False,
        beta1=_BETA1, beta2=_BETA2, lr=rate, weight_decay=decay, eps=_EPSILON,
    )  # fmt: skip
    if mean is not None:
        # On a GPU the count stays a tensor, because reading it would wait for the device.
        count = float(steps) if steps.is_cpu else steps
        mean.lerp_(weights, (power + 1) / (power + count))


@first_use.trial("adam")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    weights, grad, exp_avg, squares, mean = (sample.place(sample.integers(1500)) for _ in range(5))
    state = AdamState(
        weights,
        grad,
        exp_avg,
        squares + 2,
        torch.ones((), device=sample.device, dtype=torch.float32),
    )
    _run(backend, state, 0.5, 0.25, mean if sample.has("mean") else None, 7)
    return torch.cat([*state[:4], state.steps[None], mean])
