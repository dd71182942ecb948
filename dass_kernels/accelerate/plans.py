"""A plan: a confirmed program, and the calls for which it may replace the host's code."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dass_kernels.accelerate import calls
from dass_kernels.accelerate.rewriting import Program
from dass_kernels.accelerate.sizes import SizeComparison
from dass_kernels.guards.state import Checker, State


@dataclass
class Plan:
    call: calls.Call
    program: Program
    state: State
    checker: Checker
    comparisons: list[SizeComparison] = field(default_factory=list)
    reads_dtype: bool = False
    any_width: bool = False
    one_video: bool = False
    # In a batch, the host's result for one video depends on the other videos.
    mixes_videos: bool = False

    def sizes(self, x: Tensor) -> tuple[int, int]:
        """The first argument's numbers of videos and frames."""
        axes = next(iter(self.call.values())).axes
        return x.shape[axes.index(calls.VIDEOS)], x.shape[axes.index(calls.FRAMES)]

    def takes(self, values: list[Any]) -> bool:
        if not calls.fits(self.call, values, self.any_width):
            return False
        for known in self.comparisons:
            # Under torch.compile the result is symbolic, and only an `if` can read it.
            if known.comparison(values[known.argument].shape[known.axis], known.number):
                if not known.outcome:
                    return False
            elif known.outcome:
                return False
        for index in self.program.masks:
            if values[index].requires_grad:
                return False
        if self.reads_dtype:
            for expected, value in zip(self.call.values(), values, strict=True):
                if isinstance(value, Tensor) and value.dtype != expected.dtype:
                    return False
            return not torch.is_autocast_enabled(values[0].device.type)
        return True
