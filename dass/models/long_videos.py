"""Each model's forward pass and decoding, in memory that does not grow with the video.

Convolutions run on overlapping chunks. What needs the whole video, LTAM's weights and ASFormer's
norm, takes one pass to gather its sums and another to use them. GTAM has no such form.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dass.errors import DassError
from dass.models.asformer import ASFormer, AttentionLayer
from dass.models.asrf import ASRF, refine_with_boundaries
from dass.models.bcn import BCN, clamped_softmax
from dass.models.chunks import FrameSource, chunks, in_memory, record, sweep
from dass.models.edtcn import EncoderDecoder, nearest_frames
from dass.models.multi_stage import MultiStageTCN
from dass.models.positions import position_table
from dass.models.segmenter import Segmenter
from dass.models.stages import FirstStage
from dass_kernels.nn import DilatedConv1d
from dass_kernels.ops.attention_residual import composed
from dass_kernels.ops.ltam import score_factor
from dass_kernels.reference.instance_norm import EPSILON
from dass_kernels.reference.ltam import Spectrum

# Its time grows with the square: about a minute on one core at this length.
MAX_GTAM_FRAMES = 200_000


def has_gtam(model: nn.Module) -> bool:
    return any(isinstance(part, FirstStage) and part.attends_globally for part in model.modules())


def check_length(model: nn.Module, frames: int, source: object) -> None:
    if frames > MAX_GTAM_FRAMES and has_gtam(model):
        raise DassError(
            f"{source}: has {frames:,} frames, and global attention takes {MAX_GTAM_FRAMES:,} at "
            "most; use --subsample or local attention"
        )


def run_in_chunks(model: Segmenter, x: FrameSource) -> tuple[FrameSource, Tensor]:
    """The last logits, and the decoded class of each frame. Call it without gradients."""
    if isinstance(model, ASRF):
        return _asrf(model, x)
    if isinstance(model, BCN):
        return _bcn(model, x)
    if isinstance(model, ASFormer):
        logits = _asformer(model, x)
    else:
        logits = _refine(getattr(model, "stages", ()), _stage(model.stage1, x))
    labels = _argmax(sweep(lambda part: part, [logits]))
    if isinstance(model, MultiStageTCN):
        labels = model.with_priors(sweep(lambda part: part[0], [logits]), labels)
    return logits, labels


def _argmax(parts: Iterator[Tensor]) -> Tensor:
    # Through a tape, since small tensors among the large ones would fragment the heap.
    labels = record(part.argmax(1, keepdim=True) for part in parts)
    return labels.read(0, labels.frames).flatten().long()


def _reach(module: nn.Module) -> int:
    return sum(
        (part.kernel_size[0] - 1) * part.dilation[0] // (1 if part.causal else 2)
        for part in module.modules()
        if isinstance(part, DilatedConv1d)
    )


def _apply(module: Any, x: FrameSource) -> FrameSource:
    return record(sweep(module, [x], _reach(module)))


def _through(function: Any, x: FrameSource) -> FrameSource:
    """For a function of single frames, which is cheaper to repeat than to store."""
    return FrameSource(x.frames, lambda start, stop: function(x.read(start, stop)))


def _stage(stage: Any, x: FrameSource) -> FrameSource:
    if isinstance(stage, EncoderDecoder):
        return _encoder_decoder(stage, x)
    if isinstance(stage, FirstStage):
        return _apply(stage.conv_out, _features(stage, x))
    return _apply(stage, x)


def _refine(stages: Any, logits: FrameSource) -> FrameSource:
    for stage in stages:
        logits = _stage(stage, _through(lambda part: part.softmax(1), logits))
    return logits


def _features(stage: FirstStage, x: FrameSource) -> FrameSource:
    if stage.attention is None:
        return record(sweep(lambda part: stage.features(part, None), [x], _reach(stage)))
    both = _before_ltam(stage, x)
    weights = _ltam_weights(stage, both)

    def attend(part: Tensor) -> Tensor:
        z, u = part.chunk(2, 1)
        return z + (u + Spectrum(u, len(weights) // 2).filtered(weights.to(u)[None])) / 2

    return record(sweep(attend, [both], len(weights) // 2))


def _before_ltam(stage: FirstStage, x: FrameSource) -> FrameSource:
    """The layers' result, and below it LTAM's input."""

    def parts() -> Iterator[Tensor]:
        for first, (part,), own in chunks([x], _reach(stage)):
            h = stage.conv_in(part)
            z = stage.layers(h)
            yield torch.cat([z, z + (h + position_table(h, first))], 1)[..., own]

    return record(parts())


def _ltam_weights(stage: FirstStage, both: FrameSource) -> Tensor:
    assert stage.attention is not None
    window = stage.attention.win_size
    sums: Any = 0
    for _, (part,), own in chunks([both], window // 2):
        u = part[0].chunk(2)[1].double()
        size = (u.shape[1] + window + 255) // 256 * 256
        spectra = torch.fft.rfft(u[:, own], size).conj() * torch.fft.rfft(u[:, own.start :], size)
        sums = sums + torch.fft.irfft(spectra.sum(0), size)[: window // 2 + 1]
    factor, per_frame = score_factor(stage.attention.scale, window, len(u))
    scale = factor / both.frames if per_frame else factor
    return (scale * torch.cat([sums[1:].flip(0), sums])).softmax(0)


def ltam_weights(model: nn.Module, x: FrameSource) -> Tensor | None:
    """The video's weight for each lag from −radius to radius, if the model has LTAM."""
    stage = getattr(model, "stage1", None)
    if not isinstance(stage, FirstStage) or stage.attention is None:
        return None
    # A GPU would plan its FFT anew for each length, which takes longer than the sums.
    return _ltam_weights(stage, _through(Tensor.cpu, _before_ltam(stage, x)))


