"""What a patched model still is, and still works with."""

import copy
import inspect
import io
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dass_kernels as dk
from dass_kernels import cpu
from testing.compare import GOLDEN_GRADIENT, GOLDEN_OUTPUT, TOLERANCES, assert_close
from testing.hosts import attending as a
from testing.hosts import convolutional as c
from tests.accelerate.checks import (
    assert_same,
    assert_same_now,
    calls,
    holes,
    pair,
    set_rates,
    video,
)

HOSTS = {
    "ms-tcn": (c.MSTCN, lambda frames=41: (video(5, frames), holes(frames))),
    "MS-TCN2": (c.MSTCN2, lambda frames=41: (video(5, frames),)),
    "MuCon": (c.ListedStage, lambda frames=41: (video(5, frames),)),
    "ASFormer": (lambda: a.ASFormer(depth=2), lambda frames=41: (video(5, frames), holes(frames))),
    "DASS": (a.DASS, lambda frames=41: (video(5, frames),)),
}


@pytest.fixture(params=HOSTS)
def host(request):
    make, arguments = HOSTS[request.param]
    return make(), arguments


def is_fused(model, args):
    counts = calls(model, *args)
    return counts["dilated_stack"] + counts["attention_residual"] > 0


def test_objects_keys_and_generators_stay_as_they_were(host):
    model, arguments = host
    model.norm = nn.BatchNorm1d(3)
    next(model.children()).eval()

    def describe():
        return (
            [(name, id(m), m.training, list(vars(m))) for name, m in model.named_modules()],
            [(name, id(p), p.grad, p._version) for name, p in model.named_parameters()],
            {name: value.tolist() for name, value in model.state_dict().items()},
            (repr(model), inspect.signature(model.forward)),
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        )

    before = describe()
    with torch.inference_mode(), torch.autocast("cpu"):
        dk.accelerate(model)
    assert describe() == before
    assert is_fused(model, arguments())


def test_probes_call_no_hook_and_move_no_statistic():
    class Normed(c.Stage):
        def forward(self, x):
            return super().forward(self.norm(x))

    stage, seen = Normed(c.Plain), []
    stage.norm = nn.BatchNorm1d(5)
    for module in (stage, stage.norm, stage.layers[1]):
        module.register_forward_hook(lambda module, *_: seen.append(module))
    stage.head.weight.register_hook(seen.append)
    report = dk.accelerate(stage)
    assert not seen and stage.norm.num_batches_tracked == 0
    assert len(report.accelerated) == 3 and not report.notes
    stage(video())
    assert seen == [stage.norm, stage.layers[1], stage]


def test_an_earlier_optimiser_trains_to_the_same_weights(host):
    model, arguments = host
    set_rates(0.0, model)
    original, args = copy.deepcopy(model), arguments()
    optimisers = [torch.optim.SGD(each.parameters(), 0.05) for each in (model, original)]
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    dk.accelerate(model)
    for each, optimiser in zip((model, original), optimisers, strict=True):
        for _ in range(5):
            optimiser.zero_grad()
            (each(*args)[-1] - 1).square().mean().backward()
            optimiser.step()
    moved = [nn.utils.parameters_to_vector(each.parameters()) - start for each in (model, original)]
    assert_close(*moved, GOLDEN_GRADIENT)


