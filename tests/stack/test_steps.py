"""Length buckets and replayed steps. Without a GPU, a stand-in replays by calling."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dass
from benchmarks import launches
from dass.training import train, trainer
from dass.training.steps import GRANULE, bucket_for, choose_buckets
from testing.models import SMALL_MODELS, without_dropout
from testing.recorder import ReplayByCalling
from testing.targets import tf32


def padded_frames(lengths, buckets):
    return sum(bucket_for(length, buckets) for length in lengths)


@given(lengths=st.lists(st.integers(1, 3000), min_size=1, max_size=10), most=st.integers(1, 4))
def test_buckets_hold_every_video_in_the_fewest_frames(lengths, most):
    buckets = choose_buckets(lengths, most)
    assert len(buckets) <= most and buckets == sorted(set(buckets))
    for length in lengths:
        assert bucket_for(length, buckets) == min(size for size in buckets if size >= length)
    *sizes, longest = sorted({-(-length // GRANULE) * GRANULE for length in lengths})
    assert padded_frames(lengths, buckets) == min(
        padded_frames(lengths, [*others, longest])
        for others in itertools.combinations(sizes, min(most - 1, len(sizes)))
    )


@pytest.fixture
def recorder(monkeypatch):
    recorder = ReplayByCalling()
    if not torch.cuda.is_available():
        monkeypatch.setattr(trainer, "recorder_for", lambda device: recorder)
    return recorder


def weights(run):
    return dass.load(run, "cpu").model.state_dict()


@pytest.mark.parametrize(
    ("name", "batch_size"), [("dass", 1), ("dass", 2), ("mstcn2", 2), ("bcn", 2), ("edtcn", 2)]
)
def test_replayed_steps_train_as_plain_ones_do(config, tmp_path, recorder, name, batch_size):
    config = replace(config, model=name, options=without_dropout(name), batch_size=batch_size)
    with tf32(False):
        train(config, tmp_path / "plain", graphs=False)
        assert recorder.recorded == 0
        train(config, tmp_path / "replayed")
    assert torch.cuda.is_available() or recorder.recorded > 1
    # One step moves a weight by about 5e-4.
    torch.testing.assert_close(
        weights(tmp_path / "replayed"), weights(tmp_path / "plain"), rtol=0, atol=5e-5
    )


def test_recording_again_after_a_stop_changes_nothing(config, tmp_path, recorder):
    train(config, tmp_path / "whole")
    train(replace(config, epochs=1), tmp_path / "resumed")
    train(config, tmp_path / "resumed", resume=True)
    torch.testing.assert_close(
        weights(tmp_path / "resumed"), weights(tmp_path / "whole"), rtol=0, atol=0
    )


def test_bfloat16_trains_float32_weights(config, run, tmp_path):
    train(replace(config, precision="bfloat16"), tmp_path / "half")
    half, full = weights(tmp_path / "half"), weights(run)
    torch.testing.assert_close(half, full, rtol=0, atol=5e-3)
    assert not torch.equal(half["stage1.conv_in.weight"], full["stage1.conv_in.weight"])


@pytest.mark.without_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_dass_step_on_a_gpu_never_waits_and_has_few_launches(dtype):
    counts = launches.Counts("dass", dtype)
    assert not any(counts.torch[name] for name in launches.WAITS)
    assert counts.native_calls == {"stage": 8, "loss": 1, "scale": 1, "adam": 1}
    assert counts.cuda > 84 and counts.triton["_convolve"] == 2
    assert counts.total <= 135 and counts.torch.total() <= 10


@pytest.mark.without_gpu
@pytest.mark.parametrize(("name", "most"), [("mstcn2", 135), ("asformer", 480)])
def test_the_other_models_steps_have_few_launches(name, most):
    counts = launches.Counts(name)
    assert not any(counts.torch[name] for name in launches.WAITS)
    assert 84 < counts.total <= most


def test_diffacts_step_is_recorded_and_facts_is_not(config, tmp_path, recorder):
    for name in ("fact", "diffact"):
        assert recorder.recorded == 0
        train(replace(config, model=name, options=SMALL_MODELS[name]), tmp_path / name)
    assert torch.cuda.is_available() or recorder.recorded > 0
