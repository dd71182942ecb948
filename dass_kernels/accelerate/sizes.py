"""Tensor sizes as the host's code sees them in a recording: ints that remember their origin."""

import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol


class SizeComparison(NamedTuple):
    """A comparison that the host's code made, on an axis of one of its arguments."""

    argument: int
    axis: int
    comparison: Callable[[int, int], bool]
    number: int
    outcome: bool


class Listener(Protocol):
    """Is told when a Size is compared, or escapes into a value that is no longer tracked."""

    def compared(self, size: "Size", comparison: Any, other: Any, outcome: bool) -> None: ...
    def escaped(self, size: "Size") -> None: ...


class Size(int):
    """An int equal to `function(*operands)`. Without a function, `operands` is (node, axis)."""

    function: Callable[..., int] | None
    operands: tuple[Any, ...]
    listener: Listener

    def __new__(cls, value: int, function: Any, operands: Any, listener: Listener) -> "Size":
        size = super().__new__(cls, value)
        size.function, size.operands, size.listener = function, operands, listener
        return size

    __hash__ = int.__hash__

    def __neg__(self) -> int:
        return self * -1

    def __bool__(self) -> bool:
        return self != 0


def plain(value: Any) -> Any:
    return int.__add__(value, 0) if isinstance(value, Size) else value


def at_length(size: Any, recorded: int, frames: int, widths: Collection[int]) -> Any:
    """About what `size` would be on a video of `frames`, or None if it does not simply grow."""
    if not isinstance(size, Size):
        return size
    if size.function is None:
        node, _ = size.operands
        if node.op == "get_attr":
            return None
        # A padded axis grows with the video.
        is_fixed = plain(size) != recorded and (plain(size) in widths or plain(size) < recorded)
        return plain(size) if is_fixed else plain(size) - recorded + frames
    operands = [at_length(each, recorded, frames, widths) for each in size.operands]
    if None in operands or size.function is operator.mod:
        return None
    return (
        size.function(*operands) if size.function is not operator.floordiv or operands[1] else None
    )


def _arithmetic(function: Any, reflected: bool) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int):
            if isinstance(other, float):
                self.listener.escaped(self)
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return Size(function(*map(plain, operands)), function, operands, self.listener)

    return method


def _comparison(function: Any) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        outcome = function(plain(self), plain(other))
        self.listener.compared(self, function, other, outcome)
        return outcome

    return method


def _escape(name: str) -> Callable[..., Any]:
    def method(self: Size, *others: Any) -> Any:
        self.listener.escaped(self)
        return getattr(int, name)(self, *others)

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    setattr(Size, f"__{_name}__", _arithmetic(getattr(operator, _name), reflected=False))
    setattr(Size, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Size, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("int", "float", "truediv", "rtruediv", "divmod", "pow", "and", "rshift"):
    setattr(Size, f"__{_name}__", _escape(f"__{_name}__"))
