"""FACT (Lu and Elhamifar, CVPR 2024): frames and action tokens that attend to each other.

Modules have the names of the authors' checkpoints. Features are rows, one video at a time. There
are few tokens and many frames, so a linear layer on the frames is applied to the tokens instead
wherever that gives the same result.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dass_kernels as dk
from dass.errors import DassError
from dass.models.gru import bidirectional_gru
from dass.models.segmenter import Output, Recipe, Segmenter
from dass.models.spec import (
    ModelSpec,
    Options,
    PeerFormat,
    StateDict,
    check_given,
    has_key,
    with_preset,
)
from dass.models.stages import DualLayers, bare_affine, position_table, thinned_projection
from dass_kernels.nn import DilatedResidualLayer, DilatedStack, DualDilatedLayer, Projection
from dass_kernels.nn.children import call
from dass_kernels.ops.checks import checked_lengths
from dass_kernels.ops.linear import linear
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL

# The published settings, by data set. An option of the blocks is one value for all of them, or a
# list with one for each kind: i, u and U.
_OF_BLOCKS: Options = {
    **{"frame_branch": "m", "frame_width": 128, "frame_depth": 10, "frame_norm": False},
    **{"frame_groups": 1, "token_width": 128, "token_depth": [6, 1, 1], "heads": 8},
    **{"ffn_width": 512, "dropout": 0.2},
}
_GTEA: Options = _OF_BLOCKS | {
    **{"blocks": "iuU", "n_tokens": 60, "n_features": 512, "gru_layers": 1, "positions": False},
    **{"channel_dropout": 0.5, "time_masks": 5, "time_mask_frames": 60, "time_mask_share": 0.1},
    **{"frame_share": 0.1, "matching": "o2o", "class_cost": 0.2, "overlap_cost": 1.0},
    # A negative `null_weight` is set from the mean number of segments in the training videos.
    **{"smoothing": 5.0, "null_weight": -1.0, "background_weight": 1.0, "background_class": 0},
}
_DUAL = {"frame_branch": "m2", "dropout": 0.0, "channel_dropout": 0.3}
PRESETS = {
    "gtea": _GTEA,
    "breakfast": _GTEA
    | _DUAL
    | {"blocks": "iuUU", "frame_width": 512, "token_width": 512}
    | {"time_mask_frames": 30, "time_mask_share": 0.05},
    "egoprocel": _GTEA
    | _DUAL
    | {"blocks": "iUUU", "n_tokens": 200, "frame_width": 256, "token_width": 256}
    | {"time_masks": 0, "frame_share": 0.9, "background_weight": 0.5},
}
_COMMON: Any = {"learning_rate": 1e-4, "decay_factor": 0.1, "max_gradient_norm": 10.0}
_RECIPES = {
    "gtea": Recipe(epochs=400, decay_after=250, **_COMMON),
    "breakfast": Recipe(epochs=150, decay_after=80, batch_size=4, **_COMMON),
    "egoprocel": Recipe(epochs=350, decay_after=250, subsample=3, **_COMMON),
}
_KINDS, _SMOOTHING_CAP = "iuU", 16


def _dropped(x: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return x
    return dk.dropout_add(x.reshape(1, -1, x.shape[-1]), dropout=rate, training=True).view(x.shape)


class Rows(NamedTuple):
    """A matrix as its narrow source, and the linear layers that are still to be applied to it."""

    source: Tensor
    layers: tuple[tuple[Tensor, Tensor], ...] = ()

    def through(self, layer: nn.Module) -> "Rows":
        if (weights := bare_affine(layer)) is None:
            return Rows(layer(self.dense()))
        return self.then(*weights)

    def then(self, weight: Tensor, bias: Tensor) -> "Rows":
        return Rows(self.source, (*self.layers, (weight, bias)))

    def at(self, positions: Tensor | None) -> "Rows":
        """With positions added to the first channels."""
        if positions is None:
            return self
        rows = self.dense()
        return Rows(rows + F.pad(positions, (0, rows.shape[1] - positions.shape[1])).to(rows.dtype))

    def dense(self) -> Tensor:
        if not self.layers:
            return self.source
        (weight, bias), *others = self.layers
        for outer, shift in others:
            weight, bias = linear(outer, weight.T), F.linear(bias, outer, shift)
        return linear(self.source, weight, bias)

    def dot(self, others: Tensor) -> Tensor:
        """self @ others.T, for a few other rows."""
        offsets = others.new_zeros(len(others))
        for weight, bias in reversed(self.layers):
            others, offsets = linear(others, weight.T), offsets + others @ bias
        return linear(self.source, others, offsets)

    def mixed(self, shares: Tensor) -> Tensor:
        """shares @ self, for a few rows of shares that each sum to one."""
        rows = linear(shares, self.source.T)
        for weight, bias in self.layers:
            rows = linear(rows, weight, bias)
        return rows


def _through(layer: nn.Module, x: Tensor) -> Tensor:
    """layer(x), in the kernel where that is faster."""
    return Rows(x).through(layer).dense()


class Result(NamedTuple):
    """What a block finds in one video. An attention's rows are frames, or in block U runs."""

    frame_logits: Tensor  # (frames, classes)
    token_logits: Tensor  # (tokens, classes + 1), where the last class is null
    f2a_logits: Tensor | None = None  # both (rows, tokens)
    a2f_logits: Tensor | None = None
    runs: Tensor | None = None  # each frame's run
    run_logits: Tensor | None = None

    def to(self, dtype: torch.dtype) -> "Result":
        parts: Any = (t.to(dtype) if t is not None and t.is_floating_point() else t for t in self)
        return Result(*parts)

    def attention(self) -> Tensor:
        """(frames, tokens): where each frame looks."""
        assert self.a2f_logits is not None
        weights = self.a2f_logits.softmax(1)
        return weights if self.runs is None else weights[self.runs]


