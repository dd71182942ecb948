"""Training in other processes: under torchrun, and killed."""

import dataclasses
import json
import subprocess
import sys
import time

import pytest
import torch

from dass.runs.record import SegmentationFolder
from dass.training import train
from testing.models import without_dropout
from tests.stack.conftest import assert_same_weights, weights


def train_command(config, out):
    path = out.with_suffix(".json")
    path.write_text(json.dumps(dataclasses.asdict(config)))
    return ["-m", "dass", "train", "--config", path, "--out", out, "--resume", "--device", "cpu"]


@pytest.mark.parametrize(("model", "accumulate"), [("dass", 1), ("bcn", 2)])
def test_two_processes_train_as_one_does_on_the_same_total_batch(
    config, tmp_path, model, accumulate
):
    """There are five videos, so one process has none in the last step."""
    config = dataclasses.replace(config, model=model, options=without_dropout(model), epochs=2)
    train(dataclasses.replace(config, batch_size=2 * accumulate), tmp_path / "one", device="cpu")
    command = train_command(dataclasses.replace(config, accumulate=accumulate), tmp_path / "two")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run([*torchrun, *local, *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("last epoch") == 1 and "in 2 processes" in result.stderr
    assert "deprecated" not in result.stderr
    # One step moves a weight by about 5e-4.
    torch.testing.assert_close(
        weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=5e-5
    )
    one, two = (
        SegmentationFolder(tmp_path / name).read_results()["losses"] for name in ("one", "two")
    )
    assert two == pytest.approx(one, rel=1e-4)


def test_a_killed_run_resumes_to_the_same_weights(config, tmp_path):
    torch.set_num_threads(1)
    config, out = dataclasses.replace(config, epochs=40), tmp_path / "killed"
    command = [sys.executable, *train_command(config, out), "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        # As near as can be to the middle of a write.
        while not (out / "checkpoint.safetensors").exists() or not list(out.glob(".*.partial")):
            assert process.poll() is None
            time.sleep(0.0002)
        process.kill()
    assert 0 < SegmentationFolder(out).epochs_trained() < 40
    train(config, out, resume=True, device="cpu")
    train(config, tmp_path / "whole", device="cpu")
    assert_same_weights(out, tmp_path / "whole")
