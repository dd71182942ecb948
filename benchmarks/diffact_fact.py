"""DiffAct and FACT against plain PyTorch forms of their papers' code, on one core.

The plain forms use our weights, and are checked to give our results. They leave out the originals'
Python loops over frames, share our vectorised losses and use torch's fused Adam, so they are
faster than the originals. Run `python -m benchmarks.diffact_fact`.
"""

import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dass_kernels as dk
from benchmarks import docs
from benchmarks.timing import Turns
from benchmarks.work import FUSED, Work
from dass.models import build
from dass.models.diffact import DiffAct, MixedLayer
from dass.models.fact import FACT, Result
from dass.models.segmenter import Output, Segmenter
from dass.runs.optimizers import FlatAdam
from testing.compare import assert_close

PLAIN, INPUTS, ROUNDS = "plain", 2048, 7
# The data set whose settings are used, its classes, and a usual video's frames and segments.
SIZES = {"gtea": (11, 1100, 33), "50salads": (19, 11_500, 20), "breakfast": (48, 2100, 7)}


def conv(layer: Any, x: Tensor) -> Tensor:
    return F.conv1d(x, layer.weight, layer.bias, padding="same", dilation=layer.dilation)


@functools.cache
def tap_places(frames: int, taps: int, dilation: int) -> Tensor:
    return (torch.arange(frames)[:, None] + torch.arange(taps) * dilation).flatten()


def plain_layer(layer: MixedLayer, condition: Tensor | None, _: Any, h: Tensor) -> Tensor:
    u, frames = F.dropout(h, layer.rate, layer.training), h.shape[2]
    both = (
        u
        if condition is None
        else torch.cat([u, F.dropout(condition, layer.rate, layer.training)], 1)
    )
    places, reach = tap_places(frames, layer.taps, layer.dilation), layer.taps // 2 * layer.dilation
    k, v, inside = (
        F.pad(own, (reach, reach))[..., places].unflatten(2, (frames, -1))
        for own in (
            conv(layer.att_linear_k, both),
            conv(layer.att_linear_v, u),
            torch.ones(1, 1, frames),
        )
    )
    scores = (conv(layer.att_linear_q, both)[..., None] * k).sum(1, keepdim=True) / math.sqrt(
        k.shape[1]
    )
    attended = ((scores + (inside + 1e-6).log()).softmax(3) * inside * v).sum(3)
    normed = F.instance_norm(conv(layer.conv_block[0], u) + attended)
    return h + conv(layer.ffn_block[2], conv(layer.ffn_block[0], normed).relu())


