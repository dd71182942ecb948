"""DiffAct (Liu et al., ICCV 2023): an encoder, and a small decoder that denoises the labels.

Modules have the names of the authors' checkpoints. A step draws all its random numbers on the
device and makes its targets there, so it never waits for a GPU.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dass_kernels as dk
from dass.errors import DassError
from dass.metrics.segments import segments
from dass.models.loss import mean_over_labelled
from dass.models.segmenter import Output, Recipe, Segmenter
from dass.models.spec import (
    ModelSpec,
    Options,
    PeerFormat,
    StateDict,
    check_given,
    count_modules,
    has_key,
    out_channels,
    with_preset,
)
from dass.models.stages import bare_affine, thinned_projection
from dass_kernels.nn import DilatedConv1d, Projection
from dass_kernels.nn.children import call
from dass_kernels.ops.checks import checked_lengths
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL
from dass_kernels.ops.tap_layer import INSTANCE_NORM, tap_layer
from dass_kernels.reference.padding import frame_counts, real_frames, zero_padding

# The published settings, by data set. A `soft_label` of 0 means class weights instead.
_GTEA: Options = {
    **{"n_layers": 10, "n_features": 64, "kernel_size": 5, "taps": [5, 7, 9], "input_norm": False},
    **{"dropout": 0.5, "channel_dropout": 0.5, "frame_dropout": 0.5, "decoder_dropout": 0.1},
    **{"decoder_layers": 8, "decoder_features": 24, "decoder_kernel_size": 5, "time_features": 512},
    **{"timesteps": 1000, "sampling_steps": 25, "eta": 1.0, "snr_scale": 0.5, "sampling_seed": 0},
    "conditions": ["full", "zero", "boundary03-", "segment=1", "segment=1"],
    **{"detach_decoder": False, "sample_rate": 1, "boundary_smooth": 1, "soft_label": 1.4},
    **{"smoothing": 0.1, "postprocess": "purge", "postprocess_frames": 3},
}
PRESETS = {
    "gtea": _GTEA,
    "50salads": _GTEA
    | {"decoder_kernel_size": 7, "snr_scale": 1.0, "sample_rate": 8, "boundary_smooth": 20}
    | {"conditions": ["full", "zero", "boundary05-", "segment=2", "segment=2"], "soft_label": 0}
    | {"postprocess": "median", "postprocess_frames": 30},
    "breakfast": _GTEA
    | {"n_layers": 12, "n_features": 256, "taps": [7, 8, 9], "decoder_features": 128}
    | {"channel_dropout": 0.1, "frame_dropout": 0.1, "boundary_smooth": 3, "soft_label": 4}
    | {"smoothing": 0.025, "postprocess": "median", "postprocess_frames": 15},
}
_RECIPES = {
    "gtea": Recipe(epochs=10_001, weight_decay=1e-6, batch_size=4),
    "50salads": Recipe(epochs=5001, batch_size=4),
    "breakfast": Recipe(epochs=1001, learning_rate=1e-4, batch_size=4),
}
_CONDITION = re.compile(r"full|zero|boundary0(\d)-|segment=([1-9])")
# `taps` has these for the features themselves, and for the encoder's probabilities.
_INPUT, _PROBABILITIES = -1, -2


class Draws(NamedTuple):
    """A training step's random choices for each video, other than dropout."""

    offset: Tensor  # the first frame that is kept
    step: Tensor
    noise: Tensor  # (batch, classes, kept frames)
    condition: Tensor  # an index into the option `conditions`
    # (batch, draws, classes). Each draw hides the class with the highest score among those present.
    class_scores: Tensor


