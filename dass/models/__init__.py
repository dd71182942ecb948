from dass.models.importing import import_state_dict
from dass.models.multi_stage import MultiStageTCN
from dass.models.output import Output
from dass.models.registry import MODELS, build, resolve_options
from dass.models.segmenter import Segmenter

__all__ = [
    "MODELS",
    "MultiStageTCN",
    "Output",
    "Segmenter",
    "build",
    "import_state_dict",
    "resolve_options",
]
