"""Finds a sentence in a video (2D-TAN), and detects actions (S-2D-TAN)."""

from typing import TYPE_CHECKING

from dass.imports import lazy_exports

if TYPE_CHECKING:
    from dass.moments.config import Config, Source
    from dass.moments.evaluation import Evaluation, evaluate_run
    from dass.moments.finder import Finder, Moment, load
    from dass.moments.training import train

__all__ = ["Config", "Evaluation", "Finder", "Moment", "Source", "evaluate_run", "load", "train"]
__getattr__ = lazy_exports(__name__)
