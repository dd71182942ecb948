import numpy as np
import pytest
import torch
from torch.nn import functional

from dass import DassError
from dass.video import Extractor, extract, flow, i3d
from testing.films import sliding, write_film

# Inception-v1's, with the block's inputs first.
TABLE = """3b 192 64 96 128 16 32 32; 3c 256 128 128 192 32 96 64; 4b 480 192 96 208 16 48 64;
4c 512 160 112 224 24 64 64; 4d 512 128 128 256 24 64 64; 4e 512 112 144 288 32 64 64;
4f 528 256 160 320 32 128 128; 5b 832 256 160 320 32 128 128; 5c 832 384 192 384 48 128 128"""
BLOCKS = {name: list(map(int, widths)) for name, *widths in map(str.split, TABLE.split(";"))}
BRANCHES = {"b0": "0", "b1a": "1.0", "b1b": "1.1", "b2a": "2.0", "b2b": "2.1", "b3b": "3.1"}


def random_state(inputs):
    """With the published keys, written out apart from the network."""
    units = {
        "Conv3d_1a_7x7": (64, inputs, 7),
        "Conv3d_2b_1x1": (64, 64, 1),
        "Conv3d_2c_3x3": (192, 64, 3),
    }
    for name, (n, *widths) in BLOCKS.items():
        sources, kernels = (n, n, widths[1], n, widths[3], n), (1, 1, 3, 1, 3, 1)
        for branch, *shape in zip(BRANCHES, widths, sources, kernels, strict=True):
            units[f"Mixed_{name}.{branch}"] = shape
    state = {
        "logits.conv3d.weight": torch.zeros(400, 1024, 1, 1, 1),
        "logits.conv3d.bias": torch.zeros(400),
    }
    for unit, (outputs, n, k) in units.items():
        state[f"{unit}.conv3d.weight"] = torch.randn(outputs, n, k, k, k) * (0.01 / n / k**3) ** 0.5
        state[f"{unit}.bn.weight"] = 1 + 0.1 * torch.randn(outputs)
        state[f"{unit}.bn.bias"] = 0.1 * torch.randn(outputs)
        state[f"{unit}.bn.running_mean"] = 0.01 * torch.randn(outputs)
        # Small, so that eps matters.
        state[f"{unit}.bn.running_var"] = 0.004 + 0.004 * torch.rand(outputs)
    return state


def other_layout(key):
    key = key.lower().replace(".bn.", ".batch3d.").replace("logits", "conv3d_0c_1x1")
    for ours, theirs in BRANCHES.items():
        key = key.replace(f".{ours}.", f".branch_{theirs}.")
    return key


