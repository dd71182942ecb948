"""One video's features, checked against those that a model was trained on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dass.data.features import Features, Scratch, open_features, wrap_features
from dass.data.options import ReadOptions
from dass.data.origins import Extraction

Source = NDArray[Any] | Tensor | Path | str | Features


def open_input(
    source: Source,
    options: ReadOptions,
    channels: int,
    columns: list[str] | None,
    extraction: Extraction | None,
    check_length: Callable[[int, str], None] = lambda frames, source: None,
) -> Features:
    """`check_length` may refuse a long video before its values are read."""
    if isinstance(source, Features):
        check_length(source.frames, source.source)
        return source
    scratch = Scratch()
    if isinstance(source, Path | str):
        file = open_features(Path(source), options, scratch)
        if extraction:
            extraction.check(file.origin, file.source)
    elif isinstance(source, Tensor):
        file = wrap_features(source.detach().float().cpu().numpy())
    else:
        file = wrap_features(np.asarray(source))
    features = file.for_width(channels, options.layout)
    check_length(features.frames, features.source)
    return file.checked(features, columns, options.fill_gaps, scratch)
