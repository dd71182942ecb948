import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dass.data import write_synthetic_data
from dass.federated import Config, Listener, serve
from dass.progress import Monitor
from tests.stack.conftest import dass  # noqa: F401

PATIENCE = 120
TINY = {"n_layers": 3, "n_features": 16}


@pytest.fixture
def data(tmp_path):
    """Six training videos and one test video."""
    write_synthetic_data(tmp_path / "data", videos=7, channels=10, actions=5)
    return tmp_path / "data"


@pytest.fixture
def config():
    return Config(method="fedseg", rounds=3, options=TINY)


def write_images(root, count=24):
    """Stripes of three colours, each a class, with a void corner."""
    random = np.random.default_rng(0)
    root.mkdir()
    (root / "mapping.txt").write_text("0 red\n1 green\n2 blue\n")
    for part in ("train", "test"):
        labels = random.integers(3, size=(count, 1, 2)).repeat(12, 1).repeat(8, 2).astype(np.uint8)
        images = 150 * np.eye(3)[labels] + random.uniform(0, 100, (*labels.shape, 3))
        labels[:, :2, :2] = 255
        np.savez(root / f"{part}.npz", images=images.astype(np.uint8), labels=labels)
    return root


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "images")


class Heard(Monitor):
    def __init__(self):
        self.lines, self.failures = [], []

    def noted(self, message):
        self.lines.append(message)

    def failed(self, message):
        self.failures.append(message)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def port_in(text):
    return (found := re.search(r"Listening on \S+ port (\d+)", text)) and int(found[1])


@pytest.fixture
def start_server(tmp_path):
    """On a thread. Gives its address, what it says and its result."""
    pool = ThreadPoolExecutor(1)

    def start(source, config, *tls, sites=1, **options):
        heard, listener = Heard(), Listener("127.0.0.1", 0, *tls)
        future = pool.submit(
            serve,
            source,
            tmp_path / "run",
            config,
            sites=sites,
            listener=listener,
            monitor=heard,
            **options,
        )
        port = wait_for(lambda: (future.done() and future.result()) or port_in(str(heard.lines)))
        return f"127.0.0.1:{port}", heard, future

    return start
