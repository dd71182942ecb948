"""Optimisers whose state a checkpoint can hold, and the running average of the weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dass_kernels.nn import DilatedStack
from dass_kernels.ops.adam import AdamState, adam_step

_MOMENTS = ("exp_avg", "exp_avg_sq")

# SGD's momentum is stored under the parameter's name alone.
_MOMENTUM = "momentum_buffer"
# The average weighs step n by about n⁷, so the last tenth of the steps has over half the weight.
# That holds wherever training stops, so a run can be extended.
POWER = 7


def _snapshot(tensors: list[Tensor]) -> Callable[[], None]:
    """A function that gives the tensors their present values again, in place."""
    values = [tensor.clone() for tensor in tensors]
    return lambda: torch._foreach_copy_(tensors, values)


class WeightAverage:
    """A running average. It only changes in place, since a CUDA graph may hold its address."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self.weights = list(weights)
        self.means = [weights.clone() for weights in self.weights]

    def add(self, step: int) -> None:
        """Adds the weights after that step of the run, counted from 1."""
        torch._foreach_lerp_(self.means, self.weights, (POWER + 1) / (POWER + step))

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """Within the block, the model's parameters are the average, to read or to write."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        means = [weights.clone() for weights in self.weights]
        torch._foreach_copy_(self.weights, self.means)
        torch._foreach_copy_(self.means, means)

    def snapshot(self) -> Callable[[], None]:
        return _snapshot(self.means)


class _Group:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        self.weights = torch.cat([parameter.detach().flatten() for parameter in self.parameters])
        self.grad = torch.zeros_like(self.weights)
        self.moments = {name: torch.zeros_like(self.weights) for name in _MOMENTS}
        self.steps = self.weights.new_zeros((), dtype=torch.float32)
        # The tensors that autograd gives gradients to, and their places in the flat gradient.
        self.leaves, self.grads = list(self.parameters), self.pieces(self.grad)
        for parameter, piece in zip(self.parameters, self.pieces(self.weights), strict=True):
            parameter.data = piece

    def pieces(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([parameter.numel() for parameter in self.parameters])
        return [part.view(p.shape) for part, p in zip(parts, self.parameters, strict=True)]

    def join(self, members: list[Tensor]) -> Tensor | None:
        """Replaces these parameters by one leaf, if they are adjacent in the buffer."""
        leaves, wanted = list(map(id, self.leaves)), list(map(id, members))
        first = leaves.index(wanted[0]) if wanted[0] in leaves else 0
        place = slice(first, first + len(members))
        if leaves[place] != wanted:
            return None
        start = members[0].storage_offset()
        flat = slice(start, start + sum(member.numel() for member in members))
        leaf = self.weights[flat].data.requires_grad_()
        self.leaves[place], self.grads[place] = [leaf], [self.grad[flat]]
        return leaf

    def step(
        self, rate: float, weight_decay: float, mean: Tensor | None, max_norm: float | None
    ) -> None:
        grads = [leaf.grad for leaf in self.leaves]
        if all(grad is None for grad in grads):
            return
        sources = [
            torch.zeros_like(piece) if grad is None else grad
            for grad, piece in zip(grads, self.grads, strict=True)
        ]
        torch._foreach_copy_(self.grads, sources)
        if max_norm is not None:
            self.grad.mul_((max_norm / (self.grad.dot(self.grad).sqrt() + 1e-6)).clamp(max=1))
        exp_avg, exp_avg_sq = self.moments.values()
        state = AdamState(self.weights, self.grad, exp_avg, exp_avg_sq, self.steps)
        adam_step(state, rate, weight_decay, mean, POWER)


class FlatAdam:
    """Adam with each group of parameters in one flat buffer, so that its step is one kernel.

    The parameters become views of its buffers, so make it after the model is on its device.
    A group without any gradient takes no step. Within a group, a missing gradient is zero. A
    group's gradient is scaled down to `max_norm`, if it is longer.
    """

    def __init__(
        self,
        groups: Sequence[Iterable[Tensor]],
        rate: float,
        weight_decay: float = 0.0,
        max_norm: float | None = None,
    ) -> None:
        self.groups = [_Group(parameters) for parameters in groups]
        self.rates, self.weight_decay = [rate] * len(groups), weight_decay
        self.max_norm = max_norm
        self.mean: Tensor | None = None

    def take_over(self, average: WeightAverage) -> bool:
        """Updates the average in the step's own kernel from now on, and says whether it can.

        It cannot with two groups, since a frozen group's step count differs from the run's.
        """
        if len(self.groups) == 1:
            (self.mean,) = average.means
        return self.mean is not None

    def flatten_stacks(self, model: nn.Module) -> None:
        """Gives each stack one gradient. Its parameters then get no `.grad`, which DDP needs."""
        for stack in model.modules():
            if isinstance(stack, DilatedStack) and stack.can_flatten():
                for group in self.groups:
                    if (leaf := group.join(list(stack.parameters()))) is not None:
                        stack.flat_parameters = leaf

    def set_rates(self, rates: Sequence[float]) -> None:
        """Takes a learning rate for each group. A rate of zero freezes the group."""
        self.rates = list(rates[: len(self.groups)])
        for group, rate in zip(self.groups, self.rates, strict=True):
            for leaf in group.leaves:
                leaf.requires_grad_(rate > 0)

    def zero_grad(self) -> None:
        for group in self.groups:
            for leaf in group.leaves:
                leaf.grad = None

    def step(self) -> None:
        for group, rate in zip(self.groups, self.rates, strict=True):
            group.step(rate, self.weight_decay, self.mean, self.max_norm)

    def snapshot(self) -> Callable[[], None]:
        """A function that undoes all steps from now on, in place."""
        tensors = [t for g in self.groups for t in (g.weights, g.steps, *g.moments.values())]
        return _snapshot(tensors if self.mean is None else [*tensors, self.mean])

    def state(self, names: Mapping[Tensor, str]) -> dict[str, Tensor]:
        """The state of torch's Adam, under `name/key`. The moments are views."""
        state = {}
        for group in self.groups:
            steps = group.steps.expand(len(group.parameters)).cpu().clone().unbind()
            moments = {key: group.pieces(flat) for key, flat in group.moments.items()}
            for key, values in {"step": steps, **moments}.items():
                for parameter, value in zip(group.parameters, values, strict=True):
                    state[f"{names[parameter]}/{key}"] = value
        return state

    def restore(self, state: Mapping[str, Tensor], names: Mapping[Tensor, str]) -> None:
        """A parameter that has taken no step need not be in `state`."""
        for path, piece in self.state(names).items():
            if path in state:
                piece.copy_(state[path])
        for group in self.groups:
            paths = [f"{names[parameter]}/step" for parameter in group.parameters]
            group.steps.fill_(max(float(state.get(path, 0)) for path in paths))


class TorchOptimizer:
    """One of torch's optimisers, with the methods of `FlatAdam`."""

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        self.inner, self.step, self.zero_grad = inner, inner.step, inner.zero_grad

    def set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.inner.param_groups, rates, strict=True):
            group["lr"] = rate

    def state(self, names: Mapping[Tensor, str]) -> dict[str, Tensor]:
        return {
            name if key == _MOMENTUM else f"{name}/{key}": value
            for parameter, name in names.items()
            for key, value in self.inner.state.get(parameter, {}).items()
        }

    def restore(self, state: Mapping[str, Tensor], names: Mapping[Tensor, str]) -> None:
        parameters = {name: parameter for parameter, name in names.items()}
        self.inner.state.clear()
        for path, value in state.items():
            name, _, key = path.partition("/")
            parameter = parameters[name]
            # Fused optimisers assume that the state is laid out like its parameter.
            like = parameter if value.dim() else value.to(parameter.device)
            self.inner.state[parameter][key or _MOMENTUM] = torch.empty_like(like).copy_(value)
