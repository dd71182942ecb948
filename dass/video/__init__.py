"""From video files to features, segments and labelled videos. It needs the extra `video`."""

from importlib.util import find_spec

from dass.errors import MissingExtraError

if missing := [n for n in ("av", "cv2", "PIL", "sklearn", "transformers") if find_spec(n) is None]:
    raise MissingExtraError(
        f"video needs an extra that is not installed (no module {missing[0]}); in the package's "
        'folder, run: pip install ".[video]"'
    )

from dass.monitor import Monitor
from dass.video.extracting import extract
from dass.video.extractors import Extractor
from dass.video.predicting import VideoPredictor, VideoReader
from dass.video.rendering import render

__all__ = ["Extractor", "Monitor", "VideoPredictor", "VideoReader", "extract", "render"]
