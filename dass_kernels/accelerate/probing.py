"""Finds out what one module computes, and makes its plans."""

import dis
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx import Node

from dass_kernels.accelerate import calls, idioms
from dass_kernels.accelerate.absorbing import ChildAttention
from dass_kernels.accelerate.calls import Call, Signature
from dass_kernels.accelerate.computed import MARK, TwinWalk
from dass_kernels.accelerate.errors import NeedsFrames, at, line_of, reason_of
from dass_kernels.accelerate.graphs import kind, shape, value
from dass_kernels.accelerate.plans import Plan
from dass_kernels.accelerate.recording import Recorder, Recording
from dass_kernels.accelerate.rewriting import Program, rewrite
from dass_kernels.accelerate.sizes import SizeComparison
from dass_kernels.accelerate.trials import MAX_FRAMES, MIN_FRAMES, Trials
from dass_kernels.accelerate.twin import OnCpu, twin_of
from dass_kernels.accelerate.window_probes import confirm_windows
from dass_kernels.guards.checks import first_difference
from dass_kernels.guards.modules import join
from dass_kernels.guards.reads import Reads
from dass_kernels.guards.refusals import Refusal, first_line
from dass_kernels.guards.state import Checker, State

_FIRST_GUESSES = 8

# All that matters of these children once a step has absorbed them. The step reads the rest,
# such as their mode, on each call.
_SETTINGS: dict[type, set[str]] = {
    nn.InstanceNorm1d: {"affine", "eps", "track_running_stats"},
    nn.BatchNorm1d: set(),
    nn.LayerNorm: {"normalized_shape"},
    nn.Dropout1d: {"inplace"},
    nn.Dropout2d: {"inplace"},
}

ChildCall = tuple[str, tuple[Any, ...], dict[str, Any], int]
# Gives a child's plans for some arguments, which have the given number of frames.
PlansFor = Callable[[list[Any], int], list[Plan]]


class DoesNotRun(Refusal):
    """The host's code raised: the arguments were guessed wrong."""


