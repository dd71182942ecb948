"""Models, data, training and scores for temporal action segmentation."""

import importlib
from typing import TYPE_CHECKING, Any

from dass.errors import DassError

if TYPE_CHECKING:
    from dass import analysis, data, metrics, models, report, study, training
    from dass.inference.predictor import load
    from dass.training.estimator import SequenceClassifier

    __version__: str

__all__ = [
    "DassError",
    "SequenceClassifier",
    "analysis",
    "data",
    "load",
    "metrics",
    "models",
    "report",
    "study",
    "training",
]


def __getattr__(name: str) -> Any:
    # Imported on first use: torch takes seconds, and `dass score` does not need it.
    if name == "load":
        return importlib.import_module("dass.inference.predictor").load
    if name == "SequenceClassifier":
        return importlib.import_module("dass.training.estimator").SequenceClassifier
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("dass")
    if name in __all__:
        return importlib.import_module(f"dass.{name}")
    raise AttributeError(f"module 'dass' has no attribute {name!r}")
