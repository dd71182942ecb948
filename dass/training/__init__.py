from dass.inference.evaluation import Evaluation, evaluate_run
from dass.inference.exporting import export_run
from dass.inference.predictor import Predictor, load
from dass.runs.config import TrainConfig, read_settings
from dass.runs.importing import import_run
from dass.training.run import Monitor, train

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
