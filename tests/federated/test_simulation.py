import json
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import MetricRecord

from dass import DassError, load
from dass.data import read_split, write_synthetic_data
from dass.data.synthetic import CLASSES
from dass.federated import Config, messages, simulate, simulation
from dass.federated.config import Plan
from dass.federated.coordinator import Coordinator
from dass.federated.frames import Videos
from dass.federated.site import Site
from dass.inference.inputs import as_normalization, measure_channels
from dass.runs.record import SegmentationFolder
from dass.training import TrainConfig, evaluate_run, train
from tests.federated.conftest import TINY, Heard
from tests.stack.conftest import assert_same_weights, snapshot


@pytest.fixture
def wire(monkeypatch):
    """Every reply of a site. `wire.tamper(site number, reply)` may change them."""

    class Wire(list):
        def tamper(self, site, reply):
            pass

    replies, nodes, answer = Wire(), {}, simulation.answer

    def tapped(app, message):
        replies.append(reply := answer(app, message))
        if app not in nodes:
            nodes[app] = int(messages.note_of(reply, messages.Introduction).name)
        replies.tamper(nodes[app], reply)
        return reply

    monkeypatch.setattr(simulation, "answer", tapped)
    return replies


def is_update(reply):
    return reply.metadata.message_type == "train"


def results(run):
    return json.loads((run / "results.json").read_text())


def test_the_result_is_an_ordinary_run(dass, data, tmp_path):
    run, small = tmp_path / "run", ("--option", "n_layers=3", "--rounds", 2)
    result = dass("federate", "simulate", data, "--sites", 3, "--out", run, *small)
    assert result.code == 0 and "F1@50" in result.out
    features, out = data / "features/synthetic-07.npy", tmp_path / "labels.txt"
    assert dass("predict", run, features, "--out", out).code == 0
    assert out.read_text() == (run / "predictions/synthetic-07.txt").read_text()
    assert evaluate_run(run).scores.acc == results(run)["acc"]
    assert sorted(name for own in results(run)["sites"].values() for name in own) == sorted(CLASSES)
    pooled = as_normalization(measure_channels(read_split(data, 1).train))
    torch.testing.assert_close(load(run).normalization, pooled)
    dass("train", data, "--out", run, "--resume").assert_error("it was dass federate")


def test_backce_learns_the_classes_that_fedavg_confuses(tmp_path):
    write_synthetic_data(tmp_path / "data", videos=12, channels=128, actions=8)
    options = {"n_layers": 2, "n_features": 16, "n_stages": 1}
    config = Config(rounds=20, options=options, model="mstcn", learning_rate=5e-3)
    accuracy = {
        method: simulate(
            tmp_path / "data", tmp_path / method, replace(config, method=method), sites=3
        ).scores.acc
        for method in ("fedavg", "backce", "fedseg")
    }
    assert min(accuracy["backce"], accuracy["fedseg"]) > max(95, accuracy["fedavg"] + 3), accuracy
    losses = {method: results(tmp_path / method)["losses"] for method in accuracy}
    # The contrast starts in the second round.
    assert losses["fedseg"][0] == pytest.approx(losses["backce"][0])
    assert losses["fedseg"][1] > losses["backce"][1] + 0.1


@pytest.mark.parametrize("model", ["dass-source", "mstcn2", "asformer"])
def test_the_other_models_learn_with_the_contrast(data, config, tmp_path, model):
    config = replace(config, model=model, options=TINY | {"n_stages": 2}, subsample=4)
    simulate(data, tmp_path / "run", config, sites=2)
    state = SegmentationFolder(tmp_path / "run").read_checkpoint().optimizer
    assert state["move.embedder.0.weight"].any() and load(tmp_path / "run").epoch == 3


