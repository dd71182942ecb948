"""torch's bidirectional GRU for one sequence, with a quicker backward pass on a CPU.

There torch adds to the weights' gradient at every step. Here both directions take each step
together, and the gradient is one product at the end.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dass_kernels.ops.linear import linear
from dass_kernels.torch_internals import has_global_hooks, is_plain


def bidirectional_gru(gru: nn.GRU, x: Tensor) -> Tensor:
    """The output of `gru` for (steps, channels), from a zero state."""
    with torch.autocast(x.device.type, enabled=False):
        x = x.to(next(gru.parameters()).dtype)
        if x.device.type != "cpu" or has_global_hooks() or not is_plain(gru, nn.GRU):
            result: Tensor = gru(x)[0]
            return result
        weights: Any = gru.all_weights
        for ahead, back in zip(weights[::2], weights[1::2], strict=True):
            inputs = [linear(x, ahead[0], ahead[2]), linear(x, back[0], back[2]).flip(0)]
            states = _Recurrence.apply(
                torch.stack(inputs, 1), ahead[1], back[1], torch.stack([ahead[3], back[3]])
            )
            x = torch.cat([states[:, 0], states[:, 1].flip(0)], 1)
        return x


class _Recurrence(torch.autograd.Function):
    """From each step's projected input (steps, 2, 3·width) to its state (steps, 2, width)."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, ahead: Tensor, back: Tensor, bias: Tensor) -> Tensor:
        steps, width = len(inputs), ahead.shape[1]
        states = inputs.new_zeros(steps + 1, 2, width)
        # For each step: the reset and update gates, and the state's own share of the candidate.
        gates = bias + F.pad(inputs[..., : 2 * width], (0, width))
        candidates = inputs[..., 2 * width :].clone()
        each = (gates[:, 0], gates[:, 1], gates[..., : 2 * width], *gates.chunk(3, 2), candidates)
        before = (states[:-1], states[:-1, 0], states[:-1, 1])
        for first, second, both, reset, update, own, new, state, one, other, after in zip(
            *each, *before, states[1:], strict=True
        ):
            first.addmv_(ahead, one)
            second.addmv_(back, other)
            both.sigmoid_()
            torch.lerp(new.addcmul_(reset, own).tanh_(), state, update, out=after)
        ctx.save_for_backward(states, gates, candidates, ahead, back)
        return states[1:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        states, gates, candidates, ahead, back = ctx.saved_tensors
        reset, update, own = gates.chunk(3, 2)
        # Each gate's gradient is the state's, times a factor that the forward pass has fixed.
        of_new = (1 - update) * (1 - candidates.square())
        of_update = (states[:-1] - candidates) * update * (1 - update)
        of_gates = torch.stack([of_new * own * reset * (1 - reset), of_update, of_new * reset], 2)
        totals, flat = F.pad(grad, (0, 0, 0, 0, 1, 0)), of_gates.flatten(2)
        each = (of_gates, flat[:, 0], flat[:, 1], update, totals[1:], totals[1:, :, None])
        earlier = (totals[:-1], totals[:-1, 0], totals[:-1, 1])
        columns = ahead.T, back.T
        for factors, first, second, kept, total, wide, before, one, other in reversed(
            list(zip(*each, *earlier, strict=True))
        ):
            factors.mul_(wide)
            before.addcmul_(total, kept)
            one.addmv_(columns[0], first)
            other.addmv_(columns[1], second)
        of_inputs = torch.cat([of_gates[:, :, :2].flatten(2), of_new * totals[1:]], 2)
        return of_inputs, *(linear(flat[:, k].T, states[:-1, k].T) for k in (0, 1)), flat.sum(0)
