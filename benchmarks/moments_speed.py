"""Times span pooling and the scoring of sentences, and writes those tables of docs/moments.md."""

import argparse
import importlib

import torch

import dass_kernels as dk
from benchmarks import dense_tan, docs, machine
from benchmarks.timing import Turns
from benchmarks.work import FUSED, Work
from dass.moments import Config, Finder, Source
from dass.moments.networks import Record, build_network
from testing.compare import assert_all_close, assert_close, outputs_and_gradients

CLIPS, VIDEOS, WIDTH, SENTENCES = 128, 8, 512, 100
FIRST, PACKED, MAP = "fused, channels first", "stacked pools, packed", "stacked pools, into the map"
SHARED, DENSE = "dense, the video's part once", "dense"


def pooling(form: str, clips: int) -> Work:
    torch.manual_seed(0)
    x, spans = torch.randn(VIDEOS, WIDTH, clips).relu(), dk.candidate_spans(clips)
    # Each gets the layout that it is faster in.
    x = (x.mT.contiguous().mT if form == FUSED else x).requires_grad_()

    def function(x):
        if form in (FUSED, FIRST):
            return dk.span_max_pool(x)
        packed = torch.cat(dense_tan.stacked_pools(x, 16), 2)
        return packed if form == PACKED else dense_tan.dense_map(packed, spans, clips)

    grad_y = torch.randn_like(function(x))

    def check() -> None:
        place = (..., spans[:, 0], spans[:, 1] - 1) if form == MAP else ...
        y, grad_x = outputs_and_gradients(function, [x], grad_y)
        expected = outputs_and_gradients(dk.span_max_pool, [x.double()], grad_y[place])
        assert_all_close([y[place], grad_x], expected)

    return Work(lambda: torch.autograd.grad(function(x), x, grad_y), check)


def scoring(form: str, width: int) -> Work:
    torch.manual_seed(0)
    words = [f"w{n}" for n in range(SENTENCES)]
    config = Config.preset("tacos", width=width)
    record = Record(config, Source(""), 4096, {}, "", [], words, None, None, None, None)
    network = build_network(record).eval().requires_grad_(False)
    # Untrained, the layers would shrink every score to the same value.
    for layer in network.context.layers:
        layer.weight.data = (2.4 * config.kernel**2 * layer.weight).contiguous(
            memory_format=torch.channels_last
        )
    finder, sentences = Finder(network, record, 0), [" ".join([word] * 10) for word in words]
    features = finder.open(torch.randn(4096, 500))

    def run(form=form, sentences=sentences):
        if form == FUSED:
            return torch.from_numpy(finder.sentence_scores(features, sentences))
        bins, logits = finder._bins(features), []
        mixed = dense_tan.mixed_map(network, bins)
        for part in network.text(sentences).split(4):
            if form == DENSE:
                mixed = dense_tan.mixed_map(network, bins.expand(len(part), -1, -1))
            logits.append(dense_tan.map_logits(network, mixed, part))
        return torch.cat(logits).sigmoid()

    def check() -> None:
        expected = run(DENSE, sentences[:2])
        assert (expected[0] - expected[1]).std() > 1e-4, "the scores do not depend on the sentence"
        assert_close(run(form, sentences[:2]), expected)

    return Work(run, check)


def table(maker, forms: list[str], size: int, rounds: int, memory: bool) -> list[str]:
    works = {form: maker(form, size) for form in forms}
    for work in works.values():
        work.check()
    turns = Turns(works, [1])
    for _ in range(rounds):
        turns.round()
    rows = [
        [row.form, f"{1000 * row.seconds:.0f}", f"{row.against_fused:.2f}×"]
        for row in turns.rows("")
    ]
    for row in rows if memory else ():
        row.append(f"{machine.peak_memory(maker, row[0], size) / 1e6:.0f}")
    print(
        *(lines := docs.table(["Form", "ms", "Against fused", *["Peak MB"] * memory], rows)),
        sep="\n",
    )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=128, help="of the model that scores sentences")
    width = parser.parse_args().width
    torch.set_num_threads(1)
    docs.fill(
        "moments.md", {"pooling": table(pooling, [FUSED, FIRST, PACKED, MAP], CLIPS, 5, True)}
    )
    docs.fill("moments.md", {"scoring": table(scoring, [FUSED, SHARED, DENSE], width, 1, False)})


if __name__ == "__main__":
    # By its name, under which the process that measures memory imports it.
    importlib.import_module("benchmarks.moments_speed").main()
