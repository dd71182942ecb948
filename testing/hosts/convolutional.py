"""Each class has the habit for which its code base is known, and little else."""

import torch
import torch.nn.functional as F
from torch import nn


def dilated(width, dilation, size=3, **options):
    options.setdefault("padding", dilation * (size // 2))
    return nn.Conv1d(width, width, size, dilation=dilation, **options)


class Plain(nn.Module):
    """MS-TCN++'s refinement, ASRF and BCN's boundary module: no mask."""

    def __init__(self, dilation, width, size=3, **options):
        super().__init__()
        self.wide = dilated(width, dilation, size, **options)
        self.narrow = nn.Conv1d(width, width, 1)
        self.thin = nn.Dropout()

    def branch(self, x):
        return self.narrow(F.relu(self.wide(x)))

    def forward(self, x):
        return x + self.thin(self.branch(x))


class Masked(Plain):
    """MS-TCN and TimestampActionSeg."""

    def forward(self, x, mask):
        return (x + self.thin(self.branch(x))) * mask[:, 0:1, :]


class Cascade(Plain):
    """BCN: a flag swaps dropout for a batch norm."""

    def __init__(self, dilation, width):
        super().__init__(dilation, width)
        self.bn = nn.BatchNorm1d(width)

    def forward(self, x, mask, use_bn=False):
        out = self.bn(self.branch(x)) if use_bn else self.thin(self.branch(x))
        return (x + out) * mask[:, 0:1, :]


class Optional(Plain):
    """FACT: the mask, a norm after the sum and groups are all options."""

    def __init__(self, dilation, width, norm=False, groups=1):
        super().__init__(dilation, width, groups=groups)
        self.thin.p = 0.2
        self.norm = nn.LayerNorm(width) if norm else None

    def forward(self, x, mask=None):
        x = x + self.thin(self.branch(x))
        if mask is not None:
            x = x * mask[:, 0:1, :]
        return x if self.norm is None else self.norm(x.permute(0, 2, 1)).permute(0, 2, 1)


class Misnamed(nn.Module):
    """SVTAS: the dropout is called `norm`."""

    def __init__(self, dilation, width):
        super().__init__()
        self.conv_dilated, self.conv_1x1 = dilated(width, dilation), nn.Conv1d(width, width, 1)
        self.norm = nn.Dropout()

    def forward(self, x, mask):
        return (x + self.norm(self.conv_1x1(self.conv_dilated(x).relu()))) * mask[:, 0:1, :]


class Remembering(Plain):
    """SVTAS's memory layer: it keeps its left context between calls."""

    def __init__(self, dilation, width):
        super().__init__(dilation, width, padding=0)
        self.norm, self.reach, self.memory = nn.BatchNorm1d(width), 2 * dilation, None

    def forward(self, x, mask):
        before = x.new_zeros(*x.shape[:2], self.reach) if self.memory is None else self.memory
        both = torch.cat([before, x], 2)
        self.memory = both[:, :, -self.reach :].detach()
        return (x + self.norm(self.branch(both))) * mask[:, 0:1, :]


class WholeMask(Plain):
    """LTContext: no dropout, and every row of the mask."""

    def forward(self, x, masks):
        return (x + self.branch(x)) * masks


class Causal(Plain):
    """TeCNO and Trans-SVNet: twice the padding, and the tail cut after the ReLU."""

    def __init__(self, dilation, width, size=3):
        super().__init__(dilation, width, size, padding=dilation * (size - 1))
        self.cut = dilation * (size - 1)

    def forward(self, x):
        return x + self.thin(self.narrow(F.relu(self.wide(x))[:, :, : -self.cut]))


def _one_sided(x, reach, left):
    return F.pad(x, (reach, 0) if left else (0, reach))


class Directed(Plain):
    """DLC2Action: a string says which way a causal layer looks, and "forward" is the future."""

    def __init__(self, dilation, width, causal=False):
        super().__init__(dilation, width, padding=0 if causal else dilation)
        self.causal, self.reach = causal, 2 * dilation

    def forward(self, x, direction):
        padded = x
        if self.causal:
            if direction not in ("forward", "backward"):
                raise ValueError(direction)
            padded = _one_sided(x, self.reach, direction == "backward")
        return x + self.thin(self.branch(padded))


class DirectedDual(nn.Module):
    """DLC2Action's dual layer, where "forward" is the past."""

    def __init__(self, dilation, width, causal=False):
        super().__init__()
        self.causal, self.dilations = causal, (dilation, 8 // dilation or 1)
        self.a, self.b = (dilated(width, d, padding=0 if causal else d) for d in self.dilations)
        self.fusion, self.thin = nn.Conv1d(2 * width, width, 1), nn.Dropout()

    def forward(self, x, direction):
        a, b = (
            _one_sided(x, 2 * d, direction == "forward") if self.causal else x
            for d in self.dilations
        )
        return self.thin(F.relu(self.fusion(torch.cat([self.a(a), self.b(b)], 1)))) + x


class WaveNet(Plain):
    """MuCon: the activation is a stored function, and the sum is in place."""

    def __init__(self, dilation, width, leaky=False):
        super().__init__(dilation, width)
        self.activation, self.thin.p = F.leaky_relu if leaky else F.relu, 0.25

    def forward(self, x):
        y = self.thin.forward(self.narrow.forward(self.activation(self.wide.forward(x))))
        y += x
        return y


class Stage(nn.Module):
    def __init__(self, layer, inputs=5, width=16, classes=4, depth=3, **options):
        super().__init__()
        self.head = nn.Conv1d(inputs, width, 1)
        self.layers = nn.ModuleList(layer(2**i, width, **options) for i in range(depth))
        self.tail = nn.Conv1d(width, classes, 1)

    def forward(self, x):
        x = self.head(x)
        for layer in self.layers:
            x = layer(x)
        return self.tail(x)


class MaskedStage(Stage):
    def forward(self, x, mask):
        x = self.head(x)
        for layer in self.layers:
            x = layer(x, mask)
        return self.tail(x) * mask[:, 0:1, :]


class CascadeStage(Stage):
    def forward(self, x, mask, use_bn=False):
        x = self.head(x)
        for layer in self.layers:
            x = layer(x, mask, use_bn=use_bn)
        return self.tail(x) * mask[:, 0:1, :], x


class TimeMajorStage(Stage):
    """FACT: (frames, videos, channels)."""

    def forward(self, x, mask=None):
        x = self.head(x.permute(1, 2, 0))
        for layer in self.layers:
            x = layer(x, mask)
        return self.tail(x).permute(2, 0, 1)


class SkippingStage(Stage):
    """DLC2Action: a skip connection over every second layer."""

    def __init__(self, layer, direction=None, **options):
        super().__init__(layer, depth=4, **options)
        self.direction = direction

    def forward(self, x):
        x = skip = self.head(x)
        for index, layer in enumerate(self.layers):
            x = layer(x, self.direction)
            if index % 2:
                x = skip = x + skip
        return self.tail(x)


class ListedStage(nn.Module):
    """MuCon: layers in a plain list, called through `forward`, with pooling between them."""

    def __init__(self, **options):
        super().__init__()
        self.head, self.layers = nn.Conv1d(5, 16, 1), []
        for index in range(3):
            self.layers.append(WaveNet(2**index, 16, **options))
            self.add_module(f"l_{index}", self.layers[-1])

    def forward(self, x):
        x = self.head.forward(x)
        for index, layer in enumerate(self.layers):
            x = layer.forward(x)
            x = F.max_pool1d(x, 2, ceil_mode=True) if index == 1 else x
        return x


class DualStage(nn.Module):
    """MS-TCN++'s first stage has no layer class. FACT's skips the last dropout; MuCon's pools."""

    def __init__(self, inputs=5, width=16, classes=4, depth=3, skips_last=False, pools=False):
        super().__init__()
        self.depth, self.skips_last, self.pools = depth, skips_last, pools
        self.head = nn.Conv1d(inputs, width, 1)
        self.falling = nn.ModuleList(dilated(width, 2 ** (depth - 1 - i)) for i in range(depth))
        self.rising = nn.ModuleList(dilated(width, 2**i) for i in range(depth))
        self.fusions = nn.ModuleList(nn.Conv1d(2 * width, width, 1) for _ in range(depth))
        self.thin, self.tail = nn.Dropout(), nn.Conv1d(width, classes, 1)

    def forward(self, x):
        x = self.head(x)
        for i in range(self.depth):
            out = F.relu(self.fusions[i](torch.cat([self.falling[i](x), self.rising[i](x)], 1)))
            x = (out if self.skips_last and i == self.depth - 1 else self.thin(out)) + x
            if self.pools and x.size(2) > 3:
                x = F.max_pool1d(x, 2)
        return self.tail(x)


class MSTCN(nn.Module):
    def __init__(self, inputs=5, classes=4, stages=2, **sizes):
        super().__init__()
        self.stages = nn.ModuleList(
            MaskedStage(Masked, classes if s else inputs, classes=classes, **sizes)
            for s in range(stages)
        )

    def forward(self, x, mask):
        outputs = []
        for stage in self.stages:
            outputs.append(stage(x, mask))
            x = F.softmax(outputs[-1], dim=1) * mask[:, 0:1, :]
        return torch.stack(outputs)


class MSTCN2(nn.Module):
    def __init__(self, inputs=5, classes=4, stages=2, width=16, depth=3):
        super().__init__()
        self.first = DualStage(inputs, width, classes, depth + 1)
        self.rest = nn.ModuleList(
            Stage(Plain, classes, width, classes, depth) for _ in range(stages - 1)
        )

    def forward(self, x):
        outputs = [self.first(x)]
        for stage in self.rest:
            outputs.append(stage(F.softmax(outputs[-1], dim=1)))
        return torch.stack(outputs)


class ASRF(nn.Module):
    """The trunk's loop is in the model itself, which returns lists only in training."""

    def __init__(self, inputs=5, classes=4, stages=2, width=16, depth=3):
        super().__init__()
        self.head = nn.Conv1d(inputs, width, 1)
        self.shared = nn.ModuleList(Plain(2**i, width) for i in range(depth))
        self.classes, self.boundaries = nn.Conv1d(width, classes, 1), nn.Conv1d(width, 1, 1)
        self.asb, self.brb = (
            nn.ModuleList(Stage(Plain, n, width, n, depth) for _ in range(stages - 1))
            for n in (classes, 1)
        )
        self.softmax, self.sigmoid = nn.Softmax(dim=1), nn.Sigmoid()

    def forward(self, x):
        x = self.head(x)
        for layer in self.shared:
            x = layer(x)
        classes, boundaries = [self.classes(x)], [self.boundaries(x)]
        for stage in self.asb:
            classes.append(stage(self.softmax(classes[-1])))
        for stage in self.brb:
            boundaries.append(stage(self.sigmoid(boundaries[-1])))
        return (classes, boundaries) if self.training else (classes[-1], boundaries[-1])
