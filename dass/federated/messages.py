"""The messages between the server and a site, and the checks of those that arrive."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from torch import Tensor

from dass.data.features import column_order
from dass.errors import DassError, one_line
from dass.federated.config import Config, Plan
from dass.federated.site_data import FeatureSchema
from dass.inference.inputs import ChannelStats

GREETING, ROUND, FAREWELL = "query.greeting", "train", "query.farewell"
# Flower's FedAvg weights each update by this metric.
EXAMPLES = "num-examples"

_VALUES = "values"
_SHAPES = pydantic.TypeAdapter(dict[str, dict[str, list[int]]])

T = TypeVar("T")
_Count = Annotated[int, pydantic.Field(ge=0, lt=2**53)]


@dataclass(frozen=True)
class Greeting:
    config: Config
    classes: list[str]


@dataclass(frozen=True)
class Introduction:
    name: Annotated[str, pydantic.Field(max_length=100)]
    labelled: list[str]
    form: FeatureSchema  # field names are part of the protocol
    examples: _Count
    frames: _Count  # 0 unless the message carries channel statistics


@dataclass(frozen=True)
class Assignment:
    plan: Plan
    number: int
    name: str


@dataclass(frozen=True)
class Update:
    classes: list[str]


@dataclass(frozen=True)
class Farewell:
    refusal: str | None


def pack(note: object, metrics: Any = None, **arrays: Mapping[str, Tensor]) -> RecordDict:
    """Packs one of the dataclasses above, with optional metrics and named groups of tensors.

    Each group is flattened into one array, because Flower makes two requests for every array.
    """
    shapes = {group: {k: list(t.shape) for k, t in own.items()} for group, own in arrays.items()}
    text = pydantic.TypeAdapter(type(note)).dump_json(note).decode()
    content = RecordDict({"note": ConfigRecord({"json": text, "shapes": json.dumps(shapes)})})
    for group, tensors in arrays.items():
        parts = [tensor.flatten() for tensor in tensors.values()] or [torch.zeros(0)]
        content[group] = ArrayRecord({_VALUES: Array(torch.cat(parts).numpy(force=True))})
    if metrics:
        content["metrics"] = MetricRecord(metrics)
    return content


def note_of(message: Message, kind: type[T]) -> T:
    try:
        text = str(message.content.config_records["note"]["json"])
        return pydantic.TypeAdapter(kind).validate_json(text)
    except (KeyError, ValueError) as error:
        raise DassError(
            f"its message cannot be read ({one_line(error)}); "
            "install the same release of dass on both ends"
        ) from error


def tensors_of(message: Message, group: str) -> dict[str, Tensor]:
    try:
        text = str(message.content.config_records["note"]["shapes"])
        return unflattened(message.content.array_records[group], _SHAPES.validate_json(text)[group])
    except (KeyError, ValueError, TypeError, RuntimeError, EOFError, MemoryError) as error:
        raise DassError(f"its {group} cannot be read: {one_line(error)}") from error


def unflattened(record: ArrayRecord, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    values = torch.from_numpy(record[_VALUES].numpy())
    if len(record) != 1 or values.dim() != 1:
        raise ValueError("they are not one flat array")
    parts = values.split([math.prod(shape) for shape in shapes.values()]) if shapes else ()
    return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def channel_stats_of(message: Message, site: Introduction, schema: FeatureSchema) -> ChannelStats:
    """Reads a site's channel means and variances, in the column order of `schema`."""
    tensors = tensors_of(message, "moments")
    column = torch.zeros(schema.channels, 1, dtype=torch.float64)
    check_tensors(tensors, {"mean": column, "variance": column})
    if not site.frames or (tensors["variance"] < 0).any():
        raise DassError("its channel statistics have a negative variance, or cover no frames")
    order = column_order(site.form.columns, schema.columns, "its data") or slice(None)
    return ChannelStats(site.frames, *(np.asarray(values)[order] for values in tensors.values()))


def check_update(message: Message, plan: Plan, model: Mapping[str, Tensor], examples: int) -> None:
    """Raises a DassError that names the fault if a site's update does not fit the model."""
    if note_of(message, Update).classes != plan.classes:
        raise DassError("it was trained on other classes")
    if set(message.content) != {"note", "weights", "metrics"}:
        raise DassError("it must hold weights and metrics, and nothing else")
    check_tensors(tensors_of(message, "weights"), model)
    metrics = dict(message.content.metric_records.get("metrics") or {})
    if set(metrics) != {EXAMPLES, "loss", "seconds"} or metrics[EXAMPLES] != examples:
        raise DassError(f"it lacks a metric, or does not count the site's {examples} examples")
    for name, value in metrics.items():
        if isinstance(value, list) or not math.isfinite(value):
            raise DassError(f"its {name} is {str(value)[:20]}")


def check_tensors(tensors: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> None:
    for own, wanted in itertools.zip_longest(tensors, like, fillvalue="nothing"):
        if own != wanted:
            raise DassError(f"it has the tensor {own[:80]!r} where the model has {wanted!r}")
    for name, tensor in tensors.items():
        if (tensor.shape, tensor.dtype) != (like[name].shape, like[name].dtype):
            own, wanted = (f"{tuple(t.shape)} of {t.dtype}" for t in (tensor, like[name]))
            raise DassError(f"{name} has shape {own}, not {wanted}")
        if not tensor.isfinite().all():
            raise DassError(f"{name} holds NaN or infinity")
