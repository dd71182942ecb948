"""A run as an ONNX file, which needs nothing of this package."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dass.errors import DassError
from dass.files import refuse_existing, write_atomically
from dass.imports import require_extra
from dass.inference.predictor import Predictor, load

_TOLERANCE = 1e-3


class _Exported(nn.Module):
    """`Predictor.probabilities`, from (1, channels, frames) to (1, classes, frames)."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model, self.step = predictor.model, predictor.record.config.subsample
        self.mean, self.deviation = map(predictor.normalization.get, ("mean", "deviation"))

    def forward(self, features: Tensor) -> Tensor:
        frames, x = features.shape[2], features
        if self.step > 1:
            x = x.index_select(2, torch.arange(0, frames, self.step))
        if self.mean is not None and self.deviation is not None:
            x = (x - self.mean) / self.deviation
        probabilities: Tensor = self.model(x).logits.softmax(1)
        if self.step > 1:
            return probabilities.index_select(2, torch.arange(frames) // self.step)
        return probabilities


def export_run(run: Path | str, out: Path | str, *, overwrite: bool = False) -> list[str]:
    """Writes a run as ONNX, after checking its results in ONNX Runtime. Needs the extra `export`.

    Args:
        run: The run's folder.
        out: The .onnx file to write. It maps `features` (1, channels, frames) to `probabilities`
            (1, classes, frames), for any number of frames.
        overwrite: Whether to replace `out` if it exists.

    Returns:
        Notes that the file's user should read.
    """
    require_extra("export")
    out = Path(out)
    if out.suffix.lower() != ".onnx":
        raise DassError(f"{out}: the name must end in .onnx")
    refuse_existing(out, overwrite)
    predictor = load(run, "cpu")
    record, model = predictor.record, predictor.model
    document = convert(predictor)
    details = {"classes": record.classes, "columns": record.columns, "fps": record.config.fps}
    for key, value in details.items():
        document.metadata_props.add(key=key, value=json.dumps(value))
    # The exporter notes each op's source line, with the paths of this computer.
    for node in document.graph.node:
        del node.metadata_props[:]
    content = document.SerializeToString()
    _check(content, predictor, out)
    write_atomically(out, content)
    if model.post_processes:
        note = (
            f"The file gives {record.config.model}'s probabilities before post-processing, so its "
            "likeliest classes differ from those of dass predict."
        )
        return [*predictor.notes, note]
    return predictor.notes


def convert(predictor: Predictor) -> Any:
    example = torch.zeros(1, predictor.record.channels, 1021 * predictor.record.config.subsample)
    # It logs each optional package that is missing, such as torchvision.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            _Exported(predictor).eval(),
            (example,),
            input_names=["features"],
            output_names=["probabilities"],
            dynamic_shapes=({2: "frames"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def _check(content: bytes, predictor: Predictor, out: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    scaling = {name: tensor.numpy() for name, tensor in predictor.normalization.items()}
    for frames in (37, 1500):
        shape = (predictor.record.channels, frames * predictor.record.config.subsample - 1)
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        x = x * scaling.get("deviation", 1) + scaling.get("mean", 0)
        (actual,) = session.run(None, {"features": x[None]})
        error = np.abs(actual[0] - predictor.probabilities(x, layout="channels-first")).max()
        if not error <= _TOLERANCE:
            raise DassError(
                f"{out}: not written, because a probability from ONNX Runtime is off by {error:.2g}"
            )