class Prober:
    def __init__(
        self,
        module: nn.Module,
        called: Mapping[str, str],
        fused_children: Collection[str],
        attending_children: Mapping[str, PlansFor],
        reads: Callable[[nn.Module], Reads],
        confirmed_structures: set[Any],
    ) -> None:
        """`called` maps each child that a program would still call to its label for the report."""
        self.called, self.reads, self.confirmed_structures = called, reads, confirmed_structures
        self.fused_children, self.attending = fused_children, attending_children
        self.signature = Signature.of(module)
        self.names = {name for inner in module.modules() for name in reads(inner).names}
        self.twin = twin_of(module, called, self.names)
        self.widths = {size for parameter in self.twin.parameters() for size in parameter.shape}
        self.trials = Trials(self.twin, self.signature, self.widths)
        self.computed = {
            join(path, name)
            for path, inner in self.twin.named_modules()
            for name in vars(inner).get(MARK, ())
        }
        own = [
            inner
            for path, inner in self.twin.named_modules()
            if not any(f"{path}.".startswith(f"{outer}.") for outer in called)
        ]
        self._may_attend = any("softmax" in reads(inner).names for inner in own)
        self._own_reads, self._attributes = list(map(reads, own)), idioms.Attributes(own)
        self._numbers = idioms.numbers_of(own, reads)
        # The names of the attributes in which its attention keeps tables. They get no guards.
        self._caches: set[str] = set()
        self._cache_refusal: Refusal | None = None
        self.child_calls: list[ChildCall] = []
        # The calls that run but cannot be fused, and why.
        self.declined: list[tuple[Call, str]] = []
        self._confirmed: dict[Any, Plan] = {}
        self._recorded, self._min_frames = Recording(0), MIN_FRAMES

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
            ((call, MIN_FRAMES) for call in likeliest),
            ((call, min(long, MAX_FRAMES)) for call in likeliest),
            ((call, MIN_FRAMES) for call in guesses),
        ):
            try:
                plans = self.plans(call)
                break
            except DoesNotRun as failure:
                failures.append(failure)
        else:
            reason = f"it fails on the test inputs that were guessed for it, with {failures[0]}"
            raise at(line_of(failures[0]), DoesNotRun(reason))
        recorded, tried = self._recorded, [call]
        placeholders = zip(call, recorded.graph.find_nodes(op="placeholder"), strict=True)
        unused = [name for name, node in placeholders if not node.users]
        # A layer that is refused for one value of a switch may be fused for another.
        switches = unused or any(isinstance(given, str) for given in call.values())
        if plans[0].program.run is None and not switches:
            return plans
        # An attention module's strings name its stage and kind, and are not arguments.
        strings = set() if plans[0].program.regions else strings
        groups = calls.variations(call, unused, strings, recorded.inspects_arguments, widths)
        for group in ([other] for other in siblings) if siblings and not failures else groups:
            for other in (other for other in group if other not in tried):
                tried.append(other)
                with suppress(Refusal):
                    plans += [plan for plan in self.plans(other) if plan.program.run]
                    break
        return [plan for plan in plans if plan.program.run] or plans

    def plans(self, call: Call) -> list[Plan]:
        """Plans for training and evaluation, or one for both if no code reads `training`."""
        try:
            plans = self._plans(call)
        except Refusal as refusal:
            if not isinstance(refusal, DoesNotRun):
                self.declined.append((call, reason_of(refusal, self.twin)))
            raise
        if plans[0].program.run is None:
            reasons = [*plans[0].program.refused.values(), Refusal("it has no layer to fuse")]
            self.declined.append((call, reason_of(reasons[0], self.twin)))
        elif plans[0].reads_dtype and plans[0].program.masks:
            # The masks that are guessed first are floats, but hard ones are mostly boolean.
            with suppress(Refusal):
                other = self._plans(calls.with_boolean_masks(call))
                plans += [plan for plan in other if plan.program.run and plan.call != call]
        return plans

    def _plans(self, call: Call) -> list[Plan]:
        training = self._plan(call, training=True)
        if "training" not in training.state.names or training.program.run is None:
            return [training]
        evaluation = self._plan(call, training=False)
        if evaluation.program.run is None:
            reasons = evaluation.program.refused.values()
            raise next(iter(reasons), Refusal("its layers differ between training and evaluation"))
        return [training, evaluation]

    def _plan(self, call: Call, training: bool) -> Plan:
        self.trials.set_mode(training)
        key, frames = None, self._min_frames
        while True:
            try:
                recording = self._record(call, self.trials.distinct_length(frames))
                key = key or (training, _fingerprint(recording))
                if key in self._confirmed:
                    return replace(self._confirmed[key], call=call)
                self._mark_attention(recording)
                rough_ops = idioms.rough_ops(recording.graph) if recording.branches else set()
                program = rewrite(recording, self.fused_children, self.computed)
                if any(region.form for region in program.regions):
                    idioms.check_lengths(recording.length_tests, recording.frames, self.widths)
                break
            except NeedsFrames as need:
                frames = need.frames
                if frames > MAX_FRAMES:
                    raise Refusal("its window is too long to test") from need
        self._recorded = recording
        for path in program.constants:
            # If the host filled this table before, a longer video shows that it is only a cache.
            if path.rpartition(".")[2] in idioms.named(self._own_reads, "STORE_ATTR"):
                longer = max(frames, *operator.attrgetter(path)(self.twin).shape) + 1
                self._record_if_it_runs(
                    call, self.trials.distinct_length(min(longer, MAX_FRAMES)), None
                )
                recording.keeps_state = self._cache_refusal
        if any(path.rpartition(".")[2] in self._caches for path in program.paths):
            raise Refusal("it keeps state between calls")
        state = self._state(program if program.constants or program.absorbed else None)
        if "attention layer" in program.fused.values():
            # Torch's instance norm raises on a single frame.
            axis = next(iter(call.values())).axes.index(calls.FRAMES)
            recording.comparisons.append(SizeComparison(0, axis, operator.gt, 1, True))
        checker = Checker(state, program.paths)
        plan = Plan(call, program, state, checker, recording.comparisons, recording.reads_dtype)
        plan.one_video = program.one_video
        # If only single ops were replaced, an earlier check of the same structure covers this
        # module.
        only_parts = not (program.fused or recording.reads_sizes)
        structure = (type(self.twin), training, *(node.target for node in recording.graph.nodes))
        if program.run is not None and not (only_parts and structure in self.confirmed_structures):
            try:
                self.trials.set_mode(training)
                record = functools.partial(self._record_if_it_runs, call)
                confirm_windows(plan, recording, rough_ops, self.trials.check, record)
                self.trials.confirm(plan, training, recording)
            finally:
                self._attributes.restore()
            self.confirmed_structures.add(structure)
        self._confirmed[key] = plan
        return plan

    def _record_if_it_runs(self, call: Call, frames: int, values: Any) -> Recording | None:
        with suppress(DoesNotRun, NeedsFrames):
            return self._record(call, frames, values)
        return None

    def _record(self, call: Call, frames: int, values: list[Any] | None = None) -> Recording:
        """Records a first call, and leaves the twin's attributes as they were."""
        self._attributes.restore()
        try:
            recording = self._record_once(call, frames, values)
            if recording.foreign:
                # A tensor that is not made anew could be changed unseen.
                self._attributes.restore()
                kept = {n.meta["storage"] for n in self._record_once(call, frames, values).foreign}
                for node in (node for node in recording.foreign if node.meta["storage"] in kept):
                    raise recording.foreign[node]
            return recording
        finally:
            self._attributes.restore()

    def _record_once(self, call: Call, frames: int, values: list[Any] | None) -> Recording:
        state, recorder = self._state(), Recorder(self.twin, self.called, frames, self._may_attend)
        try:
            recording = recorder.record(self.signature, call, values)
        except (Refusal, NeedsFrames):
            self.child_calls += [(*seen, frames) for seen in recorder.recording.child_calls]
            raise
        except Exception as error:
            raise DoesNotRun(first_line(error)) from error
        self.child_calls += [(*seen, frames) for seen in recording.child_calls]
        recording.numbers = self._numbers
        if (after := self._state()) != state:
            refusal = self._keeps_state(state, after)

            def run() -> None:
                with OnCpu():
                    self.signature.call(self.twin.forward, calls.make(call, 1, frames))

            found = self._attributes.caches(run, self._own_reads) if self._may_attend else set()
            if found <= self._caches:
                raise refusal
            self._caches, self._cache_refusal = self._caches | found, refusal
            self._attributes.restore()
            return self._record_once(call, frames, values)
        recording.keeps_state = self._cache_refusal
        # `range(frames)` reads its bound without calling any method of Size.
        recording.branches_on_length |= recording.reads_length and "range" in state.names
        return recording

    def _keeps_state(self, before: State, after: State) -> Refusal:
        outside = [
            name
            for old, (_, name, guard) in zip(before.outside, after.outside, strict=False)
            if old[2] != guard
        ]
        name = first_difference(before.module, after.module) or next(iter(outside), "")
        attribute = name.rpartition(".")[2]
        lines = [
            f"{function.__code__.co_filename}:{instruction.positions.lineno}"
            for module in self.twin.modules()
            for function in self.reads(module).functions
            for instruction in dis.get_instructions(function)
            if instruction.opname in ("STORE_ATTR", "STORE_GLOBAL")
            and instruction.argval == attribute
            and instruction.positions
        ]
        reason = "it keeps state between calls" + f", in `{name}`" * bool(name)
        return at(next(iter(lines), None), Refusal(reason))

    def _mark_attention(self, recording: Recording) -> None:
        """Marks each call of a child that is ASFormer's attention and nothing else."""
        attending = self.attending
        for node in recording.graph.nodes:
            if kind(node) != "module" or node.meta["scope"][-1] not in attending:
                continue
            child = node.meta["module"]
            arguments = Signature.of(child).bind(node.args, node.kwargs)
            if arguments is None or node.meta["label"] != type(child).__name__:
                continue
            values = [a.meta.get("tensor") if isinstance(a, Node) else a for a in arguments]
            for plan in attending[node.meta["scope"][-1]](values, recording.frames):
                whole = plan.program.attention
                if (
                    whole
                    and not (plan.comparisons or plan.reads_dtype)
                    and plan.checker.holds(child)
                ):
                    node.meta["attention"] = ChildAttention(node, whole, arguments, plan.one_video)

    def _state(self, program: Program | None = None) -> State:
        def reads(module: nn.Module) -> Reads:
            if program is not None and type(module) in _SETTINGS:
                return Reads(_SETTINGS[type(module)])
            own = self.reads(module)
            return Reads(own.names - self._caches, own.strings - self._caches, own.functions)

        if program is None:
            return TwinWalk(self.twin, self.called, reads).state
        called = self.called.keys() - program.absorbed
        return TwinWalk(self.twin, called, reads, program.constants).state


def _fingerprint(recording: Recording) -> Any:
    nodes = recording.graph.nodes
    code = tuple((node.target, repr(node.args), repr(node.kwargs)) for node in nodes)
    # An argument that only a child reads cannot change this module's program.
    used = [n for n in nodes if n.op == "placeholder" and any(kind(u) != "module" for u in n.users)]
    inputs = tuple((shape(node), value(node).dtype) for node in used)
    return code, inputs, tuple(recording.comparisons), recording.reads_dtype
