"""Finds a sentence in a video (2D-TAN), and detects actions (S-2D-TAN)."""

from dass.moments.config import Config, Source
from dass.moments.evaluation import Evaluation, evaluate_run
from dass.moments.finder import Finder, Moment, load
from dass.moments.training import train

__all__ = ["Config", "Evaluation", "Finder", "Moment", "Source", "evaluate_run", "load", "train"]
