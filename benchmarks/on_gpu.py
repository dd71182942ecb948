"""A piece of work on a GPU: on each backend, and with and without a CUDA graph."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import dass_kernels as dk
from benchmarks.work import FUSED, GRAPH, Work
from dass_kernels.replay.capture import CudaRecorder

BACKENDS = ("cuda", "triton")
REPLAY = "fused, `replay`"
_BURST_SECONDS = 0.01


def forms(
    make: Callable[[str], Work], baselines: Sequence[str], backends: Sequence[str], graphs: bool
) -> dict[str, Work]:
    """`FUSED` lets each op choose its backend. Each form's result is checked before it is timed."""
    works = {form: make(form) for form in (FUSED, *baselines)}
    for name in backends:
        work, named = make(FUSED), dk.backend(name)
        works[name] = dataclasses.replace(work, run=named(work.run), check=named(work.check))
    for work in works.values():
        work.check()
    if not torch.cuda.is_available():  # a rehearsal
        return works
    if graphs:
        works |= {form + GRAPH: _replayed(work) for form, work in works.items()}
    return {form: _in_bursts(work) for form, work in works.items()}


def recorded_in_both_modes(
    loss: Callable[..., Tensor], model: nn.Module, *inputs: Tensor
) -> Callable[..., Tensor]:
    """`dk.replay` of `loss`, ready to be checked without dropout and timed with it."""
    replayed = dk.replay(loss, model)
    for training in (False, True) if torch.cuda.is_available() else ():
        model.train(training)
        for _ in range(4):
            replayed(*inputs).backward()
        assert replayed.refused is None, replayed.refused
    assert replayed.replays or not torch.cuda.is_available()
    return replayed


def _replayed(work: Work) -> Work:
    recorder = CudaRecorder()
    for _ in range(3):
        recorder.warm_up(work.run)
    replay = recorder.record(work.run)
    # The graph holds the addresses of the work's tensors, so the work must live as long.
    return dataclasses.replace(work, run=lambda alive=work: replay())


def _in_bursts(work: Work) -> Work:
    """Wall time with the card drained, so that the host's time counts as users feel it."""

    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work.run()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    burst(2)
    calls = max(1, int(2 * _BURST_SECONDS / burst(2)))
    return Work(lambda: burst(calls), work.check, repeats=calls * work.repeats)
