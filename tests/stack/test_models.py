import math

import pytest
import torch

import dass_kernels as dk
from dass import DassError
from dass.models import MultiStageTCN, build, import_state_dict
from dass.models.asrf import refine_with_boundaries
from dass.models.stages import position_table
from testing import tensors
from testing.compare import assert_all_close, assert_close
from testing.models import FEED_FORWARD, SMALL, SMALL_MODELS, VARIANTS, without_dropout
from testing.targets import GPU_TARGETS


def loss_and_gradient(model, loss):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [loss, torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, trained)])]


@pytest.mark.parametrize(("name", "options"), [*VARIANTS, ("fact", {})], ids=str)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", torch.float32), ("reference", torch.float32), ("reference", torch.float64)],
    ids=str,
)
def test_a_batch_gives_each_video_what_it_gives_alone(backend, dtype, name, options):
    if (backend, dtype, options) == ("reference", torch.float32, {"first_stage": "dual"}):
        # On seed 0 a ReLU's input is within 1e-7 of zero, and torch's rounding of a batch tips it.
        torch.manual_seed(1)
    model = build(name, 6, 4, **SMALL_MODELS[name] | options).eval()
    lengths = torch.tensor([90, 1, 0, 37, 3])
    x, labels = tensors.smooth(5, 6, 90), torch.randint(4, (5, 90))
    labels[0, 10:30] = -100
    model.fit_loss_weights([torch.tensor([0, 0, 0, 1, 2, 2])])
    model, x = model.to(dtype), x.to(dtype)
    with dk.backend(backend):
        output = model(tensors.nan_padded(x, lengths), lengths)
        decoded, losses = model.decode(output), []
        for video in (0, 1, 3, 4):
            length = lengths[video]
            alone = model(x[video, None, :, :length])
            assert_close(output.logits[video, None, :, :length], alone.logits)
            assert not output.logits[video, :, length:].any()
            assert torch.equal(decoded[video, None, :length], model.decode(alone))
            losses.append(model.loss(alone, labels[video, None, :length]))
        assert_all_close(
            loss_and_gradient(model, model.loss(output, labels)),
            loss_and_gradient(model, sum(losses) / 4),
        )


@pytest.mark.parametrize("name", FEED_FORWARD)
def test_fused_and_reference_follow_the_same_loss_curve(name):
    # On seed 0's videos ED-TCN meets a tie, and float32 parts from float64 on any backend.
    torch.manual_seed(2)
    labels = torch.arange(4).repeat(2).repeat_interleave(25).expand(3, -1)
    videos = torch.randn(4, 12)[labels].mT + tensors.smooth(3, 12, 200, span=3)
    curves = []
    for backend in ("cpu", "reference"):
        torch.manual_seed(1)
        model = build(name, 12, 4, **without_dropout(name))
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


@pytest.mark.parametrize("name", ["mstcn2", "asformer"])
def test_a_model_on_triton_gives_the_references_loss_and_gradient(name):
    target, sizes = GPU_TARGETS[1], {"n_stages": 2, "n_layers": 2}
    model = build(name, 6, 4, **SMALL_MODELS[name] | sizes).eval().to(target.device)
    x, labels = target.place(torch.randn(1, 6, 30), torch.randint(4, (1, 30)))
    with target.active():
        actual = loss_and_gradient(model, model.loss(model(x), labels))
    expected = loss_and_gradient(model.double(), model.loss(model(x.double()), labels))
    assert_all_close(actual, expected)


@pytest.mark.parametrize(("name", "options"), [*VARIANTS, ("diffact", {}), ("fact", {})], ids=str)
def test_training_under_autocast_reaches_every_parameter(name, options):
    model = build(name, 6, 4, **SMALL_MODELS[name] | options)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(torch.randn(2, 6, 40), torch.tensor([40, 9]))
        loss, gradient = loss_and_gradient(model, model.loss(output, torch.randint(4, (2, 40))))
    assert loss.dtype == torch.float32 and gradient.isfinite().all()


@pytest.mark.parametrize("name", ["mstcn", "mstcn2", "asrf", "bcn"])
def test_each_attention_changes_the_result_and_both_adds_them(name):
    x, first = tensors.smooth(1, 6, 50), {}
    for attention in ("none", "local", "global", "both"):
        torch.manual_seed(0)
        model = build(name, 6, 4, **SMALL_MODELS[name], attention=attention).eval()
        first[attention] = model(x).stages[0]
    local, whole = first["local"] - first["none"], first["global"] - first["none"]
    assert local.abs().max() > 0.1 and whole.abs().max() > 0.1
    assert_close(first["both"], first["none"] + local + whole)


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_the_loss_of_one_unlabelled_frame_is_zero(name):
    model = build(name, 3, 2, **SMALL_MODELS[name])
    assert model.loss(model(torch.randn(1, 3, 1)), torch.tensor([[-100]])) == 0


