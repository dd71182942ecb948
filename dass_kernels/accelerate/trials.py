"""Chooses the lengths, batches and modes on which a plan is compared with the host's code."""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from dass_kernels.accelerate import calls
from dass_kernels.accelerate.confirming import HostFails, confirm
from dass_kernels.accelerate.plans import Plan
from dass_kernels.accelerate.recording import Recording
from dass_kernels.guards.refusals import Refusal

MIN_FRAMES, MAX_FRAMES = 13, 2**15
# A factor on the query and key weights, so that scores differ by more than a soft mask's penalty.
_SHARPENING = 6


@dataclass
class Trials:
    twin: nn.Module
    signature: calls.Signature
    # The sizes of the twin's parameters.
    widths: set[int]

    def check(self, plan: Plan, values: list[Any]) -> None:
        program = plan.program
        if plan.takes(values) and program.run is not None:
            drops = program.has_dropout and self.twin.training
            held = [operator.attrgetter(path)(self.twin) for path in program.paths]
            run = functools.partial(program.run, self.twin, held)
            scales = any(region.moves_dropout for region in program.regions)
            confirm(self.twin, self.signature, run, values, drops, scales)

    def confirm(self, plan: Plan, training: bool, recording: Recording) -> None:
        program, frames = plan.program, recording.frames
        # The host's code may be the same in both modes, but its dropout is not.
        other_mode = training and "training" in plan.state.names
        blocks = [region.size for region in program.regions if region.form]

        # Code that never asks for a size makes the same calls at every size.
        knows_sizes = recording.reads_sizes or bool(program.regions)

        def check(videos: int, frames: int, training: bool, **widths: int) -> None:
            self.set_mode(training)
            self.check(plan, calls.make(plan.call, videos, frames, **widths))

        check(1, self.distinct_length(max(frames, min(program.reach + 1, MAX_FRAMES))), training)
        try:
            videos = 2 if (knows_sizes or program.fused) and not plan.one_video else 1
            check(videos, frames, other_mode)
        except Refusal as refusal:
            if knows_sizes:
                plan.one_video = True
                plan.mixes_videos = bool(blocks) and not isinstance(refusal, HostFails)
            else:
                check(1 if isinstance(refusal, HostFails) else 2, frames, other_mode)
        if knows_sizes:
            # Also check a length that fills whole blocks, and one shorter than any window.
            whole = max(blocks) * -(-MIN_FRAMES // max(blocks)) if blocks else frames + 3
            # A norm of two frames would only amplify rounding.
            few = 6 if program.has_norm else 2
            with self._sharpened(plan):
                for length, rows in ((whole, 1), (few, 5))[: 1 if whole > 64 and blocks else 2]:
                    with suppress(HostFails):
                        check(1, length, other_mode, rows=rows)
        if not self.widths:
            plan.any_width = True
            try:
                check(1, frames, other_mode, width=5)
            except Refusal:
                plan.any_width = False

    @contextmanager
    def _sharpened(self, plan: Plan) -> Iterator[None]:
        names = [name for region in plan.program.regions for name in region.score_weights]
        weights = [self.twin.get_parameter(name).data for name in names]
        for weight in weights:
            weight *= _SHARPENING
        try:
            yield
        finally:
            for weight in weights:
                weight /= _SHARPENING

    def set_mode(self, training: bool) -> None:
        # Avoid `train()`, which a host may override to do more.
        for module in self.twin.modules():
            vars(module)["training"] = training

    def distinct_length(self, frames: int) -> int:
        """The first length from `frames` on that cannot be mistaken for a width or a block size."""
        frames |= 1
        while frames in self.widths:
            frames += 2
        return frames
