"""Finds out what one module computes, and makes its plans."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from torch import nn

from dass_kernels.accelerate import calls
from dass_kernels.accelerate.attention import ATTENTION
from dass_kernels.accelerate.calls import Call, Signature
from dass_kernels.accelerate.confirming import HostFails, confirm
from dass_kernels.accelerate.errors import NeedsFrames
from dass_kernels.accelerate.graphs import kind, shape, value
from dass_kernels.accelerate.plans import Plan
from dass_kernels.accelerate.recording import Recorder, Recording
from dass_kernels.accelerate.rewriting import rewrite
from dass_kernels.accelerate.twin import twin_of
from dass_kernels.guards.reads import Reads
from dass_kernels.guards.refusals import Refusal, first_line
from dass_kernels.guards.state import Checker, State, state_of

_MIN_FRAMES, _MAX_FRAMES = 13, 2**15
_FIRST_GUESSES = 8
# A factor on the query and key weights, so that scores differ by more than a soft mask's penalty.
_SHARPENING = 6

ChildCall = tuple[str, tuple[Any, ...], dict[str, Any], int]


class DoesNotRun(Refusal):
    """The host's code raised: the arguments were guessed wrong."""


class Prober:
    def __init__(
        self,
        module: nn.Module,
        called: Mapping[str, str],
        fused_children: Collection[str],
        attending_children: Collection[str],
        reads: Callable[[nn.Module], Reads],
        confirmed_structures: set[Any],
    ) -> None:
        """`called` maps each child that a program would still call to its label for the report."""
        self.called, self.reads, self.confirmed_structures = called, reads, confirmed_structures
        self.children = fused_children, attending_children
        self.signature = Signature.of(module)
        self.names = {name for inner in module.modules() for name in reads(inner).names}
        self.twin = twin_of(module, called, self.names)
        self.widths = {size for parameter in module.parameters() for size in parameter.shape}
        self.child_calls: list[ChildCall] = []
        self._confirmed: dict[Any, Plan] = {}
        self._recorded, self._min_frames = Recording(0), _MIN_FRAMES

    def guess(self, widths: list[int], siblings: list[Call]) -> list[Plan]:
        """The plans for the first guessed call that runs, and for its variations.

        `siblings` are the calls that worked for the previous module of this class.
        """
        strings, failures = self.reads(self.twin).strings, []
        guesses = itertools.chain(siblings[:1], calls.guesses(self.signature, widths, strings))
        likeliest = list(itertools.islice(guesses, _FIRST_GUESSES))
        # Pooling, or padding by reflection, may need a longer video.
        convolutions = (m for m in self.twin.modules() if isinstance(m, nn.Conv1d))
        long = max([128, *(m.dilation[0] * m.kernel_size[0] for m in convolutions)])
        for call, self._min_frames in itertools.chain(
            ((call, _MIN_FRAMES) for call in likeliest),
            ((call, min(long, _MAX_FRAMES)) for call in likeliest),
            ((call, _MIN_FRAMES) for call in guesses),
        ):
            try:
                plans = self.plans(call)
                break
            except DoesNotRun as failure:
                failures.append(failure)
        else:
            raise DoesNotRun(f"its arguments could not be guessed ({failures[0]})")
        recorded, tried = self._recorded, [call]
        placeholders = zip(call, recorded.graph.find_nodes(op="placeholder"), strict=True)
        unused = [name for name, node in placeholders if not node.users]
        # A layer that is refused for one value of a switch may be fused for another.
        switches = unused or any(isinstance(given, str) for given in call.values())
        if plans[0].program.run is None and not switches:
            return plans
        # An attention module's strings name its stage and kind, and are not arguments.
        strings = set() if plans[0].program.regions else strings
        groups = calls.variations(call, unused, strings, recorded.inspects_arguments)
        for group in ([other] for other in siblings) if siblings and not failures else groups:
            for other in (other for other in group if other not in tried):
                tried.append(other)
                with suppress(Refusal):
                    plans += [plan for plan in self.plans(other) if plan.program.run]
                    break
        return [plan for plan in plans if plan.program.run] or plans

    def plans(self, call: Call) -> list[Plan]:
        """Plans for training and evaluation, or one for both if no code reads `training`."""
        training = self._plan(call, training=True)
        if "training" not in training.state.names or training.program.run is None:
            return [training]
        evaluation = self._plan(call, training=False)
        if evaluation.program.fused != training.program.fused or evaluation.program.run is None:
            reasons = evaluation.program.refused.values()
            raise next(iter(reasons), Refusal("its layers differ between training and evaluation"))
        return [training, evaluation]

    def _plan(self, call: Call, training: bool) -> Plan:
        self._set_mode(training)
        state, frames = self._state(), self._min_frames
        key = None
        while True:
            try:
                recording = self._record(call, self._distinct_length(frames), state)
                key = key or (training, _fingerprint(recording))
                if key in self._confirmed:
                    return replace(self._confirmed[key], call=call)
                program = rewrite(recording, *self.children)
                break
            except NeedsFrames as need:
                frames = need.frames
                if frames > _MAX_FRAMES:
                    raise Refusal("its window is too long to test") from need
        self._recorded = recording
        if constants := [name for region in program.regions for name in region.constants]:
            state = self._state(constants)
        checker = Checker(state, program.paths)
        plan = Plan(call, program, state, checker, recording.comparisons, recording.reads_dtype)
        # If only single ops were replaced, an earlier check of the same structure covers this
        # module.
        only_parts = not (program.fused or recording.reads_sizes)
        structure = (type(self.twin), training, *(node.target for node in recording.graph.nodes))
        if program.run is not None and not (only_parts and structure in self.confirmed_structures):
            self._confirm(plan, training, recording)
            self.confirmed_structures.add(structure)
        self._confirmed[key] = plan
        return plan

    def _record(self, call: Call, frames: int, state: State) -> Recording:
        recorder = Recorder(self.twin, self.called, frames)
        try:
            recording = recorder.record(self.signature, call)
        except (Refusal, NeedsFrames):
            self.child_calls += [(*seen, frames) for seen in recorder.recording.child_calls]
            raise
        except Exception as error:
            raise DoesNotRun(first_line(error)) from error
        self.child_calls += [(*seen, frames) for seen in recording.child_calls]
        if self._state() != state:
            raise Refusal("it keeps state between calls")
        # `range(frames)` reads its bound without calling any method of Size.
        recording.branches_on_length |= recording.reads_length and "range" in state.names
        return recording

    def _confirm(self, plan: Plan, training: bool, recording: Recording) -> None:
        program, frames = plan.program, recording.frames
        # The host's code may be the same in both modes, but its dropout is not.
        other_mode = training and "training" in plan.state.names
        blocks = [region.size for region in program.regions if region.kind == ATTENTION]

        # Code that never asks for a size makes the same calls at every size.
        knows_sizes = recording.reads_sizes or bool(program.regions)

        def check(videos: int, frames: int, training: bool, **widths: int) -> None:
            values = calls.make(plan.call, videos, frames, **widths)
            if plan.takes(values) and program.run is not None:
                self._set_mode(training)
                drops = program.has_dropout and self.twin.training
                held = [operator.attrgetter(path)(self.twin) for path in program.paths]
                run = functools.partial(program.run, self.twin, held)
                confirm(self.twin, self.signature, run, values, drops)

        check(1, self._distinct_length(max(frames, min(program.reach + 1, _MAX_FRAMES))), training)
        try:
            check(2 if knows_sizes or program.fused else 1, frames, other_mode)
        except Refusal as refusal:
            if knows_sizes:
                plan.one_video = True
                plan.mixes_videos = bool(blocks) and not isinstance(refusal, HostFails)
            else:
                check(1 if isinstance(refusal, HostFails) else 2, frames, other_mode)
        if knows_sizes:
            # Also check a length that fills whole blocks, and one shorter than any window.
            whole = max(blocks) * -(-_MIN_FRAMES // max(blocks)) if blocks else frames + 3
            with self._sharpened(plan):
                for length, rows in ((whole, 1), (2, 5))[: 1 if whole > 64 and blocks else 2]:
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

    def _set_mode(self, training: bool) -> None:
        # Avoid `train()`, which a host may override to do more.
        for module in self.twin.modules():
            vars(module)["training"] = training

    def _state(self, by_value: Collection[str] = ()) -> State:
        return state_of(self.twin, self.called, self.reads, by_value)

    def _distinct_length(self, frames: int) -> int:
        """The first length from `frames` on that cannot be mistaken for a width or a block size."""
        frames |= 1
        while frames in self.widths:
            frames += 2
        return frames


def _fingerprint(recording: Recording) -> Any:
    nodes = recording.graph.nodes
    code = tuple((node.target, repr(node.args), repr(node.kwargs)) for node in nodes)
    # An argument that only a child reads cannot change this module's program.
    used = [n for n in nodes if n.op == "placeholder" and any(kind(u) != "module" for u in n.users)]
    inputs = tuple((shape(node), value(node).dtype) for node in used)
    return code, inputs, tuple(recording.comparisons), recording.reads_dtype