def by_the_book(state, x):
    def pad(x, kernel, stride):
        for axis, k, s in zip((2, 3, 4), kernel, stride, strict=True):
            total = max((-(-x.shape[axis] // s) - 1) * s + k - x.shape[axis], 0)
            x = functional.pad(x, [0, 0] * (4 - axis) + [total // 2, total - total // 2])
        return x

    def unit(name, x, stride=1):
        weight = state[f"{name}.conv3d.weight"]
        x = functional.conv3d(pad(x, weight.shape[2:], [stride] * 3), weight, stride=stride)
        norm = (state[f"{name}.bn.{k}"] for k in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *norm, eps=0.001).relu()

    def pool(x, kernel, stride):
        return functional.max_pool3d(pad(x, kernel, stride), kernel, stride)

    x = pool(unit("Conv3d_1a_7x7", x, 2), (1, 3, 3), (1, 2, 2))
    x = pool(unit("Conv3d_2c_3x3", unit("Conv3d_2b_1x1", x)), (1, 3, 3), (1, 2, 2))
    for name in BLOCKS:
        b = f"Mixed_{name}.b"
        parts = [unit(f"{b}{n}b", unit(f"{b}{n}a", x)) for n in (1, 2)]
        x = torch.cat([unit(f"{b}0", x), *parts, unit(f"{b}3b", pool(x, [3] * 3, [1] * 3))], 1)
        if name in ("3c", "4f"):
            x = pool(x, [3 if name == "3c" else 2] * 3, [2] * 3)
    return x


@pytest.fixture(scope="module")
def states():
    torch.manual_seed(0)
    return random_state(3), random_state(2)


@pytest.fixture(scope="module")
def files(states, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("i3d") / name for name in ("rgb.pt", "flow.pt")]
    torch.save(states[0], paths[0])
    torch.save({other_layout(key): value for key, value in states[1].items()}, paths[1])
    return paths


@pytest.mark.parametrize("layout", [str, other_layout, "module.{}".format])
def test_layers_and_keys(states, layout):
    network = i3d.from_state({layout(key): value for key, value in states[0].items()})
    x = torch.randn(1, 3, 21, 45, 38)
    with torch.no_grad():
        torch.testing.assert_close(network(x), by_the_book(states[0], x), rtol=1e-4, atol=1e-4)


def test_the_three_steps_weigh_a_quarter_a_half_and_a_quarter(states, monkeypatch):
    steps = torch.randn(1, 1024, 3, 7, 7)
    monkeypatch.setattr(i3d.I3D, "forward", lambda self, x: steps)
    expected = steps.mean((3, 4)) @ torch.tensor([0.25, 0.5, 0.25])
    torch.testing.assert_close(i3d.from_state(states[0]).features(None), expected)


def test_the_recipes_inputs_and_each_field_is_computed_once(files, monkeypatch):
    pictures, inputs, pairs = sliding(14, 1, size=(64, 96)), [], []

    def between(self, grey, later):
        pairs.extend([] if grey is later else [grey.shape])
        return np.full((*grey.shape, 2), 0 if grey is later else [len(pairs), -50], np.float32)

    monkeypatch.setattr(flow.Flow, "between", between)
    monkeypatch.setattr(
        i3d.I3D, "features", lambda _, x: inputs.append(x[0]) or torch.zeros(1, 1024)
    )
    backbone = Extractor("i3d", weights=files[::-1], device="cpu").backbone
    for batch in backbone.prepare(pictures):
        backbone.embed(batch)
    assert pairs == [(64, 96)] * 13 and len(inputs) == 2 * 14
    x = torch.from_numpy(np.stack(pictures)).permute(3, 0, 1, 2).float()
    x = functional.interpolate(x, (256, 384), mode="bilinear")[..., 16:240, 80:304] / 127.5 - 1
    for frame in (0, 6, 13):
        rgb, motion = inputs[2 * frame : 2 * frame + 2]
        around = torch.arange(frame - 10, frame + 11)
        torch.testing.assert_close(rgb, x[:, around.clamp(0, 13)], rtol=0, atol=1 / 127)
        moves = (around >= 0) & (around < 13)
        assert motion.shape == (2, 21, 224, 224)
        torch.testing.assert_close(
            motion[:, :, 9, 9], torch.stack([(around + 1) / 20, -torch.ones(21)]) * moves
        )


def test_a_video_gets_2048_channels_with_rgb_first(files, states, tmp_path):
    video = write_film(tmp_path / "a.mp4", sliding(1))
    (path,) = extract(video, tmp_path, Extractor("I3D", weights=files, device="cpu")).written
    features = np.load(path)
    assert features.shape == (2048, 1)
    still = (
        i3d.from_state(states[1]).requires_grad_(False).features(torch.zeros(1, 2, 21, 224, 224))
    )
    np.testing.assert_allclose(features[1024:].T, still, rtol=1e-3, atol=1e-4)


def test_wrong_files_are_named(files, states, tmp_path):
    for weights, cause in ((files[:1], "two files"), (files[:1] * 2, "the same stream")):
        with pytest.raises(DassError, match=cause):
            Extractor("i3d", weights=weights)
    torch.save({k: v for k, v in states[0].items() if "4d.b2b.bn.bias" not in k}, tmp_path / "a.pt")
    with pytest.raises(
        DassError, match=r"a\.pt: not I3D's weights: it has no Mixed_4d\.b2b\.bn\.bias"
    ):
        Extractor("i3d", weights=[tmp_path / "a.pt", files[1]])
