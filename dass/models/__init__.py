"""Segmentation networks. Each has one file, which ends with its `ModelSpec`."""

from typing import TYPE_CHECKING

from dass.imports import lazy_exports

if TYPE_CHECKING:
    from dass.models.importing import import_state_dict
    from dass.models.multi_stage import MultiStageTCN
    from dass.models.registry import MODELS, build, resolve_options
    from dass.models.segmenter import Output, Segmenter

__all__ = [
    "MODELS",
    "MultiStageTCN",
    "Output",
    "Segmenter",
    "build",
    "import_state_dict",
    "resolve_options",
]
__getattr__ = lazy_exports(__name__)
