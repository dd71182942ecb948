"""Replays a user's forward pass and loss, and their backward pass, as CUDA graphs."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import nn

from dass_kernels.replay.replayed import Replayed, ReplayWarning

__all__ = ["ReplayWarning", "Replayed", "replay"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def replay(
    function: Callable[_Arguments, _Result], model: nn.Module, *, max_recordings: int = 512
) -> Replayed[_Arguments, _Result]:
    """Wraps `function`, so that on a GPU its kernels are launched from CUDA graphs.

    The third call with the same shapes, plain values and modes is recorded, and later ones skip
    the function's Python code. If anything that this code reads has changed, the function runs as
    it is until it has been recorded again. Elsewhere than on a GPU it always runs as it is.

    Args:
        function: Computes tensors from its arguments and `model`, without side effects in Python.
        model: The module that it runs. Other modules that it uses are found from its code.
        max_recordings: The most recordings to hold. Further shapes run as they are.

    Returns:
        A function with the same arguments and results. Its `refused` says why the latest call
        could not be replayed, and `replays` counts the calls that were.

    Example:
        >>> compute_loss = dk.replay(compute_loss, model)
        >>> compute_loss(features, labels).backward()
    """
    if not callable(function) or not isinstance(model, nn.Module):
        kinds = f"{type(function).__name__} and {type(model).__name__}"
        raise TypeError(f"replay takes a function and then an nn.Module, not {kinds}")
    if max_recordings < 1:
        raise ValueError(f"max_recordings must be at least 1, not {max_recordings}")
    return Replayed(function, model, max_recordings)
