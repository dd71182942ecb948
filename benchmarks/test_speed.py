"""pytest benchmarks/ --benchmark. A test's name begins with its topic in docs/performance.md.

With a GPU, those marked `gpu` run there too, and their table is in docs/gpu.md.
`-k "gpu and not cpu"` selects them.
"""

import pytest
import torch

from benchmarks import host_work, launches, on_gpu, peer_work, prediction_work, processes, work
from benchmarks.peer_work import REFERENCE
from benchmarks.summary import Row
from benchmarks.work import COMPILED, FUSED
from testing.shared import shared

pytestmark = pytest.mark.benchmark(disable_gc=True)
gpu, gpu_only = pytest.mark.gpu, pytest.mark.gpu(only=True)


@gpu
def test_steps_dass(measure, place, sized):
    # On a GPU, torch.compile has its turn at the end.
    forms = ["FFT", COMPILED] if place == "cpu" else ["FFT"]
    measure("DASS", work.step, forms, (sized(6000),), least=15)


@gpu
def test_steps_dass_short(measure, sized):
    measure("DASS, T=1000", work.step, ["FFT"], (sized(1000),), seconds=10)


@gpu_only
def test_steps_dass_batch(measure, sized):
    measure("DASS, batch 16", work.step, ["FFT"], (sized(6000),), "dass", sized(16, 2))


@gpu_only
def test_steps_dass_bfloat16(measure, sized):
    measure("DASS, bfloat16", work.step, ["FFT"], (sized(6000),), "dass", 1, torch.bfloat16)


@gpu_only
def test_steps_dass_inference(measure, sized):
    measure("DASS inference", work.inference, ["FFT"], sized(6000))


def test_steps_dass_real_lengths(measure):
    files = shared("data/labels_50salads/groundTruth").iterdir()
    # The published recipe reads every second frame.
    lengths = sorted(len(file.read_text().splitlines()) // 2 for file in files)
    measure("DASS, five 50 Salads lengths", work.step, ["FFT"], tuple(lengths[4::10]), least=3)


@gpu
def test_steps_mstcn(measure, sized):
    measure("MS-TCN", work.step, ["eager"], (sized(6000),), "mstcn", backends=[])


@gpu
@pytest.mark.parametrize("name", ["MS-TCN++", "ASRF", "ASFormer"])
def test_steps_peer(measure, sized, name):
    model = name.lower().replace("-", "").replace("++", "2")
    measure(name, peer_work.peer_step, [REFERENCE], sized(6000), model, least=7, backends=[])


@gpu
@pytest.mark.parametrize("frames", [1000, 6000])
def test_ops_ltam(measure, place, sized, frames):
    # A GPU would take the form with conv1d in TF32, which is too coarse for the scores.
    forms = ["FFT", "conv1d", "unfold"] if place == "cpu" else ["FFT", "unfold"]
    measure(
        f"LTAM, T={frames}", work.ltam, forms, sized(frames, 200), memory=frames == 6000, least=9
    )


@gpu
@pytest.mark.parametrize("channels", [32, 64, 128, 256, 512])
def test_ops_layer(measure, place, sized, channels):
    forms = ["eager", COMPILED] if (channels, place) == (64, "cpu") else ["eager"]
    title = f"Layer, C={channels}"
    measure(title, work.layer, forms, sized(6000), sized(channels, 128), memory=channels == 64)


@gpu
@pytest.mark.parametrize("norm", [None, "batch"])
def test_ops_conv_block(measure, sized, norm):
    title = "Block with batch norm" if norm else "Block with dropout and a sum"
    measure(title, work.block, ["eager"], sized(6000), norm, backends=[])


@gpu_only
def test_ops_ltam_batches(measure, sized):
    measure("LTAM, batch 32", work.ltam, ["FFT"], sized(6000, 200), sized(32, 2))


@gpu_only
def test_ops_layer_batches(measure, sized):
    measure("Layer, batch 32", work.layer, ["eager"], sized(6000), 64, False, sized(32, 2))


@gpu
@pytest.mark.parametrize("block", [4, 16, 64, 512])
def test_ops_block_attention(measure, sized, block):
    title, forms = f"ASFormer's attention, b={block}", ["bmm", "SDPA"]
    measure(title, peer_work.block_attention, forms, sized(6000), block, backends=[])


@gpu
@pytest.mark.parametrize(
    ("name", "title", "forms"),
    [
        ("taps", "DiffAct's attention, 5 taps", ["slices"]),
        ("blocks", "LTContext's attention, blocks of 64", ["bmm", "SDPA"]),
        ("stride", "LTContext's attention, every 64th frame", ["bmm", "SDPA"]),
    ],
)
def test_ops_other_attention(measure, sized, name, title, forms):
    measure(title, peer_work.other_attention, forms, sized(6000), name, backends=[])


@gpu
def test_ops_gtam(measure, sized):
    measure("GTAM", peer_work.gtam, [REFERENCE], sized(6000), memory=True, backends=["triton"])


@gpu
def test_ops_dual_layer(measure, sized):
    measure("Dual layer", peer_work.dual_layer, [REFERENCE], sized(6000))


@gpu
def test_ops_loss(measure, sized):
    measure("Loss of four stages", peer_work.loss, [REFERENCE], sized(6000))


@gpu
def test_ops_asrf_loss(measure, sized):
    forms = ["eager", REFERENCE]
    measure("ASRF's class loss", peer_work.asrf_loss, forms, sized(6000), backends=[])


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


@gpu
@pytest.mark.parametrize("name", host_work.HOSTS)
def test_hosts_step(measure, place, sized, name):
    # A user's own loop has no graph, unless it uses `replay`.
    forms = ["host"] if place == "cpu" else ["host", on_gpu.REPLAY]
    measure(name, host_work.step, forms, sized(6000), name, least=3, backends=[], graphs=False)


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


@pytest.mark.parametrize("name", launches.MODELS)
def test_launches_stubbed(benchmark, report, name):
    seconds = benchmark.pedantic(launches.host_seconds, (name,))
    report([Row(f"`{name}`: the host's part of a GPU step", FUSED, 1, seconds)])


# These come last, so that a run that is short of time loses only them.
@gpu_only
def test_compiled_layer(measure, sized):
    measure("Layer, compiled", work.layer, [COMPILED], sized(6000), backends=[])


@gpu_only
def test_compiled_step(measure, sized):
    measure("DASS, compiled", work.step, [COMPILED], (sized(6000),), backends=[])
