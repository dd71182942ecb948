from dataclasses import dataclass

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tensors import LAYOUTS, arranged, nan_padded

widths = st.sampled_from([1, 2, 7, 16, 24, 33, 48, 64, 65, 100])
dilations = st.sampled_from([1, 2, 3, 8, 17, 64, 100, 512])
kernel_sizes = st.sampled_from([3, 5, 7])
rates = st.sampled_from([0.0, 0.0, 0.25, 0.5])


def given_on_each_target(**strategies):
    """`given`, with fewer examples for Triton, which interprets or compiles anew for each."""

    def decorate(test):
        def run(target):
            examples = 16 if target.backend == "triton" else settings().max_examples
            settings(max_examples=examples)(given(**strategies)(test))(target)

        return run

    return decorate


@dataclass
class BatchCase:
    videos: int
    frames: int
    length_list: list | None
    layout: str
    grad_layout: str
    threads: int
    seed: int

    @property
    def lengths(self):
        return None if self.length_list is None else torch.tensor(self.length_list)

    def start(self):
        torch.manual_seed(self.seed)
        torch.set_num_threads(self.threads)

    def input(self, x):
        return arranged(nan_padded(x, self.lengths), self.layout)

    def grad(self, channels):
        grad_y = torch.randn(self.videos, channels, self.frames)
        return arranged(nan_padded(grad_y, self.lengths), self.grad_layout)


@st.composite
def batches(draw, most_frames=450):
    videos = draw(st.integers(1, 3))
    frames = draw(st.sampled_from([1, 2, 8, 17, 96, 97, 193]) | st.integers(1, most_frames))
    lengths = st.none() | st.lists(st.integers(0, frames), min_size=videos, max_size=videos)
    layouts = st.sampled_from(LAYOUTS)
    return BatchCase(
        videos,
        frames,
        draw(lengths),
        draw(layouts),
        draw(layouts),
        draw(st.sampled_from([1, 2, 3])),
        draw(st.integers(0, 2**16)),
    )