def test_the_first_stage_decides_the_first_dilation():
    def dilations(stage):
        return [layer.conv_dilated.dilation[0] for layer in stage.layers]

    model = MultiStageTCN(3, 2, ["dilated", "dilated"])
    assert dilations(model.stage1) == [2**i for i in range(2, 10)]
    assert dilations(model.stages[0]) == [2**i for i in range(10)]
    assert dilations(MultiStageTCN(3, 2, ["local"]).stage1)[0] == 1
    assert dilations(build("dass", 3, 2, sparse=False).stage1)[0] == 1
    dual = build("mstcn2", 3, 2, sparse=True).stage1.layers
    pairs = [(layer.conv_dilated_1.dilation[0], layer.conv_dilated_2.dilation[0]) for layer in dual]
    assert pairs == [(2 ** (10 - i), 2**i) for i in range(2, 11)]


@pytest.mark.parametrize("first_stage", ["local", "att", "dilated", "dual", "ed"])
def test_every_kind_of_dass_comes_back_from_its_weights(first_stage):
    model = MultiStageTCN(3, 2, [first_stage, "ed", "dilated"], 8, 4, 5, mid_channels=(6, 10))
    opened = import_state_dict(model.state_dict(), "dass", first_stage=first_stage)
    x = torch.randn(1, 3, 70)
    assert torch.equal(opened.eval()(x).logits, model.eval()(x).logits)


@pytest.mark.parametrize(
    ("name", "options", "zeros"),
    [
        ("dass", {}, 0.5),
        ("dass", {"first_stage": "att"}, 0.5),
        ("dass", {"first_stage": "ed"}, 0.5),
        ("mstcn", {}, 0),
        ("asformer", {}, 0.3),
    ],
)
@pytest.mark.parametrize("videos", [1, 2])
def test_who_drops_its_input(name, options, zeros, videos):
    x = torch.randn(videos, 2000, 12, requires_grad=True)
    build(name, 2000, 3, **SMALL | options)(x).stages[0].square().sum().backward()
    assert (x.grad == 0).float().mean() == pytest.approx(zeros, abs=0.03)


def test_asrfs_loss_weights():
    model = build("asrf", 3, 5, **SMALL)
    model.fit_loss_weights([torch.tensor([0] * 8 + [1] * 4), torch.tensor([1, 1, 2, 3, 3])])
    # The counts are 8, 6, 1, 2 and none, and their lower median is 2.
    assert model.class_weight.tolist() == pytest.approx([2 / 8, 2 / 6, 2, 1, 1])
    assert model.pos_weight == pytest.approx(17 / 5)


def test_asrfs_refinement_has_neither_accident_of_the_original():
    logits = torch.tensor([[5.0, 5, -1, -4], [0, 0, -2, -1]])
    # The second piece's tied sums are both negative, and the boundary logits all lie in 0 to 1.
    assert refine_with_boundaries(logits, torch.tensor([0, 0, 0.2, 0])).tolist() == [0, 0, 1, 1]


def test_positions_cover_odd_widths_and_long_videos():
    table = position_table(torch.empty(1, 5, 12_001, dtype=torch.float64))
    assert table.shape == (5, 12_001)
    assert table[3, 12_000] == pytest.approx(math.cos(12_000 / 10_000 ** (2 / 5)))
    assert table[4, 12_000] == pytest.approx(math.sin(12_000 / 10_000 ** (4 / 5)))


def test_mistakes_are_named():
    with pytest.raises(DassError, match="unknown model 'lstm'"):
        build("lstm", 3, 2)
    with pytest.raises(DassError, match="no option 'sparse'"):
        build("asformer", 3, 2, sparse=True)
    with pytest.raises(ValueError, match="stages must be"):
        MultiStageTCN(3, 2, ["dilated", "local"])
    with pytest.raises(ValueError, match="takes no attention"):
        build("dass", 3, 2, first_stage="ed", attention="local")
    with pytest.raises(DassError, match="not mstcn weights"):
        import_state_dict({"weight": torch.zeros(1)}, "mstcn")
    with pytest.raises(DassError, match="do not show the model's first_stage"):
        import_state_dict(build("dass", 3, 2).state_dict(), "dass")
