"""pytest benchmarks/ --benchmark"""

import pytest

from benchmarks import host_work, peer_work, prediction_work, work
from benchmarks.peer_work import REFERENCE
from benchmarks.work import COMPILED, FUSED
from tests.support.shared import shared

pytestmark = pytest.mark.benchmark(min_rounds=5, max_time=2, disable_gc=True)


@pytest.mark.parametrize("form", [FUSED, "FFT", "conv1d", "unfold"])
@pytest.mark.parametrize("frames", [1000, 6000])
def test_ltam(measure, frames, form):
    measure(f"LTAM, T={frames}", work.ltam, form, frames, memory=frames == 6000)


@pytest.mark.parametrize("form", [FUSED, "eager", COMPILED])
@pytest.mark.parametrize("frames", [1000, 6000])
def test_layer(measure, frames, form):
    measure(f"Layer, T={frames}", work.layer, form, frames, memory=frames == 6000)


@pytest.mark.parametrize("form", [FUSED, "eager"])
@pytest.mark.parametrize("channels", [32, 128, 256, 512])
def test_layer_width(measure, channels, form):
    measure(f"Layer, T=6000, C={channels}", work.layer, form, 6000, channels)


@pytest.mark.parametrize(
    ("frames", "form"),
    [(1000, form) for form in (FUSED, "FFT")]
    + [(6000, form) for form in (FUSED, "FFT", COMPILED, "conv1d", "unfold")],
)
def test_dass_step(measure, frames, form):
    measure(f"DASS step, T={frames}", work.step, form, (frames,), memory=frames == 6000)


@pytest.mark.parametrize("form", [FUSED, "FFT"])
def test_dass_steps_at_real_lengths(measure, form):
    files = shared("data/labels_50salads/groundTruth").iterdir()
    # The published recipe reads every second frame.
    lengths = sorted(len(file.read_text().splitlines()) // 2 for file in files)
    measure("DASS, five 50 Salads lengths", work.step, form, tuple(lengths[4::10]))


@pytest.mark.parametrize("form", [FUSED, "eager"])
def test_mstcn_step(measure, form):
    measure("MS-TCN step, T=6000", work.step, form, (6000,), "mstcn")


@pytest.mark.parametrize("form", [FUSED, "bmm", "SDPA"])
@pytest.mark.parametrize("block", [4, 8, 16, 32, 64, 128, 256, 512])
def test_block_attention(measure, block, form):
    measure(f"ASFormer's attention, b={block}", peer_work.block_attention, form, 6000, block)


@pytest.mark.parametrize("form", [FUSED, REFERENCE])
@pytest.mark.parametrize("frames", [6000, 60_000])
def test_gtam(measure, threads, frames, form):
    if frames > 6000 and (form != FUSED or threads > 1):
        pytest.skip("it takes minutes, and is here for the fused form's memory")
    measure(f"GTAM, T={frames}", peer_work.gtam, form, frames, memory=True, once=frames > 6000)


@pytest.mark.parametrize("form", [FUSED, REFERENCE])
def test_dual_layer(measure, form):
    measure("Dual layer", peer_work.dual_layer, form, 6000)


@pytest.mark.parametrize("form", [FUSED, REFERENCE])
def test_loss(measure, form):
    measure("Loss of four stages", peer_work.loss, form, 6000)


@pytest.mark.parametrize("form", [FUSED, REFERENCE])
@pytest.mark.parametrize("name", ["mstcn2", "asrf", "asformer"])
def test_peer_step(measure, name, form):
    measure(f"{name} step", peer_work.peer_step, form, 6000, name)


@pytest.mark.parametrize("form", [FUSED, "host"])
@pytest.mark.parametrize("name", host_work.HOSTS)
def test_accelerated_step(measure, name, form):
    measure(f"Accelerated {name}", host_work.step, form, 6000, name)


@pytest.mark.parametrize("name", host_work.HOSTS)
def test_accelerate_itself(measure, name):
    measure(f"accelerate({name})", host_work.patching, FUSED, name)


@pytest.mark.parametrize("size", [1, 100])
def test_stream(measure, threads, size):
    if threads > 1:
        pytest.skip("a stream uses one core")
    measure(f"Stream of 1000 frames, {size} at a time", prediction_work.stream, FUSED, size)
