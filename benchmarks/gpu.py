"""Times both GPU backends beside eager PyTorch, the FFT form and torch.compile.

    python -m benchmarks.gpu --out build/gpu-check.md

With --rehearse it runs small cases on emulated kernels, to try the script without a GPU.
"""

import argparse
import contextlib
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import gpu_work, summary
from benchmarks.work import Work


@dataclass(frozen=True)
class Case:
    title: str
    form: str
    make: gpu_work.Maker


def cases(sizes: gpu_work.Sizes) -> Iterator[Case]:
    """The forms that need Inductor come last, so that running out of time loses only them."""
    ltam, layer, step = gpu_work.ltam, gpu_work.layer, gpu_work.step
    attention = gpu_work.attention
    for videos in (1, sizes.videos):
        for form in (*gpu_work.FUSED, "FFT", *(["unfold"] if videos == 1 else [])):
            yield Case(f"LTAM, B={videos}", form, lambda f=form, b=videos: ltam(f, b, sizes))
    for form in (*gpu_work.FUSED, "eager"):
        yield Case("Layer", form, lambda f=form: layer(f, sizes))
    replayed = [f"{name} graphs{kind}" for name in gpu_work.FUSED for kind in ("", " bfloat16")]
    for form in (*replayed, *gpu_work.FUSED, "eager", "eager graphs"):
        yield Case("DASS step", form, lambda f=form: step(f, sizes))
    for form in ("triton", "bmm", "SDPA"):
        yield Case("ASFormer's attention, b=64", form, lambda f=form: attention(f, sizes))
    for form in ("triton graphs", "reference"):
        yield Case("ASFormer step", form, lambda f=form: gpu_work.asformer_step(f, sizes))
    yield Case("Layer", "torch.compile", lambda: layer("torch.compile", sizes))
    yield Case("DASS step", "torch.compile graphs", lambda: step("torch.compile graphs", sizes))


def median_seconds(work: Work, device: torch.device, budget: float) -> float:
    """Wall time with the device drained, so that launch overhead counts as users feel it."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work.run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    if budget == 0:
        return timed(1)
    timed(3)
    calls = max(1, int(budget / 7 / timed(3)))
    return statistics.median(timed(calls) for _ in range(7))


def report(heading: str, results: list[tuple[Case, float | str]]) -> str:
    cells = [["Work", "Form", "ms", "Against the fastest baseline"]]
    for title in dict.fromkeys(case.title for case, _ in results):
        group = [(case.form, result) for case, result in results if case.title == title]
        baselines = [
            result
            for form, result in group
            if form.split()[0] not in gpu_work.FUSED and isinstance(result, float)
        ]
        for form, result in group:
            if isinstance(result, str):
                cells.append([title, form, result, ""])
            else:
                ratio = f"{min(baselines) / result:.2f}×" if baselines else ""
                cells.append([title, form, f"{result * 1e3:.3f}", ratio])
    return "\n".join([heading, "", *summary.markdown(cells), ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if arguments.rehearse:
        sizes, heading = gpu_work.REHEARSAL, "A rehearsal on the CPU. These are not GPU figures."
    elif torch.cuda.is_available():
        sizes = gpu_work.STANDARD
        heading = (
            f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Medians, forward and "
            f"backward, T={sizes.frames}; steps are the mean over lengths {sizes.lengths}. "
            "float32 with TF32 convolutions, as torch defaults to, unless named."
        )
    else:
        parser.error("there is no GPU; pass --rehearse to try the script on the CPU")

    results: list[tuple[Case, float | str]] = [(case, "not run") for case in cases(sizes)]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for index, (case, _) in enumerate(results):
        backend = case.form.split()[0]
        try:
            with (
                gpu_work.running(backend) if backend in gpu_work.FUSED else contextlib.nullcontext()
            ):
                work = case.make()
                work.check()
                seconds = median_seconds(work, sizes.device, 0 if arguments.rehearse else 0.5)
            results[index] = (case, seconds / work.repeats)
        except Exception:
            # GPU time is scarce, so one failure must not cost the other figures.
            traceback.print_exc()
            results[index] = (case, "FAILED")
        arguments.out.write_text(report(heading, results), encoding="utf-8")
    return any(result == "FAILED" for _, result in results)


if __name__ == "__main__":
    sys.exit(main())
