"""Who does what, where: action tubes with YOWO. It needs the extra `video`."""

from typing import TYPE_CHECKING

from dass.imports import lazy_exports

if TYPE_CHECKING:
    from dass.tubes.boxes import Tube
    from dass.tubes.config import Config, Source
    from dass.tubes.evaluation import Evaluation, evaluate_run
    from dass.tubes.finder import Finder, load
    from dass.tubes.outputs import predict_file
    from dass.tubes.training import train

__all__ = [
    "Config",
    "Evaluation",
    "Finder",
    "Source",
    "Tube",
    "evaluate_run",
    "load",
    "predict_file",
    "train",
]
__getattr__ = lazy_exports(__name__, extra="video")
