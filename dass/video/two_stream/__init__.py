"""Simonyan and Zisserman's Two-Stream ConvNets, which classify clips."""

from dass.video.two_stream.classifier import Classifier, Evaluation, load
from dass.video.two_stream.config import PRESETS, Config
from dass.video.two_stream.training import train

__all__ = ["PRESETS", "Classifier", "Config", "Evaluation", "load", "train"]
