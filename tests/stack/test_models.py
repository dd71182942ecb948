import json
import math

import pytest
import torch

import dass_kernels as dk
from dass import DassError
from dass.models import MultiStageTCN, build, import_state_dict
from dass.models.stages import position_table
from tests.support import tensors
from tests.support.compare import GOLDEN_GRADIENT, GOLDEN_OUTPUT, assert_all_close, assert_close
from tests.support.shared import golden, golden_state, shared

SMALL = {"n_stages": 3, "n_layers": 5, "n_features": 16}


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    with dk.backend(request.param):
        yield


def test_dass_matches_the_golden_vectors(backend):
    arrays = golden("dass_local")
    state = golden_state(arrays) | {"pe.pe": torch.zeros(1)}
    imported = import_state_dict(state, "dass", first_stage="local")
    constructed = MultiStageTCN(**json.loads(arrays["config"]))
    constructed.load_state_dict(imported.state_dict())
    for model in (imported, constructed):
        assert_close(model.eval()(arrays["input"]).logits, arrays["output"], GOLDEN_OUTPUT)


@pytest.mark.parametrize("case", ["", "short/"])
def test_mstcn_matches_the_golden_vectors(backend, case):
    arrays = golden("mstcn")
    model = import_state_dict(golden_state(arrays), "mstcn").eval()
    x = arrays[f"{case}input"].requires_grad_()
    output = model(x)
    loss = model.loss(output, arrays[f"{case}labels"])
    loss.backward()
    assert_close(torch.stack(output.stages), arrays[f"{case}output"], GOLDEN_OUTPUT)
    assert_close(loss, arrays[f"{case}loss"], GOLDEN_OUTPUT)
    assert_close(x.grad, arrays[f"{case}grad/input"], GOLDEN_GRADIENT)
    for key in json.loads(arrays["config"])["grad_keys"]:
        grad = model.get_parameter(key.replace("conv_1x1", "conv_in")).grad
        assert_close(grad, arrays[f"{case}grad/{key}"], GOLDEN_GRADIENT, key)


def test_mstcn_does_not_leak_padding_as_the_original_does(backend):
    arrays = golden("mstcn")
    model = import_state_dict(golden_state(arrays), "mstcn").eval()
    lengths = arrays["padded/mask"][:, 0].sum(1).long()
    stages = torch.stack(model(arrays["padded/input"], lengths).stages)
    assert_close(stages[:, -1:, :, : lengths[-1]], arrays["padded/output_alone"], GOLDEN_OUTPUT)


def test_mstcn_has_the_published_size():
    expected = json.loads(shared("golden/shapes.json").read_text())["mstcn"]["parameters"]
    assert sum(p.numel() for p in build("mstcn", 2048, 19).parameters()) == expected


@pytest.mark.parametrize("name", ["dass", "mstcn"])
def test_a_batch_gives_each_video_what_it_gives_alone(backend, name):
    model = build(name, 6, 4, **SMALL).eval()
    lengths = torch.tensor([90, 1, 0, 37])
    x, labels = tensors.smooth(4, 6, 90), torch.randint(4, (4, 90))
    labels[0, 10:30] = -100

    def loss_and_gradients(loss):
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    output = model(tensors.nan_padded(x, lengths), lengths)
    losses = []
    for video in (0, 1, 3):
        length = lengths[video]
        alone = model(x[video, None, :, :length])
        assert_close(output.logits[video, None, :, :length], alone.logits)
        assert not output.logits[video, :, length:].any()
        losses.append(model.loss(alone, labels[video, None, :length]))
    assert_all_close(
        loss_and_gradients(model.loss(output, labels)), loss_and_gradients(sum(losses) / 3)
    )


@pytest.mark.parametrize("name", ["dass", "mstcn"])
def test_fused_and_reference_follow_the_same_loss_curve(name):
    labels = torch.arange(4).repeat(2).repeat_interleave(25).expand(3, -1)
    videos = torch.randn(4, 12)[labels].mT + tensors.smooth(3, 12, 200, span=3)
    curves = []
    for backend in ("cpu", "reference"):
        torch.manual_seed(1)
        model = build(name, 12, 4, **SMALL, dropout=0.0, input_dropout=0.0)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        curves.append([])
        for step in range(60):
            with dk.backend(backend):
                loss = model.loss(model(videos[step % 3, None]), labels[:1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curves[-1].append(loss.item())
    assert curves[0][-1] < 0.6 * curves[0][0]
    assert curves[0] == pytest.approx(curves[1], rel=1e-3)


def test_the_loss_of_unlabelled_frames_is_finite():
    model = build("mstcn", 3, 2, **SMALL)
    assert model.loss(model(torch.randn(1, 3, 1)), torch.tensor([[-100]])) == 0


def test_the_first_stage_decides_the_first_dilation():
    def dilations(stage):
        return [layer.conv_dilated.dilation[0] for layer in stage.layers]

    model = MultiStageTCN(3, 2, ["dilated", "dilated"])
    assert dilations(model.stage1) == [2**i for i in range(2, 10)]
    assert dilations(model.stages[0]) == [2**i for i in range(10)]
    assert dilations(MultiStageTCN(3, 2, ["local"]).stage1)[0] == 1
    imported = import_state_dict(model.state_dict(), "dass", first_stage="dilated")
    assert dilations(imported.stage1) == dilations(model.stage1)


def test_only_dass_drops_its_input():
    for name, zeros in (("dass", 0.5), ("mstcn", 0.0)):
        x = torch.randn(1, 50, 400, requires_grad=True)
        build(name, 50, 3, **SMALL)(x).stages[0].square().sum().backward()
        assert (x.grad == 0).float().mean() == pytest.approx(zeros, abs=0.02)


def test_positions_cover_odd_widths_and_long_videos():
    table = position_table(torch.empty(1, 5, 12_001, dtype=torch.float64))
    assert table.shape == (5, 12_001)
    assert table[3, 12_000] == pytest.approx(math.cos(12_000 / 10_000 ** (2 / 5)))
    assert table[4, 12_000] == pytest.approx(math.sin(12_000 / 10_000 ** (4 / 5)))


def test_mistakes_are_named():
    with pytest.raises(DassError, match="unknown model 'lstm'"):
        build("lstm", 3, 2)
    with pytest.raises(DassError, match="no option 'window'"):
        build("mstcn", 3, 2, window=5)
    with pytest.raises(ValueError, match="stages must be"):
        MultiStageTCN(3, 2, ["dilated", "local"])
    with pytest.raises(DassError, match="not mstcn weights"):
        import_state_dict({"weight": torch.zeros(1)}, "mstcn")
