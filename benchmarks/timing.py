"""Times the forms of one piece of work in turns, so that a machine's drift reaches all alike."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from benchmarks import machine
from benchmarks.summary import Row
from benchmarks.work import COMPILED, FUSED, GRAPH, Work

_SHORT_SECONDS = 0.03


class Turns:
    def __init__(self, works: Mapping[str, Work], threads: Sequence[int]) -> None:
        """A GPU's work has the one thread count 0."""
        self.works = works
        # A compiled graph holds the number of threads that it was compiled with.
        self.cases = [(f, n) for n in threads for f in works if n <= 1 or f != COMPILED]
        self.seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
        self.peaks: dict[int, list[float]] = defaultdict(list)

    def round(self) -> None:
        for form, threads in self.cases:
            torch.set_num_threads(threads or 1)
            work = self.works[form]
            if form == FUSED and work.flops and threads:
                self.peaks[threads].append(machine.fma_peak())
            times = [_timed(work)]
            # The first of several short calls finds another form's data in the cache.
            while sum(times) < _SHORT_SECONDS or (
                len(times) == 1 and times[0] < 5 * _SHORT_SECONDS
            ):
                times.append(_timed(work))
            self.seconds[form, threads].append(statistics.median(times[1:] or times))

    def forget(self) -> None:
        self.seconds.clear()
        self.peaks.clear()

    def rows(self, title: str) -> list[Row]:
        def ratio(case: tuple[str, int], other: tuple[str, int]) -> float:
            pairs = zip(self.seconds[case], self.seconds[other], strict=True)
            return statistics.median(first / second for first, second in pairs)

        rows = []
        for case in self.cases:
            form, threads = case
            row = Row(title, form, threads, statistics.median(self.seconds[case]))
            row.against_fused = ratio(case, (FUSED + GRAPH * form.endswith(GRAPH), threads))
            if threads > 1:
                row.against_one_thread = ratio((form, 1), case)
            if form == FUSED and self.peaks[threads]:
                row.peak_flops = statistics.median(self.peaks[threads])
                row.share = self.works[form].flops / row.seconds / row.peak_flops
            rows.append(row)
        return rows


def _timed(work: Work) -> float:
    start = time.perf_counter()
    work.run()
    return (time.perf_counter() - start) / work.repeats
