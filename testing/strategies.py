from dataclasses import dataclass, replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from testing.tensors import LAYOUTS, arranged, nan_padded

widths = st.sampled_from([1, 2, 7, 16, 24, 33, 48, 64, 65, 100])
dilations = st.sampled_from([1, 2, 3, 8, 17, 64, 100, 512])
kernel_sizes = st.sampled_from([3, 5, 7])
rates = st.sampled_from([0.0, 0.0, 0.25, 0.5])


def given_on_each_target(batch, **strategies):
    """`given`, with fewer examples for Triton, which compiles anew for each, or interprets them."""

    def decorate(test):
        def run(target):
            examples = 16 if target.backend == "triton" else settings().max_examples
            slow = target.backend == "triton" and target.emulated
            drawn = strategies | {"batch": batch.map(BatchCase.shortened) if slow else batch}
            settings(max_examples=examples)(given(**drawn)(test))(target)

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

    def shortened(self):
        """Two videos of three tiles, at most."""
        frames = (self.frames - 1) % 140 + 1
        lengths = self.length_list and [n % (frames + 1) for n in self.length_list[:2]]
        return replace(self, videos=min(self.videos, 2), frames=frames, length_list=lengths)

    def start(self):
        torch.manual_seed(self.seed)
        torch.set_num_threads(self.threads)

    def input(self, x):
        return arranged(nan_padded(x, self.lengths), self.layout)

    def grad(self, channels):
        # With a mean, or a lone bias's gradient could cancel to less than its own rounding.
        grad_y = 0.5 + torch.randn(self.videos, channels, self.frames)
        return arranged(nan_padded(grad_y, self.lengths), self.grad_layout)


@st.composite
def batches(draw, max_frames=450):
    videos = draw(st.integers(1, 3))
    frames = draw(st.sampled_from([1, 2, 8, 17, 96, 97, 193]) | st.integers(1, max_frames))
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
