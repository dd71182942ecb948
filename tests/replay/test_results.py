"""A replayed function gives what the function itself gives."""

import copy
import warnings
from typing import NamedTuple

import pytest
import torch
from torch import nn

import dass_kernels as dk
from dass.models import build
from testing import emulation
from testing.hosts import attending, convolutional
from tests.replay.checks import (
    CHANNELS,
    CLASSES,
    Net,
    assert_equal,
    assert_replays,
    cross_entropy,
    outcome,
    recorded,
    video,
)

pytestmark = pytest.mark.filterwarnings("error::dass_kernels.ReplayWarning")


def trained(device, wrap, half=None, together=1, accumulate=1, evaluating=torch.no_grad):
    torch.manual_seed(0)
    model = Net().to(device)
    loss, videos = wrap(model.loss, model), [video(device, frames) for frames in (9, 150)]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    scaler, values = torch.amp.GradScaler(device, 64.0, enabled=half == torch.float16), []
    for step in range(12):
        with torch.autocast(device, half, enabled=half is not None):
            values.append(sum(loss(*videos[(step + n) % 2]) for n in range(together)))
        scaler.scale(values[-1]).backward()
        if (step + 1) % accumulate == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), schedule.step()
        if step % 3 == 0:
            with evaluating():
                model.eval(), values.append(loss(*videos[0])), model.train()
    return (values, model.state_dict(), torch.rand(3, device=device)), loss


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"half": torch.bfloat16},
        {"half": torch.float16},
        {"accumulate": 3},
        {"together": 2},
        {"evaluating": torch.inference_mode},
    ],
    ids=str,
)
def test_training_ends_with_the_same_weights_statistics_and_generator(device, options):
    expected, _ = trained(device, lambda function, model: function, **options)
    actual, loss = trained(device, dk.replay, **options)
    assert_equal(actual, expected)
    assert loss.recordings == 3 and loss.replays >= 10


def test_on_a_cpu_it_is_the_function_itself():
    model, calls = Net(), []
    replayed = dk.replay(lambda x: calls.append(x) or x, model)
    assert all(replayed(x) is x for x in [torch.ones(1)] * 5) and len(calls) == 5
    assert replayed.refused == "it runs on cpu, which has no graphs"


class Pair(NamedTuple):
    logits: torch.Tensor
    labels: torch.Tensor


def test_nested_results_and_arguments_survive_later_calls(device):
    model = Net().to(device).eval()

    def function(batch, *, scale):
        logits = model(batch["x"][0]) * scale
        return logits.sum(), (Pair(logits, logits.argmax(1)), None), {"flipped": [logits.mT]}

    replayed, inputs = dk.replay(function, model), [video(device)[0] for _ in range(5)]
    with torch.no_grad():
        results = [replayed({"x": (x,)}, scale=2) for x in inputs]
        assert_equal(results, [function({"x": (x,)}, scale=2) for x in inputs])
    assert replayed.replays == 3 and type(results[-1][1][0]) is Pair
    assert not results[-1][2]["flipped"][0].is_contiguous()


def test_a_result_that_the_backward_pass_skips_gives_no_gradient(device):
    model, (x, labels) = Net().to(device).eval(), video(device)

    def function(x):
        hidden = model.body(x)
        logits = model.head(hidden)
        # The root's derivative at 0 is infinite, so a gradient of zeros would give NaN.
        norm = (hidden * 0).sum().sqrt()
        return cross_entropy(logits, labels), logits, model.boundary(hidden).mean(), norm

    def gradients(function, used):
        model.zero_grad()
        results = function(x)
        sum(results[index].sum() for index in used).backward()
        return [parameter.grad for parameter in model.parameters()]

    replayed = dk.replay(function, model)
    for _ in range(4):
        assert_equal(gradients(replayed, [0]), gradients(function, [0]))
    assert replayed.replays == 2 and model.boundary.weight.grad is None
    # A set of results that was not foreseen.
    torch.testing.assert_close(gradients(replayed, [1, 2]), gradients(function, [1, 2]))
    assert_equal(gradients(replayed, [1, 2]), gradients(function, [1, 2]))
    assert replayed.replays == 4


def test_inputs_get_gradients_whatever_their_strides(device):
    model = Net().to(device).eval()
    model.body[0].weight.requires_grad_(False)
    replayed = dk.replay(lambda x, y, z: model(x * y) * (1 if z is x else 2), model)
    for arrange in (lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: x[..., ::2]):
        for _ in range(4):
            x, y = video(device)[0].requires_grad_(), torch.rand((), device=device)
            results = [f(u := arrange(x), y, u) for f in (replayed, replayed.__wrapped__)]
            torch.testing.assert_close(*[(r, torch.autograd.grad(r.sum(), x)) for r in results])
    assert replayed.replays == 6


