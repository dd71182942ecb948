"""From video files to features, segments and labelled videos. It needs the extra `video`."""

from dass.errors import require_extra

require_extra("video", "av", "cv2", "PIL", "sklearn", "transformers")

from dass.progress import Monitor
from dass.video.extracting import extract
from dass.video.extractors import Extractor
from dass.video.predicting import VideoPredictor, VideoReader
from dass.video.rendering import render

__all__ = ["Extractor", "Monitor", "VideoPredictor", "VideoReader", "extract", "render"]
