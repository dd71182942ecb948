from torch import Tensor

from dass_kernels import layout
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch, view


def forward(
    logits: Tensor,
    features: Tensor | None,
    lengths: Tensor | None,
    smoothing: float,
    cap: float,
    sigma: float,
) -> tuple[Tensor, Tensor]:
    stages, videos, classes, _ = logits.shape
    losses, grad = logits.new_empty((stages, videos, classes)), logits.new_empty(logits.shape)
    if features is not None:
        features = layout.arrange(features.float(), layout.is_channels_last(features))
    native.frame_smoothing(
        batch(logits[0], lengths),
        stages,
        classes,
        0 if features is None else features.shape[1],
        smoothing,
        cap,
        sigma,
        view(features),
        *map(address, (logits, losses, grad)),
    )
    return losses.sum(), grad
