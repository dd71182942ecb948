from dass.training.config import TrainConfig, read_settings
from dass.training.evaluation import Evaluation, evaluate_run
from dass.training.exporting import export_run
from dass.training.imported_runs import import_run
from dass.training.loop import Monitor, train
from dass.training.predictor import Predictor, load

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