def test_dropout_keeps_its_rate_and_follows_each_modules_own_mode():
    layer, x = c.Plain(1, 64).eval(), video(64, 500)
    dk.accelerate(layer)
    branch = layer(x) - x
    layer.thin.train().p = 0.3
    dropped = layer(x) - x
    kept = dropped != 0
    assert calls(layer, x) == {"dilated_stack": 1}
    assert abs(kept.float().mean() - 0.7) < 0.02
    assert_close(dropped[kept], branch[kept] / 0.7)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_accelerated_and_has_its_own_weights(host, duplicate):
    model, arguments = host
    original, _ = pair(model)
    other = duplicate(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert is_fused(other, arguments())
    assert_same(other, original, *arguments())


def test_a_pickle_holds_no_recording_of_code_that_may_change(monkeypatch):
    layer, x = c.Plain(1, 8), video(8)
    dk.accelerate(layer)
    stored = pickle.dumps(layer)
    monkeypatch.setattr(c.Plain, "branch", lambda self, x: print() or self.narrow(self.wide(x)))
    assert calls(pickle.loads(stored), x) == {"conv1d": 2}
    assert calls(copy.copy(layer), x) == {"conv1d": 2}


def test_a_replica_runs_on_its_own_weights():
    """DataParallel makes these only for GPUs."""
    model, args = c.MSTCN().eval(), (video(), holes())
    dk.accelerate(model)
    other = c.MSTCN().eval()
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for (module, replica), source in zip(replicas.items(), other.modules(), strict=True):
        replica._modules = {name: replicas[child] for name, child in module._modules.items()}
        for name, parameter in source.named_parameters(recurse=False):
            setattr(replica, name, parameter.clone())
    assert is_fused(replicas[model], args)
    assert_close(replicas[model](*args), other(*args))


def test_data_parallel_and_ddp_before_or_after(tmp_path):
    args = video(), holes()
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        for wrap in (nn.DataParallel, nn.parallel.DistributedDataParallel):
            for wrapped_first in (False, True):
                model = c.MSTCN().eval()
                original = copy.deepcopy(model)
                if not wrapped_first:
                    dk.accelerate(model)
                wrapped = wrap(model)
                if wrapped_first:
                    dk.accelerate(wrapped)
                for each in (wrapped, wrapped, original, original):
                    each(*args).square().sum().backward()
                for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
                    assert_close(ours.grad, theirs.grad, GOLDEN_GRADIENT)
                assert is_fused(model, args)
    finally:
        torch.distributed.destroy_process_group()


def test_undo_restores_the_classes_and_no_other_model_is_touched(host):
    model, arguments = host
    original, report = pair(model)
    assert not is_fused(original, arguments())
    again = dk.accelerate(model)
    assert again.accelerated == report.accelerated
    report.undo()
    assert list(map(type, model.modules())) == list(map(type, original.modules()))


def test_torch_compile_takes_the_fused_ops_in_one_graph(host):
    model, arguments = host
    original, _ = pair(model)
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(model, backend=record, fullgraph=True, dynamic=True)
    for frames in (41, 77):
        assert_same_now(compiled.eval(), original.eval(), *arguments(frames))
    # MuCon's own pooling fixes the length.
    assert len(graphs) == 1 + isinstance(model, c.ListedStage)
    code = "".join(module.code for module in graphs[0].modules() if hasattr(module, "code"))
    assert "torch.ops.dass_kernels" in code
    set_rates(1.0, model, original)
    assert_same_now(compiled.train(), original.train(), *arguments())


def test_a_compiled_model_notices_a_changed_window_mask():
    layer, args = a.BlockAttention(16, 4, decodes=False), (video(16), None, holes())
    dk.accelerate(layer)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    compiled(*args)
    layer.window = layer.make_window(corrected=True)
    with pytest.raises(RuntimeError, match="mask changed"):
        compiled(*args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("make", "more"),
    [
        (lambda: c.Plain(2, 8), lambda: ()),
        (lambda: c.WaveNet(2, 8), lambda: ()),
        (lambda: c.Masked(2, 8), lambda: (holes(),)),
        (lambda: c.Masked(2, 8), lambda: (holes().bool(),)),
        (lambda: c.MaskedStage(c.Masked, 8), lambda: (holes(),)),
        (lambda: c.DualStage(8), lambda: ()),
        (lambda: a.AttentionLayer(4, 8), lambda: (None, holes())),
        (lambda: a.UnfoldedLtam(8, 9), lambda: ()),
    ],
)
def test_autocast_gives_the_hosts_dtype(make, more, dtype):
    module, args = make().eval(), (video(8).to(dtype), *more())
    original, _ = pair(module)
    with torch.autocast("cpu", torch.bfloat16):
        assert calls(module, *args)["conv1d"] == 0
        actual, expected = module(*args), original(*args)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, TOLERANCES[torch.bfloat16])


