"""Importing on first use, and saying which extra is missing."""

import ast
import importlib
import inspect
import shlex
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from dass.errors import MissingExtraError

# The modules that show whether each optional extra is installed.
_EXTRAS = {
    "export": ("onnx", "onnxruntime", "onnxscript"),
    "federated": ("flwr",),
    "moments": ("transformers",),
    "video": ("av", "cv2", "PIL", "transformers"),
}


def require_extra(extra: str) -> None:
    """Raises MissingExtraError, with the command that installs the extra, if it is missing."""
    if missing := [name for name in _EXTRAS[extra] if find_spec(name) is None]:
        # pip finds dass installed, whether from a folder or a git URL, and adds only the extra.
        raise MissingExtraError(
            f"this needs the optional extra {extra!r}, whose module {missing[0]} is not "
            f'installed; run: {shlex.quote(sys.executable)} -m pip install "dass[{extra}]"'
        )


def lazy_exports(package: str, extra: str | None = None) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports each name in its `__all__` on first use.

    Importing torch takes seconds, and `dass --help` and `dass score` do not need it. The names'
    homes are read from the package's imports under `if TYPE_CHECKING`. All of them need `extra`.
    """

    def get(name: str) -> Any:
        module = sys.modules[package]
        if name not in module.__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if extra:
            require_extra(extra)
        (home,) = (
            str(node.module)
            for node in ast.walk(ast.parse(inspect.getsource(module)))
            if isinstance(node, ast.ImportFrom) and any(own.name == name for own in node.names)
        )
        setattr(module, name, value := getattr(importlib.import_module(home), name))
        return value

    return get
