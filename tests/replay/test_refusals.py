"""What a graph cannot hold is found before any capture, and the function then runs as it is."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dass_kernels as dk
from dass_kernels.replay import recording
from dass_kernels.replay.calls import Call
from dass_kernels.replay.scope import Scope
from dass_kernels.replay.watching import Watch
from dass_kernels.torch_internals import storage_id
from tests.replay.checks import Net, assert_equal, outcome, video
from tests.replay.conftest import NEEDS_A_CARD

WAITS, DRAWS = "waits for the card", "draws random numbers on the host"
own_python, own_numpy = random.Random(), np.random.default_rng()


def seed():
    random.seed(0), np.random.seed(0), own_python.seed(0)
    own_numpy.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.fixture
def refusal(device, monkeypatch):
    """The one warning of five calls that all equal the function's own, without a capture."""
    monkeypatch.setattr(recording.Recording, "__init__", lambda *_: pytest.fail("it was captured"))

    def run(function, model):
        replayed, x = dk.replay(function, model), video(device)[0]
        with pytest.warns(dk.ReplayWarning) as said:
            for _ in range(5):
                actual, expected = [
                    seed() or outcome(each, model, x) for each in (replayed, function)
                ]
                assert_equal(actual, expected)
        [warning] = [each for each in said if each.category is dk.ReplayWarning]
        assert replayed.refused in str(warning.message) and warning.filename.endswith("checks.py")
        return replayed.refused

    return run


def line_of(function):
    return f"{__file__}:{function.__code__.co_firstlineno}"


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        (lambda y: y * y.sum().item(), WAITS),
        (lambda y: y if y.sum() > 0 else -y, WAITS),
        (lambda y: y[y > 0], WAITS),
        (lambda y: y * len(y.nonzero()), WAITS),
        (lambda y: y * len(y.argmax(1).unique()), WAITS),
        (lambda y: y * torch.tensor([2.0], device=y.device), "on the host"),
        (lambda y: torch.get_device_module(y.device).synchronize() or y, WAITS),
        (lambda y: torch.manual_seed(3) and y, "sets a generator"),
        (lambda y: y * random.random(), DRAWS),
        (lambda y: y * np.random.rand(), DRAWS),
        (lambda y: y * own_python.random(), DRAWS),
        (lambda y: y * own_numpy.normal(), DRAWS),
        (lambda y: checkpoint(torch.sin, y, use_reentrant=False), "checkpointing"),
    ],
)
def test_a_refusal_names_the_users_line(device, refusal, cause, reason):
    model = Net().to(device)
    said = refusal(lambda x: cause(model(x)).sum(), model)
    assert said.endswith(line_of(cause)) and (reason in said or device == "cuda")


HOST_CAUSES = [
    (lambda y: y * torch.rand(()), DRAWS),
    (lambda y: y * torch.ones(1).to(y.device), "uses a tensor on cpu"),
    (lambda y: y * torch.tensor(2.0).to(y.device), "copies a tensor from the host"),
    (lambda y: y * torch.tensor([2.0, 1.0]).sum(), "uses a tensor on cpu"),
    (lambda y: y[:, torch.arange(2)], "uses a tensor on cpu"),
]


@pytest.mark.parametrize(("cause", "reason"), HOST_CAUSES)
def test_work_on_the_host_is_seen_beside_another_device(cause, reason):
    y = torch.ones(2, 2, device="meta")
    with Watch(y.device, [storage_id(y)]) as watch:
        (y * 2 + torch.tensor(2.0)).relu()
        assert watch.reason is None
        cause(y)
    assert watch.reason.startswith(f"it {reason}") and watch.reason.endswith(line_of(cause))


def test_a_number_in_a_tensor_on_the_host_is_guarded_by_its_value():
    model, weight = nn.Linear(2, 2, device="meta"), torch.tensor(0.15)
    scope = Scope(Call(lambda: weight, (), {}), model, model.weight.device)
    assert scope.change([]) is None and any(x is weight for x in scope.readable())
    weight.numpy()[...] = 0.3
    assert scope.change([]) == "`weight` has changed"


@NEEDS_A_CARD
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    "cause",
    [
        *(cause for cause, _ in HOST_CAUSES),
        lambda y: y * y.detach().cpu().numpy().max(),
        lambda y: y * y.flatten().tolist()[0],
        lambda y: y * torch.linalg.inv(y[0, :, :3].detach()).sum(),
    ],
)
def test_copies_and_hidden_waits_are_refused_on_a_card(device, refusal, cause):
    model = Net().to(device)
    assert refusal(lambda x: cause(model(x)).sum(), model).endswith(line_of(cause))


def test_a_wait_is_found_in_inference_mode(device, refusal):
    model = Net().to(device)
    with torch.inference_mode():
        assert WAITS in refusal(lambda x: model(x) * float(x.sum()), model)


def test_a_wait_is_found_in_the_backward_pass(device, refusal):
    class Waiting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad / grad.max().item())

    model = Net().to(device)
    assert refusal(lambda x: Waiting.apply(model(x)), model).endswith("in its backward pass")


def test_a_gradient_that_would_be_lost_is_refused(device, refusal):
    model = Net().to(device)
    loose = model.boundary.bias
    assert "shape (1,) needs a gradient" in refusal(lambda x: model(x) * loose, model)


def test_a_tensor_beyond_the_guards_is_refused(device, refusal):
    model = Net().to(device)
    model.scale_1 = torch.ones((), device=device)
    said = refusal(lambda x: model(x) * getattr(model, f"scale_{len(x)}"), model)
    assert "the guards cannot reach" in said


def test_an_iterator_is_refused(device, refusal):
    model, factors = Net().to(device), itertools.repeat(2)
    assert "`factors` is an iterator" in refusal(lambda x: model(x) * next(factors), model)


def test_state_that_the_function_changes_keeps_changing(device):
    model, x, log = nn.Linear(2, 2).to(device), torch.ones(2, device=device), []

    def function(x):
        log.append(len(log))
        return model(x)

    replayed = dk.replay(function, model)
    with pytest.warns(dk.ReplayWarning, match="`log` has changed"):
        for _ in range(40):
            replayed(x)
    assert len(log) == 40 and replayed.replays == 0


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        (lambda x, log, y: x.mul_(2), "changes an argument in place"),
        (lambda x, log, y: log.append(1), "changes a list or dict"),
        (lambda x, log, y: y.sum().backward(), "calls `backward` itself"),
    ],
)
def test_an_effect_on_the_arguments_or_gradients_is_kept(device, effect, reason):
    model = nn.Linear(2, 2).to(device)

    def function(x, log):
        effect(x, log, model(x))
        return model(x)

    def effects(function):
        model.zero_grad()
        function(x := torch.ones(2, device=device), log := [])
        return x, log, model.weight.grad

    replayed = dk.replay(function, model)
    with pytest.warns(dk.ReplayWarning, match=reason):
        for _ in range(5):
            assert_equal(effects(replayed), effects(function))


def test_an_error_in_the_watched_call_leaves_the_model_as_it_was(device):
    model, x = nn.Linear(2, 2).to(device), torch.ones(2, device=device)
    weight, replayed = model.weight, dk.replay(lambda x: model(x) * (1 // int(x[0])), model)
    replayed(x)
    with pytest.raises(ZeroDivisionError):
        replayed(x * 0)
    assert model.weight is weight


def test_arguments_in_the_wrong_order_are_named():
    with pytest.raises(TypeError, match=r"a function and then an nn\.Module, not Net and function"):
        dk.replay(Net(), lambda x: x)
