"""Loads a compiled module, or finds out why it cannot be loaded."""

import importlib
import sys
from pathlib import Path
from typing import Any

# Import torch first, so that the compiled modules share its OpenMP runtime.
import torch  # noqa: F401


def load(name: str, what: str) -> tuple[Any, str | None]:
    """Returns (module, None) or (None, the reason). The reason calls the module `what`."""
    try:
        return importlib.import_module(f"dass_kernels.{name}"), None
    except ModuleNotFoundError:
        for folder in sys.modules["dass_kernels"].__path__:
            log = Path(folder, f"{name}_build_error.txt")
            if log.is_file():
                cause = log.read_text(encoding="utf-8").partition("\n")[0]
                return None, f"{what} were not built: {cause}. Fix that and reinstall (log: {log})"
        return None, f"{what} were not built; install the package with pip"
    except ImportError as error:
        return None, f"{what} failed to load: {error}. Reinstall the package"
