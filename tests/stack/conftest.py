from dataclasses import dataclass

import pytest
import torch

from dass.cli import main
from dass.data import write_synthetic_data
from dass.training import TrainConfig, load, train
from testing.models import SMALL
from tests.stack.lab import write_lab


@pytest.fixture
def data(tmp_path):
    """Five training videos, synthetic-01 to 05, and one test video."""
    write_synthetic_data(tmp_path / "data", videos=6, channels=10, actions=4)
    return tmp_path / "data"


@pytest.fixture
def config(data):
    return TrainConfig(str(data), options=SMALL, epochs=3)


@pytest.fixture
def run(config, tmp_path):
    train(config, tmp_path / "run")
    return tmp_path / "run"


@dataclass
class Result:
    code: int
    out: str
    err: str

    def assert_error(self, *words):
        assert self.code == 1
        assert len(self.err.splitlines()) == 1 and self.err.startswith("error: "), self.err
        for word in words:
            assert str(word) in self.err


@pytest.fixture
def dass(capsys):
    """Runs the command line."""

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Result(stop.value.code, *capsys.readouterr())

    return call


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def lab(tmp_path):
    return write_lab(tmp_path / "lab")


def weights(run):
    return load(run).model.state_dict()


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