def test_shared_parameters_and_those_of_a_loss_get_their_gradients(device):
    model, other = Net().to(device), nn.Conv1d(CLASSES, CLASSES, 1).to(device)
    model.again = nn.Conv1d(8, CLASSES, 1).to(device)
    model.again.weight = model.head.weight

    def function(x):
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        return other(model(x) + model.again(model.body(x))).sum() + penalty

    x = video(device)[0]
    assert_replays(dk.replay(function, model), nn.ModuleList([model, other]), x)


def test_gradients_are_handed_out_aligned_and_without_a_copy_each(device):
    model, batch = Net().to(device), video(device)
    replayed = recorded(model.loss, model, *batch)
    _, grads = outcome(replayed, model, *batch)
    grads = [grad for grad in grads if grad is not None]
    assert len({grad.untyped_storage().data_ptr() for grad in grads}) == 1
    assert all(grad.storage_offset() % 128 == 0 for grad in grads)


def test_a_cached_parametrisation_never_holds_a_graphs_memory(device):
    model, batch = Net().to(device), video(device)
    nn.utils.parametrizations.weight_norm(model.head)
    replayed = dk.replay(model.loss, model)
    for _ in range(3):
        model.zero_grad()
        with nn.utils.parametrize.cached():
            replayed(*batch)
            model.head.weight.sum().backward()
        assert model.head.parametrizations.weight.original0.grad is not None


def test_a_hook_on_a_parameter_fires_once_a_step(device):
    model, seen, batch = Net().to(device), [], video(device)
    model.head.weight.register_hook(seen.append)
    replayed = dk.replay(model.loss, model)
    for _ in range(4):
        replayed(*batch).backward()
    assert len(seen) == 4 and replayed.replays == 2


def test_a_retained_graph_has_a_second_backward_pass_after_other_calls(device):
    model, batch = Net().to(device), video(device)
    replayed = recorded(model.loss, model, *batch)
    loss = replayed(*batch)
    first = torch.autograd.grad(loss, model.head.weight, retain_graph=True)
    replayed(*video(device)).backward()
    assert "still to come" in replayed.refused
    assert_equal(torch.autograd.grad(loss, model.head.weight), first)
    replayed(*video(device))
    with pytest.raises(RuntimeError, match="pass retain_graph=True"):
        loss.backward()


def test_a_backward_pass_that_would_be_wrong_raises(device):
    model, batch = Net().to(device), video(device)
    replayed = recorded(model.loss, model, *batch)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(replayed(*batch), model.head.weight, create_graph=True)
    loss = replayed(*batch)
    with torch.no_grad():
        model.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="between a replayed call and its backward"):
        loss.backward()


SIZES = {"inputs": CHANNELS, "classes": CLASSES, "stages": 2, "width": 16, "depth": 2}


@pytest.mark.parametrize("host", [convolutional.MSTCN, attending.ASFormer])
def test_an_accelerated_model_is_replayed(device, host):
    model, (x, labels) = host(**SIZES).to(device), video(device, 300)
    with warnings.catch_warnings(action="ignore"):
        assert dk.accelerate(model).accelerated

    def function(x, labels, mask):
        return sum(cross_entropy(logits, labels) for logits in model(x, mask))

    recorded(function, model, x, labels, x.new_ones(1, CLASSES, 300))


@pytest.mark.without_gpu
def test_the_gpus_stage_is_replayed_on_emulated_kernels(stand_in):
    model, (x, labels) = convolutional.MSTCN(**SIZES), video("cpu", 20)
    dk.accelerate(model)
    with emulation.emulate("cuda"), emulation.unchecked(), dk.backend("cuda"):
        mask = x.new_ones(1, CLASSES, 20)
        recorded(lambda x: cross_entropy(model(x, mask)[-1], labels), model, x)


def test_torchs_attention_is_replayed(device):
    model = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True).to(device)
    recorded(model, model, torch.randn(1, 5, 16, device=device))


def test_our_own_model_is_replayed(device):
    model, (x, labels) = build("dass", CHANNELS, CLASSES).to(device), video(device, 40)
    recorded(lambda x: cross_entropy(model(x).logits, labels), model, x)


def test_a_copy_records_its_own_model(device):
    model, batch = Net().to(device), video(device)
    twin, replayed = copy.deepcopy((model, recorded(model.loss, model, *batch)))
    twin.gain = 3.0
    assert replayed.recordings == 0
    assert_replays(replayed, twin, *batch)
