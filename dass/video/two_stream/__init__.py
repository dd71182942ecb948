"""Simonyan and Zisserman's Two-Stream ConvNets, which classify clips."""

from typing import TYPE_CHECKING

from dass.imports import lazy_exports

if TYPE_CHECKING:
    from dass.video.two_stream.classifier import Classifier, Evaluation, load
    from dass.video.two_stream.config import Config
    from dass.video.two_stream.training import train

__all__ = ["Classifier", "Config", "Evaluation", "load", "train"]
__getattr__ = lazy_exports(__name__, extra="video")
