"""2D-TAN in plain PyTorch on whole maps, as the paper describes it, with a network's weights."""

import torch
from torch import Tensor
from torch.nn import functional

from dass.moments.networks import Detector, Grounder


def stacked_pools(x: Tensor, dense: int, layers=None) -> list[Tensor]:
    """Each length from the one before, by pooling or by the `layers`."""
    clips, size, stride = x.shape[2], 1, 1
    levels = [layers[0](x) if layers else x]
    while size + stride * (1 + (size == dense * stride)) <= clips:
        doubles = size == dense * stride
        if layers:
            levels.append(layers[len(levels)](levels[-1]))
        else:
            levels.append(functional.max_pool1d(levels[-1], *((3, 2) if doubles else (2, 1))))
        stride *= 1 + doubles
        size += stride
    return levels


def dense_map(packed: Tensor, spans: Tensor, clips: int) -> Tensor:
    x = packed.new_zeros(*packed.shape[:2], clips, clips)
    x[..., spans[:, 0], spans[:, 1] - 1] = packed
    return x


def dense_convolutions(network: Grounder | Detector, x: Tensor, mask: Tensor) -> Tensor:
    kernel = network.config.kernel
    padding, ones = network.config.layers * (kernel - 1) // 2, mask.new_ones(1, 1, kernel, kernel)
    for layer in network.context.layers:
        counts = functional.conv2d(mask, ones, padding=padding).round()
        x = functional.conv2d(x, layer.weight, layer.bias, padding=padding).relu_()
        x, mask, padding = x * (1 / counts).where(counts > 0, 0), (counts > 0).to(x.dtype), 0
    return x


def mixed_map(network: Grounder, bins: Tensor) -> Tensor:
    video, config = network.video, network.config
    levels = stacked_pools(video.clips(bins).mT, config.dense, video.convolutions)
    x = dense_map(torch.cat(levels, 2), video.spans, config.clips)
    return video.mixing(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def map_logits(network: Grounder, mixed: Tensor, sentences: Tensor) -> Tensor:
    spans = network.video.spans
    mask = dense_map(mixed.new_ones(1, 1, len(spans)), spans, network.config.clips)
    x = dense_convolutions(
        network, functional.normalize(mixed * sentences[..., None, None]) * mask, mask
    )
    return network.exit(x.permute(0, 2, 3, 1))[:, spans[:, 0], spans[:, 1] - 1, 0]


def dense_logits(network: Grounder, bins: Tensor, sentences: Tensor) -> Tensor:
    return map_logits(network, mixed_map(network, bins), sentences)
