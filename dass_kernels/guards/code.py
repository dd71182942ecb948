"""Writes guards out as one flat Python function, which is many times faster than nested calls."""

from collections.abc import Callable
from typing import Any


class Code:
    """The body of `check(root)`, which returns the reason of the first requirement that fails.

    Direct code reads a module's attribute from the dict that held it when the guards were made,
    and raises KeyError if it has moved. Other code uses `getattr`, which takes 30 times as long on
    a parameter or a child, but finds it anywhere and is safe under torch.compile.
    """

    def __init__(self, is_direct: bool) -> None:
        self.is_direct = is_direct
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}
        self._variables: dict[str, str] = {}
        self._required: set[str] = set()

    def constant(self, value: Any) -> str:
        """An expression for this very object."""
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        self._constants[name := f"constant_{id(value)}"] = value
        return name

    def let(self, expression: str, key: str | None = None) -> str:
        """A variable that holds `expression`. Each `key` is evaluated once."""
        key = key or expression
        if key not in self._variables:
            self._variables[key] = f"value_{len(self._variables)}"
            self._lines.append(f"{self._variables[key]} = {expression}")
        return self._variables[key]

    def attribute(self, owner: str, name: str, place: str | None = None) -> str:
        """The attribute, or None. `place` is "__dict__", or a dict in there such as "_modules"."""
        expression = f"getattr({owner}, {name!r}, None)"
        if self.is_direct and place is not None:
            holder = self.let(f"{owner}.__dict__")
            holder = holder if place == "__dict__" else self.let(f"{holder}[{place!r}]")
            expression = f"{holder}[{name!r}]"
        return self.let(expression, key=f"{owner}.{name}")

    def require(self, condition: str, reason: str) -> None:
        if condition not in self._required:
            self._required.add(condition)
            self._lines.append(f"if not ({condition}): return {reason!r}")

    def function(self, result: str) -> Callable[[Any], Any]:
        """`result` is what the function returns if every requirement is met."""
        source = "\n    ".join(["def check(root):", *self._lines, f"return {result}"])
        space = dict(self._constants)
        exec(compile(source, "<guards of dass_kernels>", "exec"), space)
        check: Callable[[Any], Any] = space["check"]
        return check
