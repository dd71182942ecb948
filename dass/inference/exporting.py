"""A run as an ONNX file, which needs nothing of this package."""

import copy
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dass.errors import DassError, one_line
from dass.files import refuse_existing, write_atomically
from dass.imports import require_extra
from dass.inference.predictor import Predictor, load

_TOLERANCE = 1e-3
# The share of labels that may differ, because rounding can tip a frame between two equal classes.
_TIES = 0.002


class _Exported(nn.Module):
    """From (1, channels, frames) to `Predictor.probabilities`, and `predict`'s class indices."""

    def __init__(self, predictor: Predictor, labels: bool) -> None:
        super().__init__()
        self.model, self.step = copy.deepcopy(predictor.model), predictor.record.subsample
        self.model.use_onnx_forms()
        self.mean, self.deviation = map(predictor.normalization.get, ("mean", "deviation"))
        self.labels, self.poses = labels, predictor.record.poses

    def forward(self, features: Tensor) -> list[Tensor]:
        frames, x = features.shape[2], features
        if self.poses:
            x = self.poses.derive(x[0], torch)[0][None]
        if self.step > 1:
            x = x.index_select(2, torch.arange(0, frames, self.step))
        if self.mean is not None and self.deviation is not None:
            x = (x - self.mean) / self.deviation
        output = self.model(x)
        results = [self.model.probabilities(output.logits)]
        results += [self.model.decode(output)] if self.labels else []
        if self.step > 1:
            return [own.index_select(-1, torch.arange(frames) // self.step) for own in results]
        return results


def export_run(
    run: Path | str, out: Path | str, *, labels: bool = True, overwrite: bool = False
) -> list[str]:
    """Writes a run as ONNX, after checking its results in ONNX Runtime. Needs the extra `export`.

    Args:
        run: The run's folder.
        out: The .onnx file to write. It maps `features` (1, channels, frames) to `probabilities`
            (1, classes, frames) and `labels` (1, frames), for any number of frames. A multi-label
            run's `labels` are 0 and 1, in the shape of its probabilities.
        labels: Whether the file has the output `labels`, which holds `predict`'s class indices.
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
    record = predictor.record
    try:
        document = convert(predictor, labels=labels)
    except torch.onnx.OnnxExporterError as error:
        remedy = "; if its decoding is the cause, pass --no-labels" if labels else ""
        cause = one_line(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise DassError(
            f"{run}: torch cannot export {record.config.model}: {cause}{remedy}"
        ) from error
    details = {"classes": record.classes, "columns": record.columns, "fps": record.config.fps}
    for key, value in details.items():
        document.metadata_props.add(key=key, value=json.dumps(value))
    content = document.SerializeToString()
    _check(content, predictor, out)
    write_atomically(out, content)
    note = "The file has no labels. Its likeliest classes lack any post-processing of dass predict."
    return predictor.notes + ([] if labels else [note])


def convert(predictor: Predictor, *, labels: bool = True) -> Any:
    """The predictor as a `ModelProto` that has only standard operators."""
    import onnx.inliner

    from dass.models.onnx_forms import FUNCTIONS, OPSET

    example = torch.zeros(1, predictor.record.input_channels, 1021 * predictor.record.subsample)
    # They log each optional package that is missing, and each constant that is not folded.
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            _Exported(predictor, labels).eval(),
            (example,),
            input_names=["features"],
            output_names=["probabilities", "labels"][: 1 + labels],
            dynamic_shapes=({2: "frames"},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    document = program.model_proto
    # The exporter notes each op's source line, with the paths of this computer.
    for node in document.graph.node:
        del node.metadata_props[:]
    document.functions.extend(FUNCTIONS)
    document = onnx.inliner.inline_local_functions(document)
    del document.opset_import[:]
    document.opset_import.add(domain="", version=OPSET)
    return document


def _check(content: bytes, predictor: Predictor, out: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    scaling = {name: tensor.numpy() for name, tensor in predictor.normalization.items()}
    record, random = predictor.record, np.random.default_rng(0)
    for frames in (37, 1500):
        # Noise on steps, so that there are segments to decode.
        x, steps = random.standard_normal((2, record.input_channels, frames), np.float32)
        x = (0.6 * x + 0.8 * steps[:, np.arange(frames) // 25]).repeat(record.subsample, 1)
        x = x[:, 1:]
        if poses := record.poses:
            # Standardisation is of what is derived. Likelihoods fall on both sides of the cut-off.
            x[poses.points] *= 10
        else:
            x = x * scaling.get("deviation", 1) + scaling.get("mean", 0)
        opened = predictor.open(x, layout="channels-first")
        actual, *labels = session.run(None, {"features": x[None]})
        error = np.abs(actual[0] - predictor.probabilities(opened)).max()
        if not error <= _TOLERANCE:
            raise DassError(
                f"{out}: not written, because a probability from ONNX Runtime is off by {error:.2g}"
            )
        for own in labels:
            wrong = np.mean(predictor.decode(opened).values != own[0].T)
            if wrong > _TIES:
                raise DassError(
                    f"{out}: not written, because {wrong:.1%} of the labels from ONNX Runtime "
                    "differ from those of dass predict; --no-labels writes only the probabilities"
                )
