"""From video files to features, segments and labelled videos. It needs the extra `video`."""

from typing import TYPE_CHECKING

from dass.imports import lazy_exports

if TYPE_CHECKING:
    from dass.progress import Monitor
    from dass.video.extracting import extract
    from dass.video.extractors import Extractor
    from dass.video.predicting import VideoPredictor, VideoReader
    from dass.video.rendering import render

__all__ = ["Extractor", "Monitor", "VideoPredictor", "VideoReader", "extract", "render"]
__getattr__ = lazy_exports(__name__, extra="video")
