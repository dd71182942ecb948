"""Who does what, where: action tubes with YOWO. It needs the extra `video`."""

from dass.errors import require_extra

require_extra("video", "av", "cv2")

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
