"""SLEAP's and DeepLabCut's .h5 files, with the column names of their CSV files."""

import io
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.data import limits
from dass.data.readers.number_tables import NumberTable
from dass.data.readers.timeline import FrameColumn
from dass.errors import DassError

# The orders in which SLEAP may store the axes of tracks, coordinates, nodes and frames.
_SLEAP_ORDERS = ("tcnf", "fnct", "ftnc")


def read_poses(path: Path, datasets: dict[str, Any], key: str | None) -> NumberTable | None:
    """None for any other file, or if --key names another array."""
    key = key and key.strip("/")
    if {"tracks", "node_names"} <= datasets.keys() and key in (None, "tracks"):
        return _sleap(path, datasets)
    frames = {
        name.rpartition("/")[0]: item
        for name, item in datasets.items()
        if item.dtype.names == ("index", "values_block_0") or name.endswith("/block0_values")
    }
    wanted = [name for name in frames if key in (None, name)]
    if len(wanted) > 1:
        raise DassError(
            f"{path}: pass --key to say which table is the features: {', '.join(wanted)}"
        )
    return _pandas(path, wanted[0], frames[wanted[0]], datasets) if wanted else None


def _texts(values: Iterable[Any]) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values]


def _sleap(path: Path, datasets: dict[str, Any]) -> NumberTable:
    tracks, nodes = datasets["tracks"], _texts(datasets["node_names"][()])
    animals = _texts(datasets["track_names"][()]) if "track_names" in datasets else []
    limits.check_unmapped_size(tracks.shape, 8, path)
    sizes = {"c": 2, "n": len(nodes), "t": max(1, len(animals))}
    order = next(
        order
        for order in _SLEAP_ORDERS
        if all(
            sizes.get(axis, size) == size for axis, size in zip(order, tracks.shape, strict=True)
        )
    )

    def read(name: str, axes: str) -> NDArray[np.float32]:
        limits.check_unmapped_size(datasets[name].shape, 8, path)
        stored = "".join(axis for axis in order if axis in axes)
        return np.asarray(np.einsum(f"{stored}->{axes}", datasets[name][()]), np.float32)

    points, kinds = read("tracks", "ftnc"), ["x", "y"]
    if "point_scores" in datasets:
        points = np.concatenate([points, read("point_scores", "ftn")[..., None]], 3)
        kinds.append("score")
    values = points.reshape(*points.shape[:2], -1)
    names = [f"{node}.{kind}" for node in nodes for kind in kinds]
    if "instance_scores" in datasets:
        values = np.concatenate([read("instance_scores", "ft")[..., None], values], 2)
        names.insert(0, "instance.score")
    if len(animals) > 1:
        names = [f"{animal} {name}" for animal in animals for name in names]
    return NumberTable(path, names, values.reshape(len(values), -1), is_poses=True)


class _PlainValues(pickle.Unpickler):
    """Loads only lists, tuples, text and numbers, so it cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def _pandas(path: Path, group: str, item: Any, datasets: dict[str, Any]) -> NumberTable:
    """A DataFrame in either of pandas' formats. DeepLabCut writes them."""
    if item.dtype.names:
        limits.check_unmapped_size((*item.shape, *item.dtype["values_block_0"].shape), 8, path)
        values, index = item.fields("values_block_0")[()], item.fields("index")[()]
        pickled = item.attrs.get("values_block_0_kind")
        headings = [] if pickled is None else _PlainValues(io.BytesIO(bytes(pickled))).load()
    else:
        if f"{group}/block1_values" in datasets:
            raise DassError(f"{path}: its columns have several types; save them all as floats")
        limits.check_unmapped_size(item.shape, 8, path)
        values, index = item[()], np.asarray(datasets.get(f"{group}/axis1", []))
        levels = [
            np.array(_texts(datasets[name][()]))[datasets[name.replace("_level", "_label")][()]]
            for name in sorted(datasets)
            if name.startswith(f"{group}/block0_items_level")
        ]
        headings = list(zip(*levels, strict=True)) or _texts(datasets[f"{group}/block0_items"][()])
    # The first level is the scorer, whose name changes with each network.
    names = [" ".join(_texts(own[1:])) if isinstance(own, tuple) else str(own) for own in headings]
    has_names = len(names) == values.shape[1] and not all(name.isdigit() for name in names)
    names = names if has_names else [f"column {n + 1}" for n in range(values.shape[1])]
    is_pose = any(isinstance(own, tuple) for own in headings)
    table = NumberTable(path, names, values.astype(np.float32), has_names, is_pose)
    if index.dtype.kind in "iu" and len(index) == len(values) and index.any():
        # Another table's index may be a time in nanoseconds.
        table.counter = (
            FrameColumn("index", index.astype(np.float64), True, True) if is_pose else None
        )
    return table
