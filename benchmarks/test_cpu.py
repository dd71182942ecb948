"""pytest benchmarks/ --benchmark. A test's name is that of its table in docs/performance.md."""

import pytest

from benchmarks import host_work, peer_work, prediction_work, processes, work
from benchmarks.peer_work import REFERENCE
from benchmarks.work import COMPILED
from tests.support.shared import shared

pytestmark = pytest.mark.benchmark(disable_gc=True)


@pytest.mark.parametrize("frames", [1000, 6000])
def test_ops_ltam(measure, frames):
    forms = ["FFT", "conv1d", "unfold"]
    measure(f"LTAM, T={frames}", work.ltam, forms, frames, memory=frames == 6000, least=9)


@pytest.mark.parametrize("channels", [32, 64, 128, 256, 512])
def test_ops_layer(measure, channels):
    forms = ["eager", COMPILED] if channels == 64 else ["eager"]
    measure(f"Layer, C={channels}", work.layer, forms, 6000, channels, memory=channels == 64)


@pytest.mark.parametrize("block", [4, 16, 64, 512])
def test_ops_block_attention(measure, block):
    title = f"ASFormer's attention, b={block}"
    measure(title, peer_work.block_attention, ["bmm", "SDPA"], 6000, block)


def test_ops_gtam(measure):
    measure("GTAM", peer_work.gtam, [REFERENCE], 6000, memory=True)


def test_ops_dual_layer(measure):
    measure("Dual layer", peer_work.dual_layer, [REFERENCE], 6000)


def test_ops_loss(measure):
    measure("Loss of four stages", peer_work.loss, [REFERENCE], 6000)


def test_steps_dass(measure):
    measure("DASS", work.step, ["FFT", COMPILED], (6000,), least=15)


def test_steps_dass_short(measure):
    measure("DASS, T=1000", work.step, ["FFT"], (1000,), seconds=10)


def test_steps_dass_real_lengths(measure):
    files = shared("data/labels_50salads/groundTruth").iterdir()
    # The published recipe reads every second frame.
    lengths = sorted(len(file.read_text().splitlines()) // 2 for file in files)
    measure("DASS, five 50 Salads lengths", work.step, ["FFT"], tuple(lengths[4::10]), least=3)


def test_steps_mstcn(measure):
    measure("MS-TCN", work.step, ["eager"], (6000,), "mstcn")


@pytest.mark.parametrize("name", ["MS-TCN++", "ASRF", "ASFormer"])
def test_steps_peer(measure, name):
    model = name.lower().replace("-", "").replace("++", "2")
    measure(name, peer_work.peer_step, [REFERENCE], 6000, model, least=7)


@pytest.mark.parametrize("frames", [1000, 6000, 20_000, 60_000])
def test_lengths_dass(measure, frames):
    # As listed, the longest takes 11 GB.
    forms = ["FFT", "unfold"] if frames < 60_000 else ["FFT"]
    least = 3 if frames < 20_000 else 1
    measure(f"T={frames}", work.step, forms, (frames,), threads=[1], memory=True, least=least)


def test_scaling_dass(measure):
    def step(form):
        return work.step(work.FUSED, (6000 if form == work.FUSED else 60_000,))

    measure("Ten times the length", step, ["T=60000"], threads=[1], least=9)


@pytest.mark.parametrize("name", host_work.HOSTS)
def test_hosts_step(measure, name):
    measure(name, host_work.step, ["host"], 6000, name, least=3)


@pytest.mark.parametrize("name", host_work.HOSTS)
def test_hosts_accelerate(measure, name):
    measure(
        f"`accelerate` on {name}", host_work.patching, [], name, threads=[1], least=3, seconds=0
    )


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("frames", [1, 10, 100, 1000])
@pytest.mark.parametrize("channels", [1, 8, 32, 64, 256, 512])
def test_sweep_layer(measure, channels, frames, layout):
    title = f"Layer, C={channels}, T={frames}, channels {layout}"
    measure(title, work.layer, ["eager"], frames, channels, layout == "last", seconds=0)


@pytest.mark.parametrize("name", ["dass", "mstcn"])
def test_prediction_whole(measure, name):
    measure(f"`{name}`, T=6000", prediction_work.inference, ["ONNX Runtime"], 6000, name, seconds=8)


@pytest.mark.parametrize("size", [1, 100])
def test_prediction_stream(measure, size):
    title = f"Stream of 1000 frames, {size} at a time"
    measure(title, prediction_work.stream, [], size, threads=[1])


@pytest.mark.parametrize(
    "case",
    [("dass", 64, 10**5), ("dass", 64, 10**6), ("dass", 2048, 200_000), ("asformer", 64, 10**6)],
    ids=str,
)
def test_prediction_long_video(benchmark, report, tmp_path, case):
    report(benchmark.pedantic(processes.long_video, (*case, tmp_path)))


def test_training_gtea(benchmark, report, tmp_path):
    data = shared("data/gtea_spatialcnn_split1")
    report(benchmark.pedantic(processes.training, ("50 epochs on GTEA split 1", data, tmp_path)))