class MixedLayer(nn.Module):
    """h + ffn(norm(conv(u) + attention(u, condition))), where u = dropout(h).

    The attention is over the convolution's own taps. The condition only reaches queries and keys.
    """

    def __init__(self, width: int, taps: int, dilation: int, condition: int, rate: float) -> None:
        super().__init__()
        self.taps, self.dilation, self.rate = taps, dilation, rate
        self.conv_block = nn.Sequential(DilatedConv1d(width, width, taps, dilation))
        self.att_linear_q, self.att_linear_k = (Projection(width + condition, width) for _ in "qk")
        self.att_linear_v = Projection(width, width)
        self.ffn_block = nn.Sequential(
            Projection(width, width), nn.ReLU(), Projection(width, width)
        )

    def bound(self, condition: Tensor | None, lengths: Tensor | None) -> Callable[[Tensor], Tensor]:
        """The layer as a function of h. What does not depend on h is computed now."""
        rate, (first, _, second) = self.rate * self.training, self.ffn_block
        parts = (self.conv_block[0], self.att_linear_q, self.att_linear_k, self.att_linear_v)
        found = [bare_affine(part) for part in (*parts, first, second)]
        if None in found:
            return lambda h: self._call_children(h, condition, lengths)
        conv, (wq, bq), (wk, bk), (wv, bv), inner, outer = (own for own in found if own)
        width, share = len(wv), None
        qkv = torch.cat([wq[:, :width], wk[:, :width], wv]), torch.cat([bq, bk, bv])
        if condition is not None:
            share = dk.projection(
                condition, torch.cat([wq[:, width:], wk[:, width:]]), None, dropout=rate,
                training=True, lengths=lengths, channels_last=False,
            )  # fmt: skip
        parameters = [*conv, *qkv, *inner, *outer]
        return lambda h: tap_layer(
            h, parameters, self.dilation, share=share, dropout=rate, lengths=lengths
        )

    def _call_children(self, h: Tensor, condition: Tensor | None, lengths: Tensor | None) -> Tensor:
        u, *more = (F.dropout(t, self.rate, self.training) for t in (h, condition) if t is not None)
        both = torch.cat([u, *more], 1)
        q, k = call(self.att_linear_q, both, lengths), call(self.att_linear_k, both, lengths)
        v = call(self.att_linear_v, u, lengths)
        attended = dk.window_attention(
            q, k, v, self.taps, dilation=self.dilation, soft=True, lengths=lengths
        )
        mixed = call(self.conv_block, u, lengths) + attended
        normed = dk.conv_block(mixed, norm=INSTANCE_NORM, lengths=lengths)
        return h + call(self.ffn_block, normed, lengths)


def _layers(count: int, width: int, taps: int, condition: int, rate: float) -> nn.ModuleDict:
    layers = (MixedLayer(width, taps, 2**layer, condition, rate) for layer in range(count))
    return nn.ModuleDict({"layers": nn.ModuleList(layers)})


