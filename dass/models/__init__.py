from dass.models.importing import import_state_dict
from dass.models.multi_stage import MultiStageTCN
from dass.models.output import Output
from dass.models.recipes import MODELS, build, resolve_options

__all__ = ["MODELS", "MultiStageTCN", "Output", "build", "import_state_dict", "resolve_options"]