def _encoder_decoder(stage: EncoderDecoder, x: FrameSource) -> FrameSource:
    def block(convolution: DilatedConv1d, tape: FrameSource) -> FrameSource:
        return record(
            sweep(lambda u: stage.block(convolution, u, None), [tape], _reach(convolution))
        )

    def pooled(tape: FrameSource) -> FrameSource:
        return FrameSource(tape.frames // 2, lambda a, b: F.max_pool1d(tape.read(2 * a, 2 * b), 2))

    half = pooled(block(stage.enc1, x))
    decoded = block(stage.dec1, _resized(pooled(block(stage.enc2, half)), half.frames))
    return _apply(stage.conv_out, block(stage.dec2, _resized(decoded, x.frames)))


def _resized(tape: FrameSource, frames: int) -> FrameSource:
    """To more frames than it has."""

    def read(start: int, stop: int) -> Tensor:
        sources = _sources(start, stop, tape.frames, frames)
        part = tape.read(int(sources[0]), int(sources[-1]) + 1)
        return part[..., (sources - sources[0]).to(part.device)]

    return FrameSource(frames, read)


def _sources(start: int, stop: int, frames: int, new_frames: int) -> Tensor:
    return nearest_frames(
        torch.arange(start, stop), torch.tensor([frames]), torch.tensor([new_frames])
    )[0]


def _asformer(model: ASFormer, x: FrameSource) -> FrameSource:
    memory: list[FrameSource] = []
    stage: Any
    for stage in (model.stage1, *model.stages):
        features = _apply(stage.conv_in, x)
        for layer in stage.layers:
            features = _attention_layer(layer, features, memory)
        logits, memory = _apply(stage.conv_out, features), [features]
        x = _through(lambda part: part.softmax(1), logits)
    return logits


def _attention_layer(
    layer: AttentionLayer, x: FrameSource, memory: list[FrameSource]
) -> FrameSource:
    sums: Any = 0
    for gated in sweep(lambda part: layer.conv_dilated(part).relu(), [x], layer.block):
        wide = gated.double()
        sums = sums + torch.stack([wide.sum(2, keepdim=True), wide.square().sum(2, keepdim=True)])
    mean, square = sums / x.frames
    mean, factor = mean.float(), (square - mean.square() + EPSILON).rsqrt().float()

    def finish(part: Tensor, values: Tensor | None = None) -> Tensor:
        options = (layer.block, layer.window, layer.alpha, 0.0, None)
        return composed(
            part, values, layer.convolutions(), *options, lambda g, _: (g - mean) * factor
        )

    return record(sweep(finish, [x, *memory], 2 * layer.block))


def _asrf(model: ASRF, x: FrameSource) -> tuple[FrameSource, Tensor]:
    features = _features(model.stage1, x)
    logits = _refine(model.stages, _apply(model.stage1.conv_out, features))
    boundaries = _apply(model.conv_bound, features)
    for stage in model.boundary_stages:
        boundaries = _apply(stage, _through(torch.sigmoid, boundaries))
    parts = sweep(lambda part: part[0], [logits])
    return logits, refine_with_boundaries(parts, boundaries.read(0, x.frames)[0, 0])


def _bcn(model: BCN, x: FrameSource) -> tuple[FrameSource, Tensor]:
    def cascade_features(stage: Any, own: Tensor, *earlier: Tensor) -> Any:
        return stage.features(torch.cat(earlier, 1), own, None)

    features = [_features(model.stage1, x)]
    for stage in model.stages:
        function = functools.partial(cascade_features, stage)
        features.append(record(sweep(function, [x, *features], _reach(stage))))
    stages: Any = (model.stage1, *model.stages)
    cascade = [_apply(stage.conv_out, own) for stage, own in zip(stages, features, strict=True)]
    # Each pooling reaches half its window; the first has a window of 7.
    halo = _reach(model.fusion) + 3 + model.num_soft_lbp * (model.preset.window // 2)
    inputs = [_apply(model.barriers, x), *cascade]
    logits = record(sweep(lambda b, *parts: model.fuse(list(parts), b, None)[0], inputs, halo))
    post = model.post_processor
    if post is None:
        return logits, _argmax(sweep(lambda part: part, [logits]))
    cells = [x.read(t, t + 1) for t in _sources(0, post.cells, x.frames, post.cells).tolist()]
    barriers = in_memory(post.barriers_on(x.frames, post(torch.cat(cells, 2)).sigmoid()))
    halo = post.POOLINGS * (post.window // 2)
    return logits, _argmax(sweep(post.smooth, [_through(clamped_softmax, logits), barriers], halo))
