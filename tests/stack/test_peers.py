"""Each model against the golden vectors of its original code."""

import json

import pytest
import torch

import dass_kernels as dk
from dass.models import MultiStageTCN, build, import_state_dict
from dass.models.asrf import refine_with_boundaries
from dass.models.barriers import barrier_loss, barrier_targets, select_barriers
from dass.models.bcn import clamped_softmax
from dass.models.importing import recognise
from dass.models.registry import spec_of
from testing.compare import GOLDEN_GRADIENT, GOLDEN_OUTPUT, assert_close
from testing.shared import golden, golden_state, shared

PEERS = ["mstcn", "mstcn2", "asformer", "asrf", "edtcn", "bcn"]
unpadded = pytest.mark.parametrize("case", ["", "short/"])


@pytest.fixture(params=["cpu", "reference"], autouse=True)
def _backend(request):
    with dk.backend(request.param):
        yield


def imported(kind, file=None, **options):
    arrays = golden(file or kind)
    if kind == "bcn":
        options["dataset"] = json.loads(arrays["config"])["args"]["dataset"]
    model = import_state_dict(golden_state(arrays), kind, **options).eval()
    for name, buffer in model.named_buffers():
        buffer.copy_(arrays[name])
    return model, arrays


def same(actual, expected):
    assert_close(actual, expected, GOLDEN_OUTPUT)


def as_the_peer_gives_it(kind, stages):
    if kind == "edtcn":
        return stages[0]
    return torch.stack([*stages[:-1], clamped_softmax(stages[-1])] if kind == "bcn" else stages)


@pytest.mark.parametrize("first_stage", ["local", "att"])
def test_dass(first_stage):
    arrays = golden(f"dass_{first_stage}")
    state = golden_state(arrays) | {"pe.pe": torch.zeros(1)}
    assert recognise(state) == "dass"
    opened = import_state_dict(state, "dass", first_stage=first_stage)
    constructed = MultiStageTCN(**json.loads(arrays["config"]))
    constructed.load_state_dict(opened.state_dict())
    for model in (opened, constructed):
        same(model.eval()(arrays["input"]).logits, arrays["output"])


@unpadded
@pytest.mark.parametrize("kind", PEERS)
def test_outputs_losses_and_gradients(kind, case):
    model, arrays = imported(kind)
    assert recognise(golden_state(arrays)) == kind
    x = arrays[f"{case}input"].requires_grad_()
    output = model(x)
    loss = model.loss(output, arrays[f"{case}labels"])
    loss.backward()
    name = "output_cls_stages" if kind == "asrf" else "output"
    same(as_the_peer_gives_it(kind, output.stages), arrays[case + name])
    same(loss, arrays[f"{case}loss"])
    assert_close(x.grad, arrays[f"{case}grad/input"], GOLDEN_GRADIENT)
    for key in json.loads(arrays["config"])["grad_keys"]:
        grad = model.get_parameter(spec_of(kind).peer.translate(key)).grad
        assert_close(grad, arrays[f"{case}grad/{key}"], GOLDEN_GRADIENT, key)


@pytest.mark.parametrize("kind", PEERS[:3])
def test_padding_does_not_leak_as_in_the_original(kind):
    model, arrays = imported(kind)
    lengths = arrays["padded/mask"][:, 0].sum(1).long()
    stages = torch.stack(model(arrays["padded/input"], lengths).stages)
    same(stages[:, -1:, :, : lengths[-1]], arrays["padded/output_alone"])


@pytest.mark.parametrize("kind", PEERS)
def test_the_default_is_the_published_size(kind):
    sizes = json.loads(shared("golden/shapes.json").read_text())
    shapes = next(v for k, v in sizes[kind].items() if k != "args" and isinstance(v, dict))
    expected = {spec_of(kind).peer.translate(key): tuple(shape) for key, shape in shapes.items()}
    expected.pop("", None)
    with torch.device("meta"):
        parameters = dict(build(kind, 2048, 19).named_parameters())
    post = [parameters.pop(name) for name in list(parameters) if name.startswith("post_")]
    assert {name: tuple(p.shape) for name, p in parameters.items()} == expected
    if kind == "bcn":
        assert sum(p.numel() for p in post) == sizes["bcn_resized_bgm"]["parameters"]


@unpadded
def test_asformers_corrected_window(case):
    model, arrays = imported("asformer", window="corrected")
    same(torch.stack(model(arrays[f"{case}input"]).stages), arrays[f"{case}output_fixed_window"])


@unpadded
def test_asrfs_boundaries_and_refined_labels(case):
    model, arrays = imported("asrf")
    output = model(arrays[f"{case}input"])
    same(torch.stack(output.boundaries), arrays[f"{case}output_boundary_stages"])
    assert torch.equal(model.decode(output), arrays[f"{case}output_refined"].long())


@pytest.mark.parametrize("case", range(4))
def test_asrfs_refinement_alone(case):
    logits, boundary, expected = (
        golden("asrf")[f"refine/{case}/{name}"][0] for name in ("cls", "boundary", "output")
    )
    assert torch.equal(refine_with_boundaries(logits, boundary[0]), expected.long())


@pytest.mark.parametrize(("file", "case"), [("bcn", ""), ("bcn", "short/"), ("bcn_fullwidth", "")])
def test_bcns_barriers_and_weights(file, case):
    model, arrays = imported("bcn", file)
    output = model(arrays[f"{case}input"])
    same(output.boundaries[0].sigmoid(), arrays[f"{case}output_barrier"])
    for name, labels in (("output", None), ("output_train", arrays[f"{case}labels"])):
        fused, weights = model.fuse(output.stages[:-1], output.boundaries[0], None, labels)
        same(as_the_peer_gives_it("bcn", [*output.stages[:-1], fused]), arrays[case + name])
        same(torch.stack(weights), arrays[f"{case}{name}_weights"])


@unpadded
def test_bcns_pretraining_targets_and_loss(case):
    arrays = golden("bcn")
    for name in ("bgm_target", "resized_target"):
        targets = barrier_targets(arrays[f"{case}labels"][0], [0], len(arrays[case + name]), 0.05)
        same(targets, arrays[case + name])
        assert torch.equal(targets > 0.5, arrays[case + name] > 0.5)
    loss = barrier_loss(arrays[f"{case}output_barrier"][0, 0], arrays[f"{case}bgm_target"])
    same(loss, arrays[f"{case}bgm_loss"])


@unpadded
def test_bcns_post_processing(case):
    state = {k.partition("/")[2]: v for k, v in golden("bcn").items() if "resized_state/" in k}
    model, arrays = imported("bcn", post_processor=state)
    post, scores = model.post_processor, arrays[f"{case}resized_output"]
    same(post.resize(arrays[f"{case}input"]), arrays[f"{case}resized_input"])
    same(post(arrays[f"{case}resized_input"]).sigmoid(), scores)
    same(select_barriers(scores).flatten(), arrays[f"{case}resized_barriers"])
    same(post.pool(arrays[f"{case}output"][-1], scores), arrays[f"{case}output_post"])
    labels = model.decode(model(arrays[f"{case}input"]))
    assert torch.equal(labels, arrays[f"{case}output_post"].argmax(1))
