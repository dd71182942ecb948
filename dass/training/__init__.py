"""Trains a segmentation model, and gathers the functions that use the run."""

from dass.inference.evaluation import Evaluation, evaluate_run
from dass.inference.exporting import export_run
from dass.inference.predictor import Predictor, load
from dass.progress import TrainingMonitor as Monitor
from dass.runs.config import TrainConfig, read_settings
from dass.runs.importing import import_run
from dass.training.run import train

__all__ = [
    "Evaluation",
    "Monitor",
    "Predictor",
    "TrainConfig",
    "evaluate_run",
    "export_run",
    "import_run",
    "load",
    "read_settings",
    "train",
]
