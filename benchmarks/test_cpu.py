"""pytest benchmarks/ --benchmark"""

import pytest

from benchmarks.work import COMPILED, FUSED
from tests.support.shared import shared

pytestmark = pytest.mark.benchmark(min_rounds=5, max_time=2, disable_gc=True)


@pytest.mark.parametrize("form", [FUSED, "FFT", "conv1d", "unfold"])
@pytest.mark.parametrize("frames", [1000, 6000])
def test_ltam(measure, frames, form):
    measure(f"LTAM, T={frames}", "ltam", form, frames, memory=frames == 6000)


@pytest.mark.parametrize("form", [FUSED, "eager", COMPILED])
@pytest.mark.parametrize("frames", [1000, 6000])
def test_layer(measure, frames, form):
    measure(f"Layer, T={frames}", "layer", form, frames, memory=frames == 6000)


@pytest.mark.parametrize("form", [FUSED, "eager"])
@pytest.mark.parametrize("channels", [32, 128, 256, 512])
def test_layer_width(measure, channels, form):
    measure(f"Layer, T=6000, C={channels}", "layer", form, 6000, channels)


@pytest.mark.parametrize(
    ("frames", "form"),
    [(1000, form) for form in (FUSED, "FFT")]
    + [(6000, form) for form in (FUSED, "FFT", COMPILED, "conv1d", "unfold")],
)
def test_dass_step(measure, frames, form):
    measure(f"DASS step, T={frames}", "step", form, (frames,), memory=frames == 6000)


@pytest.mark.parametrize("form", [FUSED, "FFT"])
def test_dass_steps_at_real_lengths(measure, form):
    files = shared("data/labels_50salads/groundTruth").iterdir()
    # The published recipe reads every second frame.
    lengths = sorted(len(file.read_text().splitlines()) // 2 for file in files)
    measure("DASS, five 50 Salads lengths", "step", form, tuple(lengths[4::10]))


@pytest.mark.parametrize("form", [FUSED, "eager"])
def test_mstcn_step(measure, form):
    measure("MS-TCN step, T=6000", "step", form, (6000,), "mstcn")