def _split(features: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The last channels are logits. The features go on with their softmax."""
    rest, logits = features.split([features.shape[1] - classes, classes], 1)
    return torch.cat([rest, logits.softmax(1).to(rest.dtype)], 1), logits


class FrameBranch(nn.Module):
    def __init__(self, in_channels: int | None, classes: int, options: Options) -> None:
        super().__init__()
        width, depth, rate = (options[n] for n in ("frame_width", "frame_depth", "dropout"))
        self.classes, self.conv_in = (
            classes,
            Projection(in_channels, width) if in_channels else None,
        )
        self.layers: Any
        if options["frame_branch"] == "m":
            self.layers = DilatedStack(
                DilatedResidualLayer(2**n, width, width, dropout=rate, names="mstcn")
                for n in range(depth)
            )
        else:
            self.layers = DualLayers(
                DualDilatedLayer(2 ** (depth - 1 - n), 2**n, width, dropout=rate * (n < depth - 1))
                for n in range(depth)
            )
        for layer in self.layers if options["frame_groups"] > 1 else ():
            for name, own in list(layer.named_children()):
                if name.startswith("conv_dilated"):
                    grouped = nn.Conv1d(
                        width, width, 3, 1, "same", own.dilation, options["frame_groups"]
                    )
                    setattr(layer, name, grouped)
        has_norms = options["frame_norm"] and options["frame_branch"] == "m"
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth * has_norms))
        self.conv_out = Projection(width, options["n_features"])

    def forward(self, h: Tensor) -> tuple[Rows, Tensor]:
        """From (1, width, frames) to the frames' features and logits."""
        for layer, norm in zip(self.layers, self.norms, strict=False):
            h = norm(layer(h).mT).mT
        h = h if self.norms else self.layers(h)
        if (weights := bare_affine(self.conv_out)) is None:
            features, logits = _split(call(self.conv_out, h, None)[0].T, self.classes)
            return Rows(features), logits
        rows, kept = h.squeeze(0).T, len(weights[0]) - self.classes
        (wide, narrow), (bias, shift) = weights[0][..., 0].split(kept), weights[1].split(kept)
        logits = linear(rows, narrow, shift)
        weight = F.pad(wide, (0, self.classes, 0, self.classes))
        weight[kept:, rows.shape[1] :].diagonal().fill_(1)
        source = torch.cat([rows, logits.softmax(1).to(rows.dtype)], 1)
        return Rows(source, ((weight, F.pad(bias, (0, self.classes))),)), logits


class TokenLayer(nn.Module):
    """A transformer layer over the tokens. In the first block it also attends to the frames."""

    def __init__(self, options: Options, reads_frames: bool) -> None:
        super().__init__()
        width, heads, wide = options["token_width"], options["heads"], options["n_features"]
        self.rate, self.heads, keys = options["dropout"], heads, wide if reads_frames else width
        self.self_attn = nn.MultiheadAttention(width, heads) if reads_frames else None
        self.multihead_attn = nn.MultiheadAttention(width, heads, kdim=keys, vdim=keys)
        self.linear1 = nn.Linear(width, options["ffn_width"])
        self.linear2 = nn.Linear(options["ffn_width"], width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.norm3 = nn.LayerNorm(width) if reads_frames else None

    def forward(self, a: Tensor, places: Tensor, frames: tuple[Tensor, Tensor] | None) -> Tensor:
        """`frames` are their keys and their values."""
        rate, own = self.rate * self.training, self.self_attn or self.multihead_attn
        placed, (_, for_keys, for_values) = a + places, in_projections(own)
        found = self._attend(own, placed, linear(placed, *for_keys), linear(a, *for_values))
        a = self.norm1(a + F.dropout(found, rate))
        if frames:
            found = self._attend(self.multihead_attn, a + places, *frames)
            a = self.norm2(a + F.dropout(found, rate))
        hidden = _dropped(_through(self.linear1, a).relu(), rate)
        found = _through(self.linear2, hidden)
        result: Tensor = (self.norm3 or self.norm2)(a + F.dropout(found, rate))
        return result

    def _attend(self, module: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The keys and values are already projected."""
        queries = linear(queries, *in_projections(module)[0])
        q, k, v = (
            own.unflatten(1, (self.heads, -1)).transpose(0, 1) for own in (queries, keys, values)
        )
        shares = _dropped(((q * q.shape[2] ** -0.5) @ k.mT).softmax(2), self.rate * self.training)
        result: Tensor = module.out_proj((shares @ v).transpose(0, 1).flatten(1))
        return result


def in_projections(module: Any) -> list[tuple[Tensor, Tensor]]:
    """An attention's weight and bias for its queries, its keys and its values."""
    weights = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    weights = weights if module.in_proj_weight is None else module.in_proj_weight.chunk(3)
    return list(zip(weights, module.in_proj_bias.chunk(3), strict=True))


class ActionBranch(nn.Module):
    def __init__(self, classes: int, options: Options, reads_frames: bool) -> None:
        super().__init__()
        self.classes, layer = classes, TokenLayer(options, reads_frames)
        # As in the original, all layers start alike.
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(options["token_depth"]))
        self.out_linear = nn.Linear(options["token_width"], options["n_features"])
        self.norm = nn.LayerNorm(options["token_width"]) if reads_frames else nn.Identity()

    def forward(
        self, a: Tensor, places: Tensor, frames: tuple[Rows, Rows] | None = None
    ) -> tuple[Tensor, Tensor]:
        """`frames` are those that give the keys, and those that give the values."""
        of_layers: Any = [None] * len(self.layers)
        if frames:
            # One product serves all the layers.
            _, *parts = zip(
                *(in_projections(own.multihead_attn) for own in self.layers), strict=True
            )
            keys, values = (
                rows.then(*map(torch.cat, zip(*own, strict=True))).dense().chunk(len(own), 1)
                for rows, own in zip(frames, parts, strict=True)
            )
            of_layers = zip(keys, values, strict=True)
        for layer, own in zip(self.layers, of_layers, strict=True):
            a = layer(a, places, own)
        return _split(_through(self.out_linear, self.norm(a)), self.classes + 1)


class Cross(nn.Module):
    """The layers with which Y reads X, in one head."""

    def __init__(self, wide: int, out: int, rate: float) -> None:
        super().__init__()
        self.X_K, self.X_V, self.Y_Q = (nn.Linear(wide, wide) for _ in range(3))
        self.Y_W, self.rate = nn.Linear(2 * wide, out), rate

    def merge(self, own: Tensor, found: Tensor) -> Tensor:
        both, rate = torch.cat([own, found.to(own.dtype)], 1), self.rate * self.training
        if rate == 0 or (weights := bare_affine(self.Y_W)) is None:
            return _through(self.Y_W, F.dropout(both, rate))
        weight, bias = weights
        y = dk.projection(
            both.T[None], weight[..., None], bias, dropout=rate, training=True, channels_last=True
        )
        return y.squeeze(0).T


class Block(nn.Module):
    def __init__(self, kind: str, in_channels: int, classes: int, options: Options) -> None:
        super().__init__()
        self.kind, self.classes = kind, classes
        wide, width, rate = options["n_features"], options["frame_width"], options["dropout"]
        self.frame_branch = FrameBranch(in_channels if kind == "i" else None, classes, options)
        self.action_branch = ActionBranch(classes, options, kind == "i")
        if kind != "i":
            self.f2a_layer = Cross(wide, options["token_width"], rate)
            self.a2f_layer = Cross(wide, width, rate)
        if kind == "U":
            self.seg_update = nn.GRU(wide, wide // 2, options["gru_layers"], bidirectional=True)
            self.seg_combine = nn.Linear(wide, wide)
            self.sf_merge = nn.Sequential(nn.Linear(width + wide, width))

    def forward(
        self, frames: Rows, tokens: Tensor, before: Result, positions: Tensor | None, places: Tensor
    ) -> tuple[Rows, Tensor, Result]:
        """Updates the frames and the tokens. `places` are the tokens' positions."""
        rows, runs, run_logits = frames, None, None
        if self.kind == "U":
            # The number of runs decides shapes, so this waits for a GPU.
            _, runs, sizes = before.frame_logits.argmax(1).unique_consecutive(
                return_inverse=True, return_counts=True
            )
            means = Rows(_run_means(frames.source, sizes), frames.layers).dense()
            states = bidirectional_gru(self.seg_update, means).relu()
            features, run_logits = _split(_through(self.seg_combine, states), self.classes)
            rows = Rows(features)
            positions = (
                None if positions is None else positions[(2 * sizes.cumsum(0) - sizes - 1) // 2]
            )
        placed, scale = rows.at(positions), tokens.shape[1] ** -0.5
        cross = self.f2a_layer
        queries = Rows(tokens).at(places).through(cross.Y_Q).dense()
        f2a = placed.through(cross.X_K).dot(queries * scale)
        found = rows.through(cross.X_V).mixed(f2a.T.softmax(1))
        tokens, token_logits = self.action_branch(cross.merge(tokens, found), places)
        cross = self.a2f_layer
        keys = Rows(tokens).at(places).through(cross.X_K).dense()
        a2f = placed.through(cross.Y_Q).dot(keys * scale)
        update = cross.merge(rows.dense(), linear(a2f.softmax(1), _through(cross.X_V, tokens).T))
        if runs is not None:
            update = self._merged(update, runs, frames).relu()
        frames, frame_logits = self.frame_branch(update.T[None])
        return frames, tokens, Result(frame_logits, token_logits, f2a, a2f, runs, run_logits)

    def _merged(self, of_runs: Tensor, runs: Tensor, frames: Rows) -> Tensor:
        if (weights := bare_affine(self.sf_merge[0])) is None:
            result: Tensor = self.sf_merge(torch.cat([of_runs[runs], frames.dense()], 1))
            return result
        left, right = weights[0].split(
            [of_runs.shape[1], weights[0].shape[1] - of_runs.shape[1]], 1
        )
        of_frames = frames.then(right, weights[1]).dense()
        return of_frames + F.embedding(runs, linear(of_runs, left))


def _run_means(rows: Tensor, sizes: Tensor) -> Tensor:
    """Differences of running sums, since a GPU's `index_add` would not repeat exactly."""
    sums = F.pad(rows.cumsum(0, dtype=torch.float64)[sizes.cumsum(0) - 1], (0, 0, 1, 0)).diff(dim=0)
    return (sums / sizes[:, None]).to(rows.dtype)


class FACT(Segmenter):
    """The stages are the blocks' frame logits. `decode` mixes the last with the tokens' classes."""

    capturable = False

    def __init__(self, in_channels: int, n_classes: int, **given: Any) -> None:
        super().__init__()
        self.options = options = with_preset(PRESETS, given)
        by_kind = _options_by_kind(options, n_classes)
        self.action_query = nn.Parameter(
            torch.randn(options["n_tokens"], 1, by_kind["i"]["token_width"])
        )
        self.block_list: Any = nn.ModuleList(
            Block(kind, in_channels, n_classes, by_kind[kind]) for kind in options["blocks"]
        )
        # The last weight is that of null.
        self.class_weight = nn.Buffer(torch.ones(n_classes + 1))
        if options["background_weight"] != 1:
            self.class_weight[:-1][options["background_class"]] = options["background_weight"]
        self._weigh_null(options["n_tokens"] / 2)

    def _weigh_null(self, segments: float) -> None:
        tokens, classes, weight = (
            len(self.action_query),
            len(self.class_weight) - 1,
            self.options["null_weight"],
        )
        self.class_weight[-1] = (
            tokens / (max(1, tokens - segments) * classes) if weight < 0 else weight
        )

    def fit_loss_weights(self, videos: Sequence[Tensor]) -> None:
        counts = [int((labels.unique_consecutive() != IGNORED_LABEL).sum()) for labels in videos]
        self._weigh_null(sum(counts) / len(counts))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Output:
        lengths, (videos, _, frames) = checked_lengths(lengths, x), x.shape
        counts = [frames] * videos if lengths is None else lengths.tolist()
        found = [self.run(x[n, None, :, :count]) if count else [] for n, count in enumerate(counts)]
        empty = x.new_zeros(len(self.class_weight) - 1, 0)
        stages = [
            torch.stack(
                [
                    F.pad(own[n].frame_logits.T if own else empty, (0, frames - count))
                    for own, count in zip(found, counts, strict=True)
                ]
            )
            for n in range(len(self.block_list))
        ]
        return Output(stages, lengths, details=tuple(found))

    def run(self, x: Tensor) -> list[Result]:
        """Each block's result for one video, given as (1, channels, frames)."""
        channels = kept = positions = None
        if self.training:
            channels = F.dropout(x.new_ones(1, x.shape[1], 1), self.options["channel_dropout"])
            kept = self.time_mask(x)
        first, *others = self.block_list
        frames, logits = first.frame_branch(
            thinned_projection(first.frame_branch.conv_in, x, channels, kept, None)
        )
        if self.options["positions"]:
            positions = position_table(
                x.new_empty(0, self.options["n_features"], x.shape[2]).float()
            ).T
        places = self.action_query[:, 0]
        tokens, token_logits = first.action_branch(
            torch.zeros_like(places), places, (frames.at(positions), frames)
        )
        results = [Result(logits, token_logits)]
        for block in others:
            frames, tokens, result = block(frames, tokens, results[-1], positions, places)
            results.append(result)
        return results

    def time_mask(self, x: Tensor) -> Tensor:
        """(1, 1, frames), with zeros in a few stretches. A length of 0 ends the masking."""
        frames, options = x.shape[2], self.options
        sizes, starts = torch.rand(2, options["time_masks"], 1, device=x.device)
        sizes = (
            (sizes * options["time_mask_frames"])
            .long()
            .clamp(max=int(options["time_mask_share"] * frames))
        )
        places = torch.arange(frames, device=x.device) - (starts * (frames - sizes)).long()
        is_hidden = ((places >= 0) & (places < sizes * sizes.sign().cumprod(0))).any(0)
        kept: Tensor = (~is_hidden).to(x.dtype)
        return kept[None, None]

    def _decode_video(self, output: Output) -> Tensor:
        last = output.details[0][-1]
        return blend(
            last.token_logits, last.attention(), last.frame_logits, self.options["frame_share"]
        )

    def use_onnx_forms(self) -> None:
        raise DassError("FACT cannot be exported, because its shapes depend on what it predicts")

    def stream(self) -> dk.CausalStream:
        raise DassError("FACT cannot stream, because its tokens attend to the whole video")

    def loss(self, output: Output, labels: Tensor) -> Tensor:
        with torch.autocast(labels.device.type, enabled=False):
            losses = [
                self._video_loss(results, own[: len(results[0].frame_logits)])
                for results, own in zip(output.details, labels, strict=True)
                if results
            ]
        if not losses:
            # A process without a video must still give every parameter a gradient.
            losses = [0 * parameter.sum() for parameter in self.parameters()]
        return torch.stack(losses).mean()

    def _video_loss(self, results: list[Result], labels: Tensor) -> Tensor:
        weights, dtype = self.class_weight, self.class_weight.dtype
        results = [own.to(dtype) for own in results]
        classes, segment_of, sizes = labels.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        with torch.no_grad():
            cost = self.matching_cost(results[-1], classes, sizes)
            # One copy brings the costs and the classes to the host, and one takes the matches back.
            *costs, own = torch.cat([cost, classes[None].to(dtype)]).cpu().numpy()
            pairs = match(np.array(costs), own.astype(int), self.options["matching"])
            tokens, segments = torch.from_numpy(pairs).to(labels.device)
        targets = labels.new_full(self.action_query.shape[:1], len(weights) - 1)
        targets[tokens] = classes[segments]
        indices = torch.arange(len(weights), device=labels.device)
        of_class = (labels[:, None] == indices[:-1]) * weights[:-1]
        # The original weighs the kth pair by the kth segment's class, whichever segment it has.
        of_pair = (segment_of[:, None] == segments) * weights[classes[: len(segments)].clamp(min=0)]
        # A token without a match may stand for an action among the unknown frames.
        known = (labels != IGNORED_LABEL).to(dtype).mean()
        of_token = (targets[:, None] == indices) * torch.cat([weights[:-1], weights[-1:] * known])
        of_token = of_token * (len(targets) / of_token.sum().clamp(min=1e-12))
        total = weights.new_zeros(())
        for result in results:
            frame_logs = result.frame_logits.log_softmax(1)
            frame, smooth = _entropy(frame_logs, of_class), _roughness(frame_logs)
            total = total + _entropy(result.token_logits.log_softmax(1), of_token)
            if result.f2a_logits is not None and result.a2f_logits is not None:
                shares, both = of_pair, (result.f2a_logits, result.a2f_logits)
                if result.runs is None or result.run_logits is None:
                    smooth = smooth + sum(_roughness(own.log_softmax(1)) for own in both)
                else:
                    ends = torch.searchsorted(
                        result.runs, torch.arange(len(result.run_logits) + 1, device=labels.device)
                    )
                    shares, means = (_run_means(own, ends.diff()) for own in (of_pair, of_class))
                    frame = (frame + _entropy(result.run_logits.log_softmax(1), means)) / 2
                logs = both[0][:, tokens].log_softmax(0) + both[1][:, tokens].log_softmax(1)
                total = total + _entropy(logs, shares)
            total = total + frame + self.options["smoothing"] * smooth
        return total / len(results)

    def matching_cost(self, last: Result, classes: Tensor, sizes: Tensor) -> Tensor:
        """(tokens, segments). It is low where a token has a segment's class, and attends to it."""
        attention = last.attention()
        shared = (_run_means(attention, sizes) * sizes[:, None]).T
        # Within a segment the union counts each frame fully, and outside it the token's attention.
        union = attention.sum(0)[:, None] - shared + sizes
        chances = last.token_logits.softmax(1)[:, classes.clamp(min=0)]
        cost: Tensor = (
            -self.options["class_cost"] * chances - self.options["overlap_cost"] * shared / union
        )
        return cost


def match(cost: Any, classes: Any, kind: str) -> Any:
    """Rows of tokens and of their segments. If there are too few tokens, a class's segments share.

    Unknown stretches get no token, and neither do the classes that outnumber the tokens.
    """
    from scipy.optimize import linear_sum_assignment

    cost, known = np.nan_to_num(cost), np.flatnonzero(classes != IGNORED_LABEL)
    if kind == "o2o" and len(known) <= len(cost):
        tokens, segments = linear_sum_assignment(cost[:, known])
        return np.stack([tokens, known[segments]])
    present = np.unique(classes[known])
    by_class = cost @ (classes[:, None] == present)
    owners = by_class.argmin(1) if len(present) else np.empty(0)
    tokens, chosen = linear_sum_assignment(by_class)
    owners[tokens] = chosen
    pairs = [
        (own[cost[own, segment].argmin()], segment)
        for index, label in enumerate(present)
        if len(own := np.flatnonzero(owners == index))
        for segment in np.flatnonzero(classes == label)
    ]
    return np.array(pairs, np.int64).reshape(-1, 2).T


def blend(
    token_logits: Tensor, attention: Tensor, frame_logits: Tensor, frame_share: float
) -> Tensor:
    """Each frame's class, from its logits and those of the live token that it attends to most."""
    is_live = token_logits.argmax(1) < frame_logits.shape[1]
    of_token = token_logits[:, :-1].softmax(1)[attention.where(is_live, -1).argmax(1)]
    mixed = (1 - frame_share) * of_token + frame_share * frame_logits.softmax(1)
    return mixed.where(is_live.any(), frame_logits).argmax(1)


def _entropy(logs: Tensor, targets: Tensor) -> Tensor:
    return -(logs * targets).sum() / len(logs)


def _roughness(logs: Tensor) -> Tensor:
    jumps = logs.diff(dim=0).square().clamp(max=_SMOOTHING_CAP)
    return jumps.sum() / max(1, jumps.numel())


def _options_by_kind(options: Options, classes: int) -> dict[str, Options]:
    blocks, wide = options["blocks"], options["n_features"]
    if not (
        isinstance(blocks, str)
        and blocks[:1] == "i"
        and set(blocks[1:]) in ({"u"}, {"U"}, {"u", "U"})
    ):
        raise ValueError(f"blocks must be i and then one or more of u and U, not {blocks!r}")
    if options["matching"] not in ("o2o", "o2m") or not options["n_tokens"] >= 1:
        raise ValueError("matching must be o2o or o2m, and n_tokens positive")
    lists = {n: v if isinstance(v := options[n], list) else [v] * len(_KINDS) for n in _OF_BLOCKS}
    if any(len(own) != len(_KINDS) for own in lists.values()) or set(lists["frame_branch"]) - {
        "m",
        "m2",
    }:
        raise ValueError("frame_branch must be m or m2, and a list needs a value for i, u and U")
    width, *others = set(lists["token_width"])
    if (
        others
        or wide % 2
        or wide < max(width, classes + 2)
        or any(width % n for n in lists["heads"])
    ):
        raise ValueError(
            "n_features must be even, at least token_width, and above the number of classes plus "
            "one; token_width must be one multiple of heads"
        )
    return {
        kind: options | {n: own[k] for n, own in lists.items()} for k, kind in enumerate(_KINDS)
    }


# Our options, by their places in the authors' settings.
_THEIR_NAMES = {
    "FACT": {
        "ntoken": "n_tokens",
        "block": "blocks",
        "fpos": "positions",
        "cmr": "channel_dropout",
        "mwt": "frame_share",
    },
    "Loss": {
        **{"pc": "class_cost", "a2fc": "overlap_cost", "match": "matching", "sw": "smoothing"},
        **{"bgw": "background_weight", "nullw": "null_weight"},
    },
    "TM": {"m": "time_masks", "t": "time_mask_frames", "p": "time_mask_share"},
    "Bi": {"hid_dim": "n_features"},
    "BU": {"s_layers": "gru_layers"},
}
_THEIR_BLOCK_NAMES = (
    "f",
    "f_dim",
    "f_layers",
    "f_ln",
    "f_ngp",
    "a_dim",
    "a_layers",
    "a_nhead",
    "a_ffdim",
    "dropout",
)


def _read_config(config: Mapping[str, Any]) -> Options:
    options = {
        ours: value
        for group, names in _THEIR_NAMES.items()
        for theirs, ours in names.items()
        if (value := config.get(group, {}).get(theirs)) is not None
    }
    # An unset option is that of the block before.
    groups, latest = dict[str, Any](), dict[str, Any]()
    for kind in options["blocks"] + _KINDS:
        given = {k: v for k, v in config.get(f"B{kind}", {}).items() if v is not None}
        latest = groups.setdefault(kind, latest | given)
    for theirs, ours in zip(_THEIR_BLOCK_NAMES, _OF_BLOCKS, strict=True):
        options[ours] = [groups[kind][theirs] for kind in _KINDS]
    options |= {} if config.get("TM", {}).get("use", True) else {"time_masks": 0}
    if background := config.get("background_ids"):
        options["background_class"] = background[0]
    return options | {"n_classes": config["n_classes"]} if "n_classes" in config else options


def _read_options(state: StateDict, n_classes: int | None = None, **given: Any) -> Options:
    if "action_embed.weight" in state:
        raise DassError(
            "this FACT reads the true order of the actions, also in tests, so it cannot predict"
        )
    if "blocks" not in given:
        check_given("config, nor its dataset", given.get("dataset"), PRESETS)
    return with_preset(PRESETS, {"dataset": "gtea"} | given)


def _read_widths(state: StateDict, given: Options) -> tuple[int, int | None]:
    return state["block_list.0.frame_branch.conv_in.weight"].shape[1], given.get("n_classes")


SPEC = ModelSpec(
    FACT,
    {"dataset": "gtea"} | dict.fromkeys(_GTEA),
    lambda options, epochs: _RECIPES.get(options["dataset"], Recipe()),
    PeerFormat(
        lambda keys: has_key(keys, r"block_list\.0\.action_branch"),
        [
            (r"^(frame|action)_pe\.pe$", ""),
            (r"frame_branch\.conv_1x1(_in)?\.", "frame_branch.conv_in."),
            (r"(conv_dilated_[12]|conv_fusion)\.(\d+)", r"layers.\2.\1"),
            (r"frame_branch\.layers\.(\d+)\.norm", r"frame_branch.norms.\1"),
        ],
        _read_options,
        read_widths=_read_widths,
        read_config=_read_config,
    ),
)
