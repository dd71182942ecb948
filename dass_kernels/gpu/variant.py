"""Describes a call, so that a GPU backend can tell whether it can run it and with which code."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dass_kernels import layout


class Variant(NamedTuple):
    """A kind of call. All calls of one variant run the same compiled kernels.

    The batch size and the number of frames are not part of it. `stored` is the dtype of the
    activations, and `products` that of the multiplications.
    """

    op: str
    stored: torch.dtype
    products: torch.dtype
    widths: tuple[int, ...]  # the input's channels, then any others that the op has
    layouts: tuple[str, ...]  # "first" or "last", for the input and then any others
    taps: int = 1
    depth: int = 1
    has: tuple[str, ...] = ()  # the optional parts that are present

    @staticmethod
    def of(
        op: str,
        x: Tensor,
        products: torch.dtype | None = None,
        widths: Sequence[int] = (),
        channels_last: Sequence[bool] = (),
        taps: int = 1,
        depth: int = 1,
        stored: torch.dtype | None = None,
        **has: bool,
    ) -> "Variant":
        """`widths` and `channels_last` describe the op's other tensors; those of `x` come first."""
        # Under torch.compile, operator.index and `if` turn symbolic values into constants.
        lasts = (layout.is_channels_last(x), *channels_last)
        return Variant(
            op,
            stored or x.dtype,
            products or x.dtype,
            tuple([operator.index(width) for width in (x.shape[1], *widths)]),
            tuple(["last" if last else "first" for last in lasts]),
            operator.index(taps),
            depth,
            tuple([name for name, present in has.items() if present]),
        )

    def __str__(self) -> str:
        widths = "/".join(map(str, self.widths))
        parts = [f"{widths} channels {self.layouts[0]}"] if widths else []
        parts += [f"{self.taps} taps"] * (self.taps > 1) + [f"{self.depth} layers"] * (
            self.depth > 1
        )
        parts += [str(self.products).removeprefix("torch."), *self.has]
        return f"{self.op} ({', '.join(parts)})"
