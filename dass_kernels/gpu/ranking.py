"""Which GPU backend is fastest for a call. docs/gpu.md has the H100 figures behind each rule."""

import torch

from dass_kernels.gpu.arguments import TILE, Precision
from dass_kernels.gpu.variant import Variant


def fastest_first(variant: Variant, device: torch.device) -> tuple[tuple[str, ...], str]:
    """The backends that beat plain PyTorch, and the reason for the first."""
    if "whole_video" in variant.has:
        return (), "PyTorch's own fused attention is fastest on a whole video"
    convolves = variant.op in ("dilated_conv1d", "dilated_stack")
    if convolves and not Precision.of(variant.products, device).strict:
        narrowest, widest = min(variant.widths), max(variant.widths)
        reason = "Triton's pipelined products are fastest on wide convolutions"
        if narrowest > 2 * TILE:
            return ("triton",), reason
        if narrowest > TILE or widest > 2 * TILE:
            return ("triton", "cuda"), reason
    return ("cuda", "triton"), "the fastest that has this op"
