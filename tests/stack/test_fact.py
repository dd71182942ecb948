"""FACT against vectors from its authors' code, with their random draws."""

import json

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dass_kernels as dk
from dass import DassError
from dass.models import build, fact, import_state_dict
from dass.models.gru import bidirectional_gru
from testing.compare import assert_all_close, assert_close
from testing.models import SMALL_MODELS
from testing.shared import golden, golden_case, supplying_dropout

CASES = [
    ("", ""),
    ("", "short/"),
    ("", "dropout/"),
    ("", "overflow/"),
    ("dual/", ""),
    ("options/", ""),
]


@pytest.mark.parametrize(("variant", "case"), CASES)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_blocks_labels_loss_and_gradients(variant, case, backend, monkeypatch):
    config, state, arrays = golden_case("fact", variant, case)
    model = import_state_dict(state, "fact", config=config["args"]).train(case == "dropout/")
    x, labels = arrays["input"].clone().requires_grad_(), arrays["labels"]
    if model.training:
        sizes, starts = arrays["time_mask"].T
        room = x.shape[2] - sizes.clamp(max=int(0.1 * x.shape[2]))
        drawn = torch.stack([(sizes + 0.5) / config["args"]["TM"]["t"], (starts + 0.5) / room])
        monkeypatch.setattr(torch, "rand", lambda *_, **__: drawn[..., None])
    with dk.backend(backend), supplying_dropout(arrays, monkeypatch):
        output = model(x)
    for number, result in enumerate(output.details[0]):
        found = result._asdict() | {"run_index": result.runs}
        found["f2a_logits"] = None if result.f2a_logits is None else result.f2a_logits.T
        for name, value in found.items():
            if (key := f"block/{number}/{name}") in arrays:
                assert_close(value.float(), arrays[key].float(), 1e-4, key)
        assert_close(output.stages[number][0].T, arrays[f"block/{number}/frame_logits"], 1e-4)
    assert torch.equal(model.decode(output), arrays["output_labels"])
    loss = model.loss(output, labels)
    loss.backward()
    if case == "overflow/":
        assert loss.isfinite() and all(own.grad.isfinite().all() for own in model.parameters())
        return
    classes, sizes = labels[0].unique_consecutive(return_counts=True)
    cost = model.matching_cost(output.details[0][-1], classes, sizes).detach()
    assert_close(cost, arrays["cost"], 1e-4)
    pairs = fact.match(cost.numpy(), classes.numpy(), model.options["matching"])
    assert pairs.T.tolist() == arrays["match"].tolist()
    assert_close(loss, arrays["loss"], 1e-4)
    assert_close(x.grad, arrays["grad/input"], 1e-3)
    for key in config["grad_keys"]:
        ours = model.get_parameter(fact.SPEC.peer.translate(key))
        assert_close(ours.grad, arrays[f"grad/{key}"], 1e-3, key)


def test_decoding_alone():
    arrays = golden("fact")
    for number, share in enumerate(json.loads(arrays["config"])["decode_mwt"]):
        names = ("token_logits", "attention", "frame_logits", "output")
        *given, want = (arrays[f"decode/{number}/{name}"] for name in names)
        assert torch.equal(fact.blend(*given, share), want)


def test_the_published_sizes_and_null_weights():
    means = {"gtea": [33] * 9 + [32], "breakfast": [7] * 9 + [6]}
    for dataset, own in json.loads(golden("fact")["shapes"]).items():
        with torch.device("meta"):
            model = build("fact", 2048, own["args"]["n_classes"], dataset=dataset)
        assert sum(parameter.numel() for parameter in model.parameters()) == own["parameters"]
        model.class_weight = torch.ones(model.class_weight.shape)
        model.fit_loss_weights([torch.arange(count) % 2 for count in means[dataset]])
        assert model.class_weight[-1] == pytest.approx(own["args"]["Loss"]["nullw"])


def test_a_model_that_needs_the_transcript_is_refused():
    config, state, _ = golden_case("fact", "transcript/", "")
    with pytest.raises(DassError, match="reads the true order of the actions"):
        import_state_dict(state, "fact", config=config["args"])


@pytest.mark.parametrize("kind", ["o2o", "o2m"])
def test_matching_with_too_few_tokens_or_unknown_frames(kind):
    cost = np.array([[0.0, 5, 1, 9, 4], [5, 0, 5, 9, 3]])
    assert fact.match(cost, np.array([0, 1, 0, -100, 1]), kind).tolist() == [
        [0, 0, 1, 1],
        [0, 2, 1, 4],
    ]
    assert fact.match(cost, np.array([0, 1, 2, 3, 4]), kind).tolist() == [[0, 1], [0, 1]]
    assert fact.match(cost, np.full(5, -100), kind).shape == (2, 0)


@pytest.mark.parametrize("steps", [1, 9])
def test_the_gru_is_torchs(steps):
    gru = torch.nn.GRU(5, 4, 2, bidirectional=True).double()
    x, grad = torch.randn(steps, 5).double().requires_grad_(), torch.randn(steps, 8).double()
    ours, theirs = (
        [y, *torch.autograd.grad(y, [x, *gru.parameters()], grad)]
        for y in (bidirectional_gru(gru, x), gru(x)[0])
    )
    assert_all_close(ours, theirs, 1e-12)


class Waits(TorchDispatchMode):
    """Counts the ops whose result a GPU would have to send to the host."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        names = ("_local_scalar_dense", "unique", "nonzero", "bincount", "masked_select", "equal")
        self.count += any(name in op.name() for name in names)
        return op(*args, **kwargs or {})


def test_a_step_waits_only_for_its_runs_and_segments():
    model = build("fact", 6, 4, **SMALL_MODELS["fact"])
    x, labels = torch.randn(1, 6, 300), torch.randint(4, (1, 30)).repeat_interleave(10, 1)
    with dk.backend("reference"), Waits() as waits:
        model.training_loss(x, labels, None).backward()
    assert waits.count == 2
