from typing import Any

from torch import Tensor, nn

from dass_kernels.nn.children import call
from dass_kernels.nn.dilated_conv1d import DilatedConv1d, Projection
from dass_kernels.nn.names import AnyNames, Names, child_names
from dass_kernels.ops.checks import times_mask
from dass_kernels.ops.dilated_stack import dilated_stack, flat_stack
from dass_kernels.ops.dropout_add import dropout_add
from dass_kernels.ops.stage import Layers
from dass_kernels.reference.activation import RELU, Activation, activate, checked_activation
from dass_kernels.torch_internals import (
    CHILDREN,
    bare_weights,
    has_global_hooks,
    is_hooked,
    is_plain,
    refuse_script,
    storage_id,
)

# A layer's (rate, causal, kernel size, activation, slope), its dilation, and its four parameters.
_Layer = tuple[tuple[float, bool, int, str, float], int, Any]
_KINDS = (DilatedConv1d, Projection, nn.Dropout)


@refuse_script
class DilatedResidualLayer(AnyNames):
    """MS-TCN's layer: x + dropout(conv_in(relu(conv_dilated(x)))).

    `module(x, mask=None, lengths=None)` takes and returns (batch, channels, frames). The first row
    of `mask`, which is (batch, rows, frames), multiplies the result.

    Args:
        dilation: The distance between taps, in frames.
        in_channels: The layer's width.
        out_channels: Must equal `in_channels`.
        kernel_size: The number of taps. It must be odd unless `causal`.
        dropout: The dropout probability in training.
        causal: Whether a frame reads only itself and earlier frames.
        activation: What stands in ReLU's place: a name or an `Activation`.
        names: Whose names the 1×1 convolutions have: "asrf", "mstcn" or "tecno".
    """

    # Modules that were pickled without an activation find this one.
    activation = RELU

    def __init__(
        self,
        dilation: int,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: int = 3,
        dropout: float = 0.5,
        causal: bool = False,
        activation: str | Activation = "relu",
        names: Names = "asrf",
    ) -> None:
        super().__init__()
        if in_channels != out_channels:
            raise ValueError(
                f"a residual layer keeps its width, so it cannot take {in_channels} channels "
                f"to {out_channels}"
            )
        self.conv_dilated = DilatedConv1d(
            in_channels, out_channels, kernel_size, dilation, causal=causal
        )
        self.add_module(child_names(names)[0], Projection(out_channels, out_channels))
        self.dropout = nn.Dropout(dropout)
        self.activation = checked_activation(activation)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        if not has_global_hooks() and (own := _read(self)) is not None:
            return _run([own], x, mask, lengths)
        hidden = activate(call(self.conv_dilated, x, lengths), checked_activation(self.activation))
        branch = call(self.dropout, call(self.conv_in, hidden, lengths), lengths)
        return times_mask(dropout_add(x, branch, lengths=lengths), mask)


@refuse_script
class DilatedStack(nn.ModuleList):
    """A list of `DilatedResidualLayer`s that run in turn as one op.

    `module(x, mask=None, lengths=None)` takes and returns (batch, channels, frames). A layer that
    was replaced, or that has a hook on it or inside it, is called on its own.

    Args:
        modules: The layers, all of one width.
    """

    # If `can_flatten()`, an optimiser may set this to a flat leaf tensor that shares the
    # parameters' memory. That tensor then gets the gradient instead of the parameters.
    flat_parameters: Tensor | None = None

    def can_flatten(self) -> bool:
        """Whether the layers run as one op, which trains `parameters()` in their order."""
        if (layers := self._as_one()) is None:
            return False
        trained = [id(parameter) for parameter in self.parameters() if parameter.requires_grad]
        return trained == [id(tensor) for layer in layers for tensor in layer[2]]

    def as_one_op(self) -> Layers | None:
        """The layers as `try_stage` takes them, or None if one op would behave differently."""
        if not is_plain(self, DilatedStack) or (layers := self._as_one()) is None:
            return None
        rate, causal, kernel_size, activation, _ = layers[0][0]
        if activation != "relu":
            return None
        parameters = [self.flat_parameters]
        if self.flat_parameters is None:
            parameters = [tensor for layer in layers for tensor in layer[2]]
        return Layers(parameters, [layer[1] for layer in layers], kernel_size, causal, False, rate)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        if self.flat_parameters is not None:
            return self._forward_flat(self.flat_parameters, x, mask, lengths)
        waiting: list[_Layer] = []
        for module, layer in zip(self, self._read_all(), strict=True):
            if layer is None:
                x, waiting = call(module, _run(waiting, x, mask, lengths), lengths, mask), []
            else:
                waiting.append(layer)
        return _run(waiting, x, mask, lengths)

    def _forward_flat(
        self, flat: Tensor, x: Tensor, mask: Tensor | None, lengths: Tensor | None
    ) -> Tensor:
        if (layers := self._as_one()) is not None:
            rate, causal, kernel_size, name, slope = layers[0][0]
            activation = Activation(name, slope)
            dilations = [layer[1] for layer in layers]
            return flat_stack(
                x, flat, kernel_size, dilations, rate, causal, lengths, mask, activation
            )
        # The layers changed after they were flattened, but `flat` must still get their gradients.
        for module in self:
            views = {
                name: flat.as_strided(own.shape, own.stride(), own.storage_offset())
                for name, own in module.named_parameters()
                if storage_id(own) == storage_id(flat)
            }
            x = call(module, x, lengths, mask, parameters=views)
        return x

    def _read_all(self) -> list[_Layer | None]:
        """Each layer as an op takes it, or None where it must be called."""
        if has_global_hooks():
            return [None] * len(self)
        plain = DilatedResidualLayer.forward
        return [
            _read(module) if type(module).forward is plain and not is_hooked(module) else None
            for module in self
        ]

    def _as_one(self) -> list[_Layer] | None:
        layers: list[Any] = self._read_all()
        if not layers or any(layer is None or layer[0] != layers[0][0] for layer in layers):
            return None
        return layers


def _read(layer: Any) -> _Layer | None:
    """The layer as an op takes it, or None if its children must be called."""
    # This avoids `nn.Module.__getattr__`, which is slow.
    children = layer.__dict__[CHILDREN]
    dilated, dropout = children["conv_dilated"], children["dropout"]
    pointwise = children["conv_in" if "conv_in" in children else "conv_1x1"]
    weights = bare_weights((dilated, pointwise, dropout), _KINDS)
    if weights is None or pointwise.dropout:
        return None
    rate = dropout.p if dropout.training else 0.0
    settings = rate, dilated.causal, dilated.kernel_size[0], *checked_activation(layer.activation)
    return settings, dilated.dilation[0], weights


def _run(layers: list[_Layer], x: Tensor, mask: Tensor | None, lengths: Tensor | None) -> Tensor:
    """Runs consecutive layers with equal settings as one op. Normally that is all of them."""
    # torch.compile cannot trace itertools.groupby on rates, which it makes symbolic.
    groups: list[list[_Layer]] = []
    for layer in layers:
        if not groups or groups[-1][0][0] != layer[0]:
            groups.append([])
        groups[-1].append(layer)
    for group in groups:
        rate, causal, _, name, slope = group[0][0]
        x = dilated_stack(
            x,
            [weights for _, _, weights in group],
            [dilation for _, dilation, _ in group],
            dropout=rate,
            training=True,
            causal=causal,
            activation=Activation(name, slope),
            lengths=lengths,
            mask=mask,
        )
    return x