class Encoder(nn.Module):
    def __init__(self, in_channels: int, n_classes: int, options: Options) -> None:
        super().__init__()
        self.options, width = options, options["n_features"]
        self.conv_in = Projection(in_channels, width)
        self.encoder: Any = _layers(
            options["n_layers"], width, options["kernel_size"], 0, options["dropout"]
        )
        self.conv_out = Projection(width, n_classes)

    def forward(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """The logits, and the condition."""
        options, taps = self.options, self.options["taps"]
        if options["input_norm"]:
            x = dk.conv_block(x, norm=INSTANCE_NORM, lengths=lengths)
        channels = frames = None
        if self.training:
            channels = F.dropout(x.new_ones(*x.shape[:2], 1), options["channel_dropout"])
            frames = F.dropout(x.new_ones(len(x), 1, x.shape[2]), options["frame_dropout"])
        h = thinned_projection(self.conv_in, x, channels, frames, lengths)
        tapped = [zero_padding(x, lengths).to(h.dtype)] if _INPUT in taps else []
        for index, layer in enumerate(self.encoder.layers):
            h = layer.bound(None, lengths)(h)
            tapped += [h] if index in taps else []
        logits = call(self.conv_out, h, lengths, channels_last=False)
        tapped += [logits.softmax(1).to(h.dtype)] if _PROBABILITIES in taps else []
        return logits, torch.cat([own.mT for own in tapped], 2).mT


class Decoder(nn.Module):
    def __init__(self, condition: int, n_classes: int, options: Options) -> None:
        super().__init__()
        width, self.size = options["decoder_features"], options["time_features"]
        self.time_in = nn.ModuleList(nn.Linear(self.size, self.size) for _ in range(2))
        self.conv_in = Projection(n_classes, width)
        sizes = options["decoder_layers"], width, options["decoder_kernel_size"], condition
        self.module: Any = _layers(*sizes, options["decoder_dropout"])
        self.module["time_proj"] = nn.Linear(self.size, width)
        self.conv_out = Projection(width, n_classes)

    def embed(self, steps: Tensor) -> Tensor:
        """What is added to every frame at each of these steps, as (steps, width, 1)."""
        half, like = self.size // 2, self.conv_in.weight
        rates = torch.arange(half, device=like.device).to(like) * (-math.log(10000) / (half - 1))
        angles = steps.to(like)[:, None] * rates.exp()
        hidden = F.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, self.size % 2))
        for linear in self.time_in:
            hidden = F.silu(linear(hidden))
        embedded: Tensor = self.module.time_proj(hidden)[..., None]
        return embedded

    def bound(
        self, condition: Tensor, lengths: Tensor | None
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The decoder as a function from noisy labels and an embedded step to logits."""
        layers = [layer.bound for layer in self.module.layers]
        # In training each layer draws its own dropout, in turn.
        ready = [] if self.training else [bind(condition, lengths) for bind in layers]

        def run(noisy: Tensor, step: Tensor) -> Tensor:
            h = call(self.conv_in, noisy, lengths, channels_last=torch.is_grad_enabled())
            h = h + step.to(h.dtype)
            for layer in ready or (bind(condition, lengths) for bind in layers):
                h = layer(h)
            return call(self.conv_out, h, lengths, channels_last=False)

        return run


class DiffAct(Segmenter):
    """In evaluation, the second stage has the logarithms of the sampled probabilities."""

    def __init__(self, in_channels: int, n_classes: int, **given: Any) -> None:
        super().__init__()
        self.options = options = with_preset(PRESETS, given)
        _check(options)
        self.rate: int = options["sample_rate"]
        self.scale: float = options["snr_scale"]
        self.encoder = Encoder(in_channels, n_classes, options)
        widths: Any = {_INPUT: in_channels, _PROBABILITIES: n_classes}
        condition = sum(widths.get(tap, options["n_features"]) for tap in set(options["taps"]))
        self.decoder = Decoder(condition, n_classes, options)
        times = torch.arange(options["timesteps"] + 1, dtype=torch.float64) / options["timesteps"]
        curve = ((times + 0.008) / 1.008 * math.pi / 2).cos().square()
        self.alphas_cumprod = nn.Buffer((curve[1:] / curve[:-1]).clamp(min=0.001).cumprod(0))
        self.class_weight = nn.Buffer(torch.ones(n_classes))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Output:
        lengths, frames = checked_lengths(lengths, x), x.shape[2]
        parts, counts = self._by_offset(x, lengths)
        logits, condition = self.encoder(parts, counts)
        stages, whole = [self._interleaved(logits, frames)], self._interleaved(condition, frames)
        if not self.training:
            noise = self._noise(frame_counts(x, lengths).tolist(), logits)
            sampled = self.sample(condition, counts, noise)
            stages.append(self.averaged(sampled, frame_counts(x, lengths), frames).log())
        return Output([zero_padding(own, lengths) for own in stages], lengths, inputs=whole)

    def _by_offset(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Each video's `sample_rate` subsequences, as a batch of at least two frames."""
        rate, frames = self.rate, x.shape[2]
        if rate == 1 and frames > 1:
            return x, lengths
        kept, offsets = max(2, -(-frames // rate)), torch.arange(rate, device=x.device)
        parts = F.pad(x, (0, kept * rate - frames)).unflatten(2, (kept, rate)).movedim(3, 1)
        counts = (frame_counts(x, lengths)[:, None] - offsets + rate - 1) // rate
        return parts.flatten(0, 1).contiguous(), counts.flatten()

    def _interleaved(self, parts: Tensor, frames: int) -> Tensor:
        if self.rate > 1:
            parts = parts.unflatten(0, (-1, self.rate)).movedim(1, 3).flatten(2)
        return parts[..., :frames]

    def _noise(self, lengths: list[int], like: Tensor) -> Iterator[Tensor]:
        """A video's noise follows from the seed and its length, on any device and in any batch."""
        sources = [torch.Generator().manual_seed(self.options["sampling_seed"]) for _ in lengths]
        _, classes, kept = like.shape
        while True:
            noise = torch.zeros(len(lengths), self.rate, classes, kept)
            for own, length, source in zip(noise, lengths, sources, strict=True):
                count = -(-length // self.rate)
                own[..., :count] = torch.randn(self.rate, classes, count, generator=source)
            yield noise.flatten(0, 1).to(like.device)

    @torch.no_grad()
    def sample(self, condition: Tensor, lengths: Tensor | None, noise: Iterator[Tensor]) -> Tensor:
        """DDIM sampling. It takes one draw of standard normal `noise` for each of its steps."""
        total, count, eta = (
            len(self.alphas_cumprod),
            self.options["sampling_steps"],
            self.options["eta"],
        )
        steps = [k * total // count - 1 for k in range(count, 0, -1)]
        alphas, decoder = (
            self.alphas_cumprod[steps].tolist(),
            self.decoder.bound(condition, lengths),
        )
        embedded = self.decoder.embed(torch.tensor(steps, device=condition.device))
        w = next(noise).to(self.class_weight.dtype)
        for step, now, then in zip(embedded, alphas, [*alphas[1:], None], strict=True):
            probabilities = decoder(self._to_unit(w), step).softmax(1, dtype=w.dtype)
            if then is not None:
                sigma = eta * math.sqrt((1 - now / then) * (1 - then) / (1 - now))
                # The update in terms of w and the prediction, so that no large terms cancel.
                kept = math.sqrt(max(0, 1 - then - sigma**2) / (1 - now))
                gain = (math.sqrt(then) - kept * math.sqrt(now)) * self.scale
                w = (
                    (kept * w - gain)
                    .add_(probabilities, alpha=2 * gain)
                    .add_(next(noise), alpha=sigma)
                )
        return probabilities

    def _to_unit(self, w: Tensor) -> Tensor:
        return (w * (0.5 / self.scale) + 0.5).clamp(0, 1)

    def averaged(self, parts: Tensor, lengths: Tensor, frames: int) -> Tensor:
        """The mean of the subsequences' probabilities, on every frame."""
        if self.rate > 1:
            # A video that is shorter than the rate lacks some subsequences.
            offsets = real_frames(lengths.clamp(min=1), self.rate).mT[..., None]
            parts = (parts.unflatten(0, (-1, self.rate)) * offsets).sum(1) / offsets.sum(1)
            parts = parts.gather(2, self._entries(lengths, frames).expand(-1, parts.shape[1], -1))
        return parts[..., :frames].clamp(min=1e-30)

    def _entries(self, lengths: Tensor, frames: int) -> Tensor:
        """(batch, 1, frames): the subsampled frame that each frame takes its result from."""
        entries = (torch.arange(frames, device=lengths.device) - 1 + self.rate % 2) // self.rate
        return entries.minimum(lengths[:, None, None] // self.rate - 1).clamp(min=0)

    def _decode_video(self, output: Output) -> Tensor:
        from scipy.ndimage import median_filter

        frames, kind, size = (
            output.logits.shape[2],
            self.options["postprocess"],
            self.options["postprocess_frames"],
        )
        entries = self._entries(torch.tensor([frames]), frames)[0, 0].numpy()
        logits = output.logits[0].float().cpu().numpy()[:, np.unique(entries, return_index=True)[1]]
        if kind == "median":
            logits = median_filter(logits, (1, size))
        labels = logits.argmax(0)[entries]
        return torch.from_numpy(_purged(labels, size) if kind == "purge" else labels).to(
            output.logits.device
        )

    def use_onnx_forms(self) -> None:
        raise DassError("DiffAct cannot be exported, because it draws noise for each of its steps")

    def stream(self) -> dk.CausalStream:
        raise DassError("DiffAct cannot stream, because each of its layers reads the whole video")

    def fit_loss_weights(self, videos: Sequence[Tensor]) -> None:
        labels = torch.cat(list(videos))
        counts = labels[labels != IGNORED_LABEL].bincount(minlength=len(self.class_weight))
        self.class_weight.copy_(counts.sum() / (len(counts) * (counts + 10)))

    def draw(self, labels: Tensor) -> Draws:
        (videos, frames), classes, device = labels.shape, len(self.class_weight), labels.device
        offset, step, condition = (
            torch.randint(count, (videos,), device=device)
            for count in (self.rate, len(self.alphas_cumprod), len(self.options["conditions"]))
        )
        noise = torch.randn(videos, classes, max(2, -(-frames // self.rate)), device=device)
        return Draws(offset, step, noise, condition, torch.rand(videos, 9, classes, device=device))

    def loss(self, output: Output, labels: Tensor) -> Tensor:
        assert output.inputs is not None
        draws = self.draw(labels)
        keep, lengths = self._subsequence(labels, output.lengths, draws)
        encoded = keep(output.stages[0]), keep(output.inputs)
        return self._loss(*encoded, labels, output.lengths, lengths, keep, draws)

    def training_loss(
        self, features: Tensor, labels: Tensor, lengths: Tensor | None, draws: Draws | None = None
    ) -> Tensor:
        """As `loss`, but it encodes only the one subsequence that the step needs."""
        draws, lengths = draws or self.draw(labels), checked_lengths(lengths, features)
        keep, counts = self._subsequence(labels, lengths, draws)
        logits, condition = self.encoder(keep(features), counts)
        return self._loss(logits, condition, labels, lengths, counts, keep, draws)

    def _subsequence(
        self, labels: Tensor, lengths: Tensor | None, draws: Draws
    ) -> tuple[Callable[[Tensor], Tensor], Tensor | None]:
        """A function that keeps each video's drawn frames of a batch, and how many those are."""
        if self.rate == 1 and labels.shape[1] > 1:
            return lambda x: x, lengths
        full = frame_counts(labels[:, None], lengths)
        offsets = draws.offset % full.clamp(min=1)
        kept = torch.arange(draws.noise.shape[2], device=labels.device) * self.rate
        frames = (offsets[:, None] + kept).clamp(max=labels.shape[1] - 1)[:, None]
        counts = (full - offsets + self.rate - 1) // self.rate
        return lambda x: x.gather(2, frames.expand(-1, x.shape[1], -1)), counts

    def _loss(
        self,
        encoded: Tensor,
        condition: Tensor,
        labels: Tensor,
        full_lengths: Tensor | None,
        lengths: Tensor | None,
        keep: Callable[[Tensor], Tensor],
        draws: Draws,
    ) -> Tensor:
        options, dtype = self.options, self.class_weight.dtype
        full, counts = frame_counts(labels[:, None], full_lengths), frame_counts(encoded, lengths)
        is_real = real_frames(counts, encoded.shape[2])
        with torch.autocast(labels.device.type, enabled=False):
            boundary = keep(boundary_target(labels, full, options["boundary_smooth"]).to(dtype))
            boundary = _scaled_to_one(boundary * is_real)
            labels = keep(labels[:, None]).masked_fill(~is_real, IGNORED_LABEL)
            is_class = labels == torch.arange(encoded.shape[1], device=labels.device)[:, None]
            targets = is_class * self.class_weight[:, None]
            if options["soft_label"]:
                targets = gaussian(is_class.to(dtype), counts, options["soft_label"])
        alpha = self.alphas_cumprod[draws.step].to(dtype)[:, None, None]
        noisy = alpha.sqrt() * self.scale * (2 * is_class - 1) + (1 - alpha).sqrt() * draws.noise
        condition = condition.detach() if options["detach_decoder"] else condition
        condition = condition * self._shown(is_class, boundary, draws)
        decoded = self.decoder.bound(condition, lengths)(
            self._to_unit(noisy), self.decoder.embed(draws.step)
        )

        output, labels = Output([decoded], lengths), labels[:, 0]
        logs = [
            zero_padding(own, lengths).log_softmax(1, dtype=dtype) for own in (encoded, decoded)
        ]
        entropy = mean_over_labelled(-(targets * (logs[0] + logs[1])).sum(1), labels, output)
        nothing = torch.full_like(labels, IGNORED_LABEL)
        smoothing = dk.segmentation_loss(
            [encoded, decoded], nothing, lengths=lengths, smoothing=options["smoothing"]
        )
        probabilities = logs[1].exp()
        stays = (probabilities[..., 1:] * probabilities[..., :-1].detach()).sum(1)
        with torch.autocast(labels.device.type, enabled=False):
            # NaN would stop the cross-entropy, before the trainer could name the video.
            changes = (1 - stays).nan_to_num().clamp(0, 1)
            errors = F.binary_cross_entropy(changes, boundary[:, 0, 1:], reduction="none")
        pairs = labels[:, 1:].minimum(labels[:, :-1])
        boundaries = mean_over_labelled(
            F.pad(errors, (1, 0)), F.pad(pairs, (1, 0), value=IGNORED_LABEL), output
        )
        return 0.5 * entropy + smoothing + 0.1 * boundaries

    def _shown(self, is_class: Tensor, boundary: Tensor, draws: Draws) -> Tensor:
        """(batch, 1, frames): where the decoder sees the condition."""
        picked = draws.class_scores.where(is_class.any(2)[:, None], -1).argmax(2, keepdim=True)
        shown = torch.zeros_like(boundary, dtype=torch.bool)
        for index, name in enumerate(self.options["conditions"]):
            own = (draws.condition == index)[:, None, None]
            if name.startswith("boundary"):
                own = own & (boundary < int(name[-2]) / 10)
            elif name.startswith("segment"):
                rows = picked[:, : int(name[-1])].expand(-1, -1, is_class.shape[2])
                own = own & ~is_class.gather(1, rows).any(1, keepdim=True)
            shown = shown if name == "zero" else shown | own
        return shown


def gaussian(x: Tensor, lengths: Tensor, sigma: float) -> Tensor:
    """SciPy's Gaussian filter along each video's own frames, which it mirrors at both ends."""
    radius, (videos, channels, frames) = int(4 * sigma + 0.5), x.shape
    weights = (
        -0.5 * (torch.arange(-radius, radius + 1, device=x.device).to(x) / sigma) ** 2
    ).softmax(0)
    period = 2 * lengths.clamp(min=1)[:, None, None]
    places = torch.arange(-radius, frames + radius, device=x.device) % period
    mirrored = x.gather(2, places.minimum(period - 1 - places).expand(videos, channels, -1))
    return mirrored.unfold(2, len(weights), 1) @ weights


def boundary_target(labels: Tensor, lengths: Tensor, sigma: float) -> Tensor:
    """(batch, 1, frames): bumps at the changes of label, no higher than a lone change's."""
    before, after, frames = labels[:, None, :-1], labels[:, None, 1:], labels.shape[1]
    is_real = real_frames(lengths, frames)
    changes = (before != after) & (before.minimum(after) != IGNORED_LABEL) & is_real[..., 1:]
    distance = torch.arange(frames, device=labels.device) - lengths[:, None, None] // 2
    marks = [F.pad(changes, (1, 0)) | F.pad(changes, (0, 1)), (distance == 0) | (distance == -1)]
    bumps, lone = (gaussian(torch.cat(marks, 1).float(), lengths, sigma) * is_real).chunk(2, 1)
    return _scaled_to_one(bumps.minimum(lone.amax(2, keepdim=True)))


def _scaled_to_one(x: Tensor) -> Tensor:
    """A video without any boundary stays zero."""
    return x / x.amax(2, keepdim=True).clamp(min=1e-12)


def _purged(labels: Any, most: int) -> Any:
    """Gives each run of up to `most` frames to its neighbours. The last frame always stays."""
    runs, result = segments(labels.tolist()), labels.copy()
    for index, (_, start, end) in enumerate(runs if runs[1:] else ()):
        end = min(end, len(labels) - 1)
        if end - start <= most:
            before, after = (
                runs[abs(index - 1)],
                runs[index + 1 if runs[index + 1 :] else index - 1],
            )
            middle = start + (end - start) // 2
            result[start:middle], result[middle:end] = before.label, after.label
    return result


def _check(options: Options) -> None:
    taps, conditions = options["taps"], options["conditions"]
    if not taps or not all(tap in range(_PROBABILITIES, options["n_layers"]) for tap in taps):
        raise ValueError(f"taps must list layers below {options['n_layers']}, −1 or −2, not {taps}")
    if not conditions or not all(map(_CONDITION.fullmatch, conditions)):
        raise ValueError(
            f"conditions must list full, zero, boundary03- or segment=1, not {conditions}"
        )
    if options["postprocess"] not in ("purge", "median", "none"):
        raise ValueError("postprocess must be purge, median or none")
    counts = ("sample_rate", "sampling_steps", "postprocess_frames")
    if not all(type(options[name]) is int and options[name] > 0 for name in counts):
        raise ValueError(f"{', '.join(counts)} must be positive integers")
    if options["sampling_steps"] > options["timesteps"] or options["time_features"] < 4:
        raise ValueError("sampling_steps cannot exceed timesteps, and time_features is at least 4")
    if min(options["snr_scale"], options["boundary_smooth"]) <= 0 or not 0 <= options["eta"] <= 1:
        raise ValueError("snr_scale and boundary_smooth must be positive, and eta from 0 to 1")


# Our options, by their places in the authors' settings.
_THEIR_NAMES = {
    "encoder_params": {
        **{"use_instance_norm": "input_norm", "feature_layer_indices": "taps"},
        **{"normal_dropout_rate": "dropout", "channel_dropout_rate": "channel_dropout"},
        "temporal_dropout_rate": "frame_dropout",
    },
    "decoder_params": {"dropout_rate": "decoder_dropout"},
    "diffusion_params": {
        **{"sampling_timesteps": "sampling_steps", "ddim_sampling_eta": "eta"},
        **{
            "snr_scale": "snr_scale",
            "cond_types": "conditions",
            "detach_decoder": "detach_decoder",
        },
    },
    "loss_weights": {"decoder_mse_loss": "smoothing"},
    "postprocess": {"type": "postprocess", "value": "postprocess_frames"},
}


def _read_config(config: Mapping[str, Any]) -> Options:
    """From the constructor's arguments, or from the authors' file, which has the training's too."""
    config = {**config, **config.get("train", {})}
    options = {
        ours: config[group][theirs]
        for group, names in _THEIR_NAMES.items()
        for theirs, ours in names.items()
        if theirs in config.get(group, ())
    }
    options |= {
        n: config[n] for n in ("sample_rate", "boundary_smooth", "soft_label") if n in config
    }
    unset = {"soft_label": 0, "postprocess": "none", "postprocess_frames": 1}
    return {name: unset.get(name) if value is None else value for name, value in options.items()}


def _read_options(state: StateDict, **given: Any) -> Options:
    sizes = {
        "n_layers": count_modules(state, "encoder.encoder.layers"),
        "n_features": out_channels(state, "encoder.conv_in"),
        "kernel_size": state["encoder.encoder.layers.0.conv_block.0.weight"].shape[2],
        "decoder_layers": count_modules(state, "decoder.module.layers"),
        "decoder_features": out_channels(state, "decoder.conv_in"),
        "decoder_kernel_size": state["decoder.module.layers.0.conv_block.0.weight"].shape[2],
        "time_features": out_channels(state, "decoder.time_in.0"),
        "timesteps": len(state["alphas_cumprod"]),
    }
    alike = (name for name, own in PRESETS.items() if sizes.items() <= own.items())
    dataset = given.get("dataset") or next(alike, "gtea" if "taps" in given else None)
    check_given("config, nor its dataset", dataset, PRESETS)
    return PRESETS[str(dataset)] | given | sizes | {"dataset": dataset}


SPEC = ModelSpec(
    DiffAct,
    {"dataset": "gtea"} | dict.fromkeys(_GTEA),
    lambda options, epochs: _RECIPES.get(options["dataset"], Recipe()),
    PeerFormat(
        lambda keys: has_key(keys, r"decoder\.module\.time_proj"),
        # The other tables of the noise schedule follow from this one.
        [(r"^(?!alphas_cumprod$)[a-z_12]+$", "")],
        _read_options,
        lambda options: dict.fromkeys(
            ("taps", "snr_scale", "sample_rate", "postprocess"), "what its config says"
        ),
        lambda state, given: (
            state["encoder.conv_in.weight"].shape[1],
            out_channels(state, "encoder.conv_out"),
        ),
        _read_config,
    ),
)
