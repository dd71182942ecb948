"""DiffAct against vectors from its authors' code, with their random draws."""

import json

import pytest
import torch
import torch.nn.functional as F

import dass_kernels as dk
from benchmarks import launches
from dass.models import build, import_state_dict
from dass.models.diffact import Draws, boundary_target
from dass.models.segmenter import Output
from testing import tensors
from testing.compare import assert_close
from testing.models import SMALL_MODELS
from testing.shared import golden, golden_case, supplying_dropout

CASES = [("", ""), ("", "short/"), ("strided/", ""), ("options/", "")]
every_case = pytest.mark.parametrize(("variant", "case"), CASES)


def imported(variant, case):
    config, state, arrays = golden_case("diffact", variant, case)
    model = import_state_dict(state, "diffact", config=config).eval()
    return model, config, arrays


@every_case
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_encoder_and_the_sampler(variant, case, backend, monkeypatch):
    model, _, arrays = imported(variant, case)
    x, rate = arrays["input"], model.rate
    kept = -(-x.shape[2] // rate)
    parts = [arrays[f"sample/{offset}/noise"] for offset in range(rate)]
    noise = torch.cat([F.pad(own, (0, kept - own.shape[3])) for own in parts], 1)
    monkeypatch.setattr(model, "_noise", lambda *_: iter(noise))
    with dk.backend(backend):
        output = model(x)
    assert_close(output.stages[0][..., ::rate], arrays["output_encoder"], 1e-4)
    assert_close(output.inputs[..., ::rate], arrays["output_condition"], 1e-4)
    count = x.shape[2] // rate
    mean = torch.stack([arrays[f"sample/{o}/output"][..., :count] for o in range(rate)]).mean(0)
    assert_close(output.logits.exp()[..., 1 - rate % 2 :: rate][..., :count], mean, 1e-4)
    assert torch.equal(model.decode(output), arrays["output_labels"])


@every_case
def test_each_steps_loss_and_gradients(variant, case, monkeypatch):
    model, config, arrays = imported(variant, case)
    labels, classes = arrays["labels"], len(model.class_weight)
    model.fit_loss_weights(list(labels))
    assert_close(model.class_weight, arrays["class_weight"], 1e-5)
    target = boundary_target(
        labels, torch.tensor([labels.shape[1]]), config["train"]["boundary_smooth"]
    )
    assert_close(target[0, 0], arrays["boundary_full"], 1e-5)
    for number, step in enumerate(config["steps"][case]):
        own = {
            k.removeprefix(f"step/{number}/"): v
            for k, v in arrays.items()
            if k.startswith(f"step/{number}/")
        }
        draws = Draws(
            torch.tensor([step["offset"]]),
            own["t"],
            F.pad(own["noise"], (0, -(-labels.shape[1] // model.rate) - own["noise"].shape[2])),
            torch.tensor([model.options["conditions"].index(step["cond_type"])]),
            F.one_hot(F.pad(own["classes"], (0, 9 - len(own["classes"]))), classes)[None].float(),
        )
        x = arrays["input"].clone().requires_grad_()
        model.train(step["dropout"]).zero_grad()
        with supplying_dropout(own, monkeypatch):
            loss = model.training_loss(x, labels, None, draws)
        assert_close(loss, own["loss"], 1e-4)
        if "grad/input" in own:
            loss.backward()
            assert_close(x.grad[..., step["offset"] :: model.rate], own["grad/input"], 1e-3)
            for key in config["grad_keys"]:
                assert_close(model.get_parameter(key).grad, own[f"grad/{key}"], 1e-3, key)


def test_all_that_follows_the_sampling():
    arrays = golden("diffact")
    for number, case in enumerate(json.loads(arrays["config"])["post_cases"]):
        kind, size = case["postprocess"].values()
        options = {
            "sample_rate": case["sample_rate"],
            "postprocess": kind or "none",
            "postprocess_frames": size,
        }
        model, x = (
            build("diffact", 2, 4, **SMALL_MODELS["diffact"] | options),
            arrays[f"post/{number}/input"],
        )
        mean = model.averaged(model._by_offset(x, None)[0], torch.tensor([x.shape[2]]), x.shape[2])
        assert torch.equal(model.decode(Output([mean.log()])), arrays[f"post/{number}/output"])


def test_the_published_sizes():
    for dataset, own in json.loads(golden("diffact")["shapes"]).items():
        model = build("diffact", 2048, own["args"]["num_classes"], dataset=dataset)
        assert sum(parameter.numel() for parameter in model.parameters()) == own["parameters"]
        shapes = next(value for key, value in own.items() if key not in ("args", "parameters"))
        state = {key: torch.zeros(shape) for key, shape in shapes.items()}
        assert import_state_dict(state, "diffact", config=own["args"]).options == model.options


@pytest.mark.parametrize("rate", [1, 4])
def test_a_batch_gives_each_video_its_own_prediction_and_loss(rate):
    model = build("diffact", 6, 4, **SMALL_MODELS["diffact"], sample_rate=rate).eval()
    lengths, x = torch.tensor([90, 1, 0, 37, 3]), tensors.smooth(5, 6, 90)
    labels = torch.randint(4, (5, 9)).repeat_interleave(10, 1)
    labels[0, 15:30] = -100
    state, padded = torch.get_rng_state(), tensors.nan_padded(x, lengths)
    output = model(padded, lengths)
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(
        model(padded, lengths).logits, output.logits
    )
    draws, losses = model.draw(labels), []
    for video in (0, 1, 3, 4):
        own, length = slice(video, video + 1), lengths[video]
        alone = model(x[own, :, :length])
        assert_close(output.logits[own, :, :length], alone.logits, 1e-3)
        assert torch.equal(model.decode(output)[own, :length], model.decode(alone))
        drawn = Draws(*(each[own] for each in draws))
        drawn = drawn._replace(noise=drawn.noise[..., : max(2, -(-length // rate))])
        losses.append(model.training_loss(x[own, :, :length], labels[own, :length], None, drawn))
    assert_close(model.training_loss(padded, labels, lengths, draws), sum(losses) / 4)
    model.draw = lambda labels: draws
    assert_close(model.loss(output, labels), sum(losses) / 4)


def test_another_seed_samples_otherwise():
    model, x = build("diffact", 6, 4, **SMALL_MODELS["diffact"]).eval(), torch.randn(1, 6, 30)
    first = model(x).logits
    model.options["sampling_seed"] = 1
    assert not torch.allclose(model(x).logits, first)


@pytest.mark.without_gpu
def test_a_step_on_a_gpu_never_waits():
    counts = launches.Counts("diffact")
    assert counts.total > 100 and not any(counts.torch[name] for name in launches.WAITS)
