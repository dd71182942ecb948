"""The ops under torch.compile, export and tracing."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from dass.models import build
from testing import tensors
from testing.compare import assert_all_close, assert_close, outputs_and_gradients
from testing.models import SMALL_MODELS
from testing.ops import DROPOUT_OPS, OPS


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class RecordFusedCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "dass_kernels":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("op", OPS + DROPOUT_OPS, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_registration_passes_opcheck(op, layout):
    x, *parameters = op.inputs()
    with RecordFusedCalls() as recorded:
        outputs_and_gradients(
            lambda *inputs: op.call(*inputs, lengths=torch.tensor([70, 70])),
            [tensors.arranged(x, layout), *parameters],
            x,
        )
    assert len(recorded.calls) == (4 if op.name in ("dual_residual", "conv_block") else 2)
    for func, args in recorded.calls:
        torch.library.opcheck(
            func, torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, args)
        )


@pytest.mark.parametrize("op", OPS + DROPOUT_OPS, ids=str)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_two_hundred_lengths_compile_once_in_one_graph(op):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(op.call, backend=counter, fullgraph=True, dynamic=True)
    parameters = op.parameters(8)
    for frames in range(20, 220):
        x, lengths = torch.randn(2, 8, frames), torch.tensor([frames, frames // 2])
        results = []
        for function in (compiled, op.call):
            torch.manual_seed(frames)
            results.append(
                outputs_and_gradients(
                    lambda *inputs, f=function, n=lengths: f(*inputs, lengths=n),
                    [x, *parameters],
                    x,
                )
            )
        assert_all_close(*results, 0)
    assert "dass_kernels" in counter.graphs[0].print_readable(print_output=False)


@pytest.mark.long
def test_a_whole_model_trains_under_inductor():
    model = build("dass", 6, 3, n_stages=2, n_layers=4, n_features=8, dropout=0, input_dropout=0)

    def loss(x, labels, lengths):
        return model.loss(model(x, lengths), labels)

    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for frames in (40, 57):
        batch = torch.randn(2, 6, frames), torch.randint(3, (2, frames)), torch.tensor([frames, 9])
        values = [function(*batch) for function in (compiled, loss)]
        assert_all_close(*([v, *torch.autograd.grad(v, list(model.parameters()))] for v in values))


class Logits(torch.nn.Module):
    def __init__(self, name="dass"):
        super().__init__()
        self.model = build(name, 6, 3, **SMALL_MODELS[name])

    def forward(self, x):
        return self.model(x).logits


def test_an_export_runs_at_another_length_without_this_package(tmp_path):
    model = Logits().eval()
    shapes = {"x": {2: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(model, (torch.randn(1, 6, 50),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    x = torch.randn(1, 6, 333)
    torch.save(x, tmp_path / "x.pt")
    script = (
        "import sys; sys.modules['dass'] = sys.modules['dass_kernels'] = None; import torch;"
        "torch.save(torch.export.load('model.pt2').module()(torch.load('x.pt')), 'y.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "y.pt"), model(x))


@pytest.mark.parametrize(("name", "shortest"), [("asformer", 2), ("bcn", 2), ("edtcn", 8)])
def test_models_that_reshape_their_frames_export_for_other_lengths(name, shortest):
    model, shapes = Logits(name).eval(), {"x": {2: torch.export.Dim.DYNAMIC}}
    exported = torch.export.export(model, (torch.randn(1, 6, 50),), dynamic_shapes=shapes).module()
    for frames in (shortest, 64, 333):
        x = torch.randn(1, 6, frames)
        assert_close(exported(x), model(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch has no torch.jit.trace")
def test_a_trace_holds_only_torchs_own_ops():
    model = Logits().eval()
    traced = torch.jit.trace(model, torch.randn(1, 6, 50))
    assert "dass_kernels::" not in str(traced.inlined_graph)
    x = torch.randn(1, 6, 333)
    assert_close(traced(x), model(x))