def test_only_weights_counts_and_metrics_leave_a_site(data, config, tmp_path, wire, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    simulate(data, tmp_path / "run", config, sites=2)
    stored = SegmentationFolder(tmp_path / "run").read_checkpoint()
    weights = {f"model.{k}": v.shape for k, v in stored.model.items()}
    weights |= {k: v.shape for k, v in stored.optimizer.items() if k.startswith("embedder.")}
    seen = set()
    for reply in wire:
        content, kind = reply.content, reply.metadata.message_type
        notes = {k: json.loads(dict(v).pop("json")) for k, v in content.config_records.items()}
        groups = {group: messages.tensors_of(reply, group) for group in content.array_records}
        shapes = {group: {k: v.shape for k, v in own.items()} for group, own in groups.items()}
        metrics = {k: set(v) for k, v in content.metric_records.items()}
        assert "synthetic" not in repr(notes) and str(tmp_path) not in repr(notes)
        for record in content.config_records.values():
            assert list(record) == ["json", "shapes"]
            assert json.loads(record["shapes"]) == json.loads(json.dumps(shapes))
        if kind == "query.greeting":
            assert list(notes) == ["note"] and not metrics
            assert set(notes["note"]) == {"name", "labelled", "form", "examples", "frames"}
            assert notes["note"]["form"] == [False, 10, None, None]
            assert shapes == {"moments": {"mean": (10, 1), "variance": (10, 1)}}
        elif kind == "train":
            assert notes == {"note": {"classes": list(CLASSES)}} and shapes == {"weights": weights}
            assert metrics == {"metrics": {"num-examples", "loss", "seconds"}}
        else:
            assert not content
        seen.add(kind)
    assert len(seen) == 3


def test_a_site_never_sees_the_labels_that_it_does_not_declare(data, config, tmp_path):
    simulate(data, tmp_path / "first", config, sites=2, alone=1)
    (own,) = results(tmp_path / "first")["sites"].values()
    first, *others = sorted(set(CLASSES) - set(own))
    for video in read_split(data, 1).train:
        labels = [first if CLASSES[n] in others else CLASSES[n] for n in video.labels]
        (data / f"groundTruth/{video.name}.txt").write_text("\n".join(labels))
    scored = simulate(data, tmp_path / "second", config, sites=2, alone=1)
    assert_same_weights(tmp_path / "first", tmp_path / "second")
    assert "cannot tell those apart" in scored.notes[-1]


def test_the_weights_are_the_mean_by_examples_and_then_the_momentum(data, config, tmp_path, wire):
    simulate(data, tmp_path / "run", replace(config, server_momentum=0.5), sites=4)
    updates = [messages.tensors_of(reply, "weights") for reply in wire if is_update(reply)]
    start = Coordinator(Plan(config.resolved(False), list(CLASSES), 10), {}, None, 1, None).network
    for name, value in SegmentationFolder(tmp_path / "run").read_checkpoint().model.items():
        path = [start.model.state_dict()[name]] * 2
        for first in (0, 4, 8):
            own = (update[f"model.{name}"] for update in updates[first : first + 4])
            mean = sum(n * weights for n, weights in zip([2, 2, 1, 1], own, strict=True)) / 6
            path.append(mean + 0.5 * (path[-1] - path[-2]))
        torch.testing.assert_close(value, path[-1])


def _set_bias(value, name="model.stage1.conv_out.bias"):
    def tamper(reply):
        weights = messages.tensors_of(reply, "weights") | {name: value}
        reply.content.update(messages.pack(messages.Update(list(CLASSES)), weights=weights))

    return tamper


def _set_metrics(**changes):
    def tamper(reply):
        reply.content["metrics"] = MetricRecord(dict(reply.content["metrics"]) | changes)

    return tamper


def _reverse_classes(reply):
    reply.content["note"]["json"] = json.dumps({"classes": CLASSES[::-1]})


def _damage(reply):
    reply.content["weights"]["values"].data = b"cut short"


@pytest.mark.parametrize(
    ("tamper", "words"),
    [
        (_set_bias(torch.zeros(1)), "conv_out.bias has shape (1,)"),
        (_set_bias(torch.zeros(7).double()), "of torch.float64, not"),
        (_set_bias(torch.full((7,), torch.nan)), "conv_out.bias holds NaN"),
        (_set_bias(torch.zeros(7), "extra"), "the tensor 'extra'"),
        (_damage, "its weights cannot be read"),
        (_reverse_classes, "other classes"),
        (_set_metrics(loss=float("nan")), "its loss is nan"),
        (_set_metrics(**{"num-examples": 10**9}), "the site's 3 examples"),
    ],
)
def test_a_bad_update_is_rejected_by_name(data, config, tmp_path, wire, tamper, words):
    wire.tamper = lambda site, reply: site == 2 and is_update(reply) and tamper(reply)
    run, heard = tmp_path / "run", Heard()
    simulate(data, run, replace(config, rounds=1), sites=2, monitor=heard)
    (failure,) = heard.failures
    assert "round 1: the update of site 2 is rejected" in failure and words in failure
    assert words in results(run)["rounds"][0]["rejected"]["2"]
    sound = messages.tensors_of(next(filter(is_update, wire)), "weights")
    for name, value in SegmentationFolder(run).read_checkpoint().model.items():
        assert value.equal(sound[f"model.{name}"])


def test_a_round_without_a_sound_update_stops_and_resumes_exactly(data, config, tmp_path, wire):
    config = replace(config, sites_per_round=2, batch_size=2)
    simulate(data, tmp_path / "whole", config, sites=3)
    assert [len(r["local_seconds"]) for r in results(tmp_path / "whole")["rounds"]] == [2, 2, 2]
    wire.clear()
    wire.tamper = lambda _, reply: sum(map(is_update, wire)) > 4 and _damage(reply)
    with pytest.raises(DassError, match="round 3 got no valid update"):
        simulate(data, tmp_path / "run", config, sites=3)
    assert load(tmp_path / "run").notes == ["Training stopped after 2 of 3 epochs."]
    del wire.tamper
    before = snapshot(tmp_path / "run")
    with pytest.raises(DassError, match="cannot resume with sites 2; it was 3"):
        simulate(data, tmp_path / "run", config, sites=2, resume=True)
    assert snapshot(tmp_path / "run") == before
    simulate(data, tmp_path / "run", config, sites=3, resume=True)
    assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_unlabelled_ignored_and_background_are_three_things(data, config):
    split = read_split(data, 1)
    data = Videos(split.data, split.train)
    site = Site("a", data, ["background", "pour"], ["stir"], torch.device("cpu"))
    classes = ["x", "Pour", "y", "background"]
    assert site.label_table(classes) == [3, 4, 4, 1, -100, 4, 4]
    plan = Plan(replace(config, batch_size=2).resolved(images=False), classes, 10)
    trainer = site.trainer(plan, {})
    assert np.isfinite(trainer.train(trainer.network.state_dict(), 2, "a"))
    # Pseudo-labels must move with the frames that they are about.
    pseudo = [batch.labels[0] for batch in trainer.loader.in_order()]
    assert all(batch.labels.equal(moved) for batch, moved in trainer.loader.shuffled([0], pseudo))


@pytest.mark.parametrize(("sites", "each", "sizes"), [(4, None, [3, 3, 3, 2]), (22, 2, [2] * 22)])
def test_every_class_is_dealt(sites, each, sizes):
    dealt = simulation.deal_classes(11, sites, each, seed=0)
    assert [len(set(own)) for own in dealt] == sizes
    assert {label for own in dealt for label in own} == set(range(11))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--sites", 7), "has 6 training examples for 7 sites"),
        (("--sites", 0), "sites must be 1 or more"),
        (("--classes-per-site", 1), "must lie in 2 to 7"),
        (("--method", "fedprox"), "unknown method"),
        (("--model", "unet"), "not a model for videos"),
        (("--model", "edtcn"), "needs every frame's class"),
        (("--option", "priors=true"), "priors need every frame's class"),
        (("--option", "window=4"), "bad option for dass"),
    ],
)
def test_a_bad_request_changes_nothing(dass, data, tmp_path, flags, words):
    dass("federate", "simulate", data, "--out", tmp_path / "run", *flags).assert_error(words)
    assert not (tmp_path / "run").exists()