def test_the_hosts_code_serves_float64_export_transforms_and_second_derivatives():
    model, args = c.MSTCN().eval(), (video(), holes())
    original, _ = pair(model)
    exported = torch.export.export(model, args)
    assert "dass" not in str(exported.graph)
    assert_close(exported.module()(*args), original(*args))
    grads = [
        torch.func.grad(lambda x, m=m: m(x, args[1]).sum())(args[0]) for m in (model, original)
    ]
    assert torch.equal(*grads)
    with dk.backend("reference"):
        assert not is_fused(model, args)
    args = [arg.double() for arg in args]
    assert torch.equal(model.double()(*args), original.double()(*args))


def test_checkpointing_a_fused_stage_repeats_its_dropout():
    stage, x = c.Stage(c.Plain), video().requires_grad_()
    dk.accelerate(stage)
    grads = []
    for run in (stage, lambda x: checkpoint(stage, x, use_reentrant=False)):
        torch.manual_seed(0)
        grads.append(torch.autograd.grad(run(x).sum(), x)[0])
    assert torch.equal(*grads)


def test_a_new_head_new_layers_and_frozen_weights_are_heeded():
    model, x = c.Stage(c.Plain), video()
    original, _ = pair(model)
    for each in (model, original):
        torch.manual_seed(0)
        each.layers[0].requires_grad_(False)
        each.layers[1].wide.weight = nn.Parameter(torch.randn(16, 16, 3) / 7)
    assert calls(model, x)["dilated_stack"] == 1
    assert_same(model, original, x)
    for each in (model, original):
        torch.manual_seed(0)
        each.tail = nn.Conv1d(16, 9, 1)
        each.layers.append(c.Plain(8, 16))
    assert_same(model, original, x)


def test_keywords_work_and_bad_calls_fail_as_they_did():
    layer, x, mask = c.Masked(1, 8).eval(), video(8), holes()
    original, _ = pair(layer)
    assert calls(layer, mask=mask, x=x) == {"dilated_stack": 1}
    assert_close(layer(x[0], mask), original(x[0], mask), GOLDEN_OUTPUT)
    for args, kwargs in (((x,), {}), ((x, mask), {"x": x}), ((x, mask), {"masks": mask})):
        with pytest.raises(TypeError):
            layer(*args, **kwargs)
    with pytest.raises(RuntimeError, match="channels"):
        layer(video(9), mask)


def test_a_host_that_names_a_gpu_is_probed_without_one():
    class Moved(c.Plain):
        def forward(self, x, mask):
            return (x + self.branch(x)) * mask.cuda()[:, :1] * torch.ones(1, device="cuda")

    assert list(dk.accelerate(Moved(1, 8)).accelerated) == [""]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no jit.script")
def test_scripting_names_the_way_round():
    model = nn.Sequential(nn.Identity(), c.Masked(1, 8))
    dk.accelerate(model)
    with pytest.raises(RuntimeError, match=r"cannot compile Masked.*undo\(\)"):
        torch.jit.script(model)


def test_fusing_nothing_warns(monkeypatch):
    with pytest.warns(dk.AccelerateWarning, match="Fused 0 layers"):
        dk.accelerate(nn.Sequential(nn.Linear(3, 3), nn.ReLU()))
    monkeypatch.setattr(cpu, "native", None)
    monkeypatch.setattr(cpu, "_why_missing", "they were not built")
    with pytest.warns(dk.AccelerateWarning, match="they were not built"):
        dk.accelerate(c.Plain(1, 8))
    with pytest.raises(TypeError, match="not dict"):
        dk.accelerate({})
