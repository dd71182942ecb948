import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import dass_kernels as dk
from dass_kernels.ops import checks
from testing import strategies
from testing.compare import assert_all_close, outputs_and_gradients

TWO = torch.tensor(2.0)


def labels_for(videos, classes, frames):
    labels = torch.randint(classes, (videos, frames))
    return labels.masked_fill(torch.rand(videos, frames) < 0.2, -100)


@strategies.given_on_each_target(
    batch=strategies.batches(max_frames=600),
    classes=st.sampled_from([2, 7, 19, 48]),
    stages=st.integers(1, 2),
    weighted=st.booleans(),
)
def test_matches_the_reference(target, batch, classes, stages, weighted):
    batch.start()
    shape = (batch.videos, classes, batch.frames)
    # The gradient jumps at the cap, so the logits lie on a grid and the cap is off it.
    logits = [batch.input(torch.randint(-2, 3, shape).float()) for _ in range(stages)]
    labels, weights = labels_for(*shape), torch.rand(shape[::2]) if weighted else None

    def loss(*stages):
        device = stages[0].device
        return dk.segmentation_loss(
            stages,
            labels.to(device),
            lengths=batch.lengths,
            smoothing=0.4,
            cap=3.3,
            weights=weights.to(device) if weighted else None,
        )

    target.check(loss, logits, TWO)


def test_the_reference_is_the_published_loss():
    logits, labels = 3 * torch.randn(3, 1, 5, 40).double(), labels_for(1, 5, 40)

    def published(stages):
        total = 0
        for z in stages:
            jumps = F.mse_loss(
                z[:, :, 1:].log_softmax(1), z.detach()[:, :, :-1].log_softmax(1), reduction="none"
            )
            total += F.cross_entropy(z, labels) + 0.15 * jumps.clamp(max=16).mean()
        return total

    assert_all_close(
        outputs_and_gradients(lambda z: dk.segmentation_loss(z, labels), [logits], TWO),
        outputs_and_gradients(published, [logits], TWO),
    )


@pytest.mark.parametrize("shape", [(0, 3, 9), (2, 3, 0), (1, 1, 9), (1, 3, 1)])
def test_the_smallest_shapes(target, shape):
    (labels,) = target.place(labels_for(*shape))
    target.check(
        lambda z: dk.segmentation_loss([z], labels.to(z.device)), [torch.randn(shape)], TWO
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_logits_give_a_float32_loss(target, dtype):
    logits, labels = (1000 + 50 * torch.randn(1, 5, 70)).to(dtype), labels_for(1, 5, 70)
    loss, _ = target.check(
        lambda z: dk.segmentation_loss([z], labels.to(z.device), cap=17.3), [logits], TWO
    )
    assert loss.dtype == torch.float32


def test_many_stages_in_different_dtypes(target):
    stages, labels = list(torch.randint(-2, 3, (18, 2, 3, 9)).float()), labels_for(2, 3, 9)
    stages[1] = stages[1].half()
    target.check(lambda *z: dk.segmentation_loss(z, labels.to(z[0].device), cap=99), stages, TWO)


def test_a_bad_label_that_cannot_be_read_gives_nan(target, monkeypatch):
    monkeypatch.setattr(checks, "can_read_values", lambda tensor: False)
    logits, labels = target.place(torch.randn(1, 5, 9), torch.tensor([[0] * 8 + [5]]))
    assert dk.segmentation_loss([logits], labels).isnan()
    assert dk.segmentation_loss([logits], labels, lengths=torch.tensor([8])).isfinite()


def test_nan_reaches_the_loss(target):
    logits, labels = target.place(torch.randn(1, 5, 70), labels_for(1, 5, 70))
    logits[0, 2, 30] = torch.nan
    assert dk.segmentation_loss([logits], labels).isnan()


def test_a_bad_label_is_refused_or_where_it_cannot_be_read_gives_nan():
    logits, labels = torch.randn(1, 5, 9), torch.full((1, 9), 5)
    with pytest.raises(ValueError, match="0 to 4 or be -100, not 5"):
        dk.segmentation_loss([logits], labels)
    compiled = torch.compile(dk.segmentation_loss, backend="aot_eager", fullgraph=True)
    assert compiled([logits.requires_grad_()], labels).isnan()


def test_other_shapes_are_refused():
    logits, labels = torch.randn(1, 5, 9), torch.zeros(1, 9).long()
    with pytest.raises(ValueError, match="one shape"):
        dk.segmentation_loss([logits, logits[:, :3]], labels)
    with pytest.raises(ValueError, match="labels must have shape"):
        dk.segmentation_loss([logits], labels[:, :8])
    with pytest.raises(TypeError, match="int64"):
        dk.segmentation_loss([logits], labels.int())


def test_labels_for_each_class_give_binary_cross_entropy_and_smoothing(target):
    lengths, labels = [40, 25], labels_for(6, 2, 40).view(2, 3, 40)
    logits = torch.randint(-2, 3, (2, 3, 40)).float()

    def by_formula(z):
        losses = []
        for video, length in enumerate(lengths):
            for own, truth in zip(z[video, :, :length], labels[video, :, :length], strict=True):
                known, logs = truth >= 0, F.logsigmoid(torch.stack([-own, own]))
                entropy = F.binary_cross_entropy_with_logits(own[known], truth[known].to(own))
                jumps = (logs[:, 1:] - logs[:, :-1].detach()).square().clamp(max=3.3)
                losses.append(entropy + 0.4 * jumps.mean())
        return torch.stack(losses).mean()

    def loss(z):
        given = labels.to(z.device), torch.tensor(lengths, device=z.device)
        return dk.segmentation_loss([z], given[0], lengths=given[1], smoothing=0.4, cap=3.3)

    z = logits.double().requires_grad_()
    with dk.backend("reference"):
        actual, want = loss(z), by_formula(z)
    torch.testing.assert_close(actual, want)
    torch.testing.assert_close(torch.autograd.grad(actual, z), torch.autograd.grad(want, z))
    target.check(loss, [logits], TWO)