class PlainEncoder(nn.Module):
    def __init__(self, ours: Any) -> None:
        super().__init__()
        self.ours = ours

    def forward(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        options, tapped = self.ours.options, []
        x = F.dropout1d(x, options["channel_dropout"], self.training)
        h = conv(self.ours.conv_in, F.dropout1d(x.mT, options["frame_dropout"], self.training).mT)
        for index, layer in enumerate(self.ours.encoder.layers):
            h = plain_layer(layer, None, None, h)
            tapped += [h] if index in options["taps"] else []
        return conv(self.ours.conv_out, h), torch.cat(tapped, 1)


def plain_diffact(ours: DiffAct) -> DiffAct:
    model: Any = copy.deepcopy(ours)
    model.encoder, decoder = PlainEncoder(model.encoder), model.decoder

    def bound(condition: Tensor, _: Any) -> Callable[[Tensor, Tensor], Tensor]:
        def run(noisy: Tensor, step: Tensor) -> Tensor:
            h = conv(decoder.conv_in, noisy) + step
            for layer in decoder.module.layers:
                h = plain_layer(layer, condition, None, h)
            return conv(decoder.conv_out, h)

        return run

    decoder.bound = bound
    return model


def plain_sampling(model: DiffAct, x: Tensor) -> Output:
    """One subsequence after another, each with its own calls of the encoder and the decoder."""
    rate, frames, parts = model.rate, x.shape[2], []
    like, count = (
        torch.empty(1, len(model.class_weight), -(-frames // rate)),
        model.options["sampling_steps"],
    )
    draws = model._noise([frames], like)
    noise = [next(draws) for _ in range(count)]
    for offset in range(rate):
        condition = model.encoder(x[..., offset::rate].contiguous(), None)[1]
        own = (each[offset, None, :, : condition.shape[2]] for each in noise)
        parts.append(
            F.pad(model.sample(condition, None, own), (0, like.shape[2] - condition.shape[2]))
        )
    return Output([model.averaged(torch.cat(parts), torch.tensor([frames]), frames).log()])


def split(u: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return torch.cat([u[:, :-count], u[:, -count:].softmax(1)], 1), u[:, -count:]


def plain_frames(branch: Any, h: Tensor) -> tuple[Tensor, Tensor]:
    for layer in branch.layers:
        if hasattr(layer, "conv_fusion"):
            both = torch.cat([conv(layer.conv_dilated_1, h), conv(layer.conv_dilated_2, h)], 1)
            h = h + layer.dropout(conv(layer.conv_fusion, both).relu())
        else:
            h = h + layer.dropout(conv(layer.conv_1x1, conv(layer.conv_dilated, h).relu()))
    return split(conv(branch.conv_out, h)[0].T, branch.classes)


def plain_tokens(branch: Any, a: Tensor, places: Tensor, f: Tensor | None) -> tuple[Tensor, Tensor]:
    for layer in branch.layers:
        drop = functools.partial(F.dropout, p=layer.rate, training=layer.training)
        layer.multihead_attn.dropout = (own := layer.self_attn or layer.multihead_attn).dropout = (
            layer.rate
        )
        a = layer.norm1(a + drop(own(a + places, a + places, a, need_weights=False)[0]))
        if f is not None:
            a = layer.norm2(a + drop(layer.multihead_attn(a + places, f, f, need_weights=False)[0]))
        a = (layer.norm3 or layer.norm2)(a + drop(layer.linear2(drop(layer.linear1(a).relu()))))
    return split(branch.out_linear(branch.norm(a)), branch.classes + 1)


def plain_cross(
    cross: Any, x: Tensor, y: Tensor, keys: Tensor, queries: Tensor
) -> tuple[Tensor, Tensor]:
    logits = cross.Y_Q(queries) @ cross.X_K(keys).T / math.sqrt(x.shape[1])
    both = torch.cat([y, logits.softmax(1) @ cross.X_V(x)], 1)
    return cross.Y_W(F.dropout(both, cross.rate, cross.training)), logits


def plain_blocks(model: FACT, x: Tensor) -> list[Result]:
    if model.training:
        x = F.dropout1d(x, model.options["channel_dropout"]) * model.time_mask(x)
    (first, *others), places = model.block_list, model.action_query[:, 0]
    f, logits = plain_frames(first.frame_branch, conv(first.frame_branch.conv_in, x))
    a, token_logits = plain_tokens(first.action_branch, torch.zeros_like(places), places, f)
    results, wide = [Result(logits, token_logits)], F.pad(places, (0, f.shape[1] - places.shape[1]))
    for block in others:
        s, runs, run_logits = f, None, None
        if block.kind == "U":
            _, runs, sizes = logits.argmax(1).unique_consecutive(
                return_inverse=True, return_counts=True
            )
            means = f.new_zeros(len(sizes), f.shape[1]).index_add(0, runs, f) / sizes[:, None]
            s, run_logits = split(
                block.seg_combine(block.seg_update(means)[0].relu()), block.classes
            )
        a, f2a = plain_cross(block.f2a_layer, s, a, s, a + wide)
        a, token_logits = plain_tokens(block.action_branch, a, places, None)
        g, a2f = plain_cross(block.a2f_layer, a, s, a + wide, s)
        g = g if runs is None else block.sf_merge(torch.cat([g[runs], f], 1)).relu()
        f, logits = plain_frames(block.frame_branch, g.T[None].contiguous())
        results.append(Result(logits, token_logits, f2a.T, a2f, runs, run_logits))
    return results


def plain_fact(ours: FACT) -> FACT:
    model: Any = copy.deepcopy(ours)
    model.run = functools.partial(plain_blocks, model)
    return model


def video(dataset: str) -> tuple[Tensor, Tensor]:
    """Features that show their classes, so that a trained FACT finds about as many runs."""
    classes, frames, segments = SIZES[dataset]
    labels = (
        torch.randint(1, classes, (segments,)).cumsum(0)[torch.arange(frames) * segments // frames]
        % classes
    )
    return (torch.randn(classes, INPUTS)[labels] + torch.randn(frames, INPUTS)).T[
        None
    ].contiguous(), labels[None]


def stepping(
    model: Segmenter, optimizer: Any, x: Tensor, labels: Tensor, clip: bool
) -> Callable[[], None]:
    def step() -> None:
        optimizer.zero_grad()
        model.train().training_loss(x, labels, None).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 10, foreach=True)
        optimizer.step()

    return step


def steps(name: str, dataset: str, warm_up: int) -> dict[str, Work]:
    """One video's forward pass, loss, backward pass and Adam, after `warm_up` steps of training."""
    (x, labels), clips = video(dataset), name == "fact"
    ours = build(name, INPUTS, SIZES[dataset][0], dataset=dataset)
    learn = stepping(ours, torch.optim.Adam(ours.parameters(), 1e-4, fused=True), x, labels, clips)
    for _ in range(warm_up):
        learn()
    plain: Any = {"diffact": plain_diffact, "fact": plain_fact}[name](ours)

    def loss(model: Segmenter) -> Tensor:
        torch.manual_seed(0)
        return model.eval().training_loss(x, labels, None)

    assert_close(loss(ours), dk.backend("reference")(loss)(plain), 1e-3)
    # At this rate the weights stay as they are, and so do FACT's runs.
    flat = FlatAdam([ours.parameters()], 1e-12, max_norm=10 if clips else None)
    flat.flatten_stacks(ours)
    theirs = stepping(
        plain, torch.optim.Adam(plain.parameters(), 1e-12, fused=True), x, labels, clips
    )
    runs = {FUSED: stepping(ours, flat, x, labels, False), PLAIN: dk.backend("reference")(theirs)}
    return {form: Work(run, lambda: None) for form, run in runs.items()}


def predictions(dataset: str) -> dict[str, Work]:
    x, ours = video(dataset)[0], build("diffact", INPUTS, SIZES[dataset][0], dataset=dataset).eval()
    plain = plain_diffact(ours).eval()
    forms = {FUSED: lambda: ours(x), PLAIN: lambda: plain_sampling(plain, x)}
    with torch.no_grad():
        assert_close(*(run().logits.exp() for run in forms.values()), 1e-2)
    return {
        form: Work(torch.no_grad()(lambda run=run: ours.decode(run())), lambda: None)
        for form, run in forms.items()
    }


WORKS: dict[str, Callable[[], dict[str, Work]]] = {
    **{f"DiffAct, step, `{d}`": functools.partial(steps, "diffact", d, 0) for d in SIZES},
    **{f"DiffAct, prediction, `{d}`": functools.partial(predictions, d) for d in SIZES},
    "FACT, first step, `gtea`": functools.partial(steps, "fact", "gtea", 0),
    "FACT, step 100, `gtea`": functools.partial(steps, "fact", "gtea", 100),
    "FACT, step 10, `breakfast`": functools.partial(steps, "fact", "breakfast", 10),
}


def measure(wanted: str) -> Iterator[list[str]]:
    for title in (title for title in WORKS if wanted in title):
        torch.manual_seed(0)
        turns = Turns(WORKS[title](), [1])
        for number in range(1 + (ROUNDS if "breakfast" not in title else 3)):
            turns.round()
            if number == 0:
                turns.forget()
        ours, plain = turns.rows(title)
        row = [
            title,
            f"{1e3 * ours.seconds:,.0f} ms",
            f"{1e3 * plain.seconds:,.0f} ms",
            f"{plain.against_fused:.1f}×",
        ]
        print(*row, sep=" | ", flush=True)
        yield row


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = list(measure("".join(sys.argv[1:])))
    if not sys.argv[1:]:
        docs.fill(
            "accuracy.md",
            {"diffact-fact": docs.table(["Work", "Ours", "Plain", "Faster by"], rows)},
        )