def test_a_plain_run_is_not_resumed_as_a_federation(data, config, tmp_path):
    train(TrainConfig(str(data), options=TINY, epochs=1), tmp_path / "run")
    with pytest.raises(DassError, match="it was dass train"):
        simulate(data, tmp_path / "run", config, resume=True)


def test_a_stored_run_predicts_and_resumes(data, tmp_path):
    """Never regenerate it: add a folder for each new format."""
    run = shutil.copytree(Path(__file__).parent / "stored/format_4", tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text())
    probabilities = load(run).probabilities(np.sin(np.arange(30.0)).reshape(10, 3))
    np.testing.assert_allclose(probabilities, expected["probabilities"], 1e-4)
    config = Config(method="fedseg", rounds=3, options={"n_layers": 3, "n_features": 4})
    simulate(data, run, config, sites=2, resume=True)
    assert results(run)["losses"][:2] == expected["losses"] and len(results(run)["losses"]) == 3


def test_a_resumed_run_inherits_what_the_command_leaves_out(dass, data, tmp_path):
    flags = ["--method", "fedseg", "--server-momentum", 0, "--seed", 3, "--sites", 2]
    flags += ["--option", "n_layers=3", "--option", "n_features=4", "--background", "take"]
    simulated = ["federate", "simulate", data, "--out"]
    assert dass(*simulated, tmp_path / "whole", *flags, "--rounds", 2).code == 0
    assert dass(*simulated, tmp_path / "run", *flags, "--rounds", 1).code == 0
    resumed = [*simulated, tmp_path / "run", "--resume"]
    dass(*resumed, "--seed", 0).assert_error("cannot resume with seed 0; it was 3")
    assert dass(*resumed, "--rounds", 2, "--option", "n_layers=3").code == 0
    assert results(tmp_path / "run")["losses"] == results(tmp_path / "whole")["losses"]
