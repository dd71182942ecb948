"""Arrays in HDF5 files and in MATLAB's .mat files, whose version 7.3 is HDF5."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.data.options import ReadOptions
from dass.data.readers.arrays import StoredArray, choose_array, reading_container
from dass.data.readers.number_tables import place_rows
from dass.data.readers.poses import read_poses


def load_matlab(path: Path, key: str | None) -> NDArray[Any]:
    import scipy.io

    if scipy.io.matlab.matfile_version(str(path))[0] == 2:
        # Version 7.3 is HDF5, with its axes in reverse order.
        return load_hdf5(path, key).T
    listed, fields = scipy.io.whosmat(path), dict[str, NDArray[Any]]()

    def add_fields(name: str, value: Any) -> None:
        if isinstance(value, dict):
            for field, inner in value.items():
                add_fields(f"{name}/{field}", inner)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
            fields[name] = value

    for name in (name for name, shape, kind in listed if kind == "struct" and shape == (1, 1)):
        add_fields(name, scipy.io.loadmat(path, variable_names=[name], simplify_cells=True)[name])
    shapes = {name: shape for name, shape, kind in listed if kind != "struct"}
    # A plain variable comes first, as the structs beside it usually hold only settings.
    if key is not None or not any(len(own) == 2 and min(own) > 1 for own in shapes.values()):
        shapes |= {name: array.shape for name, array in fields.items()}
    name = choose_array(path, shapes, key)
    if name in fields:
        return np.atleast_2d(fields[name])
    return np.asarray(scipy.io.loadmat(path, variable_names=[name])[name])


def read_hdf5(path: Path, options: ReadOptions) -> StoredArray:
    """Poses are a table with named columns. Any other file gives one array."""
    import h5py

    with reading_container(path):
        with h5py.File(path, "r") as file:
            table = read_poses(path, _datasets(file), options.key)
        if table is None:
            return StoredArray(load_hdf5(path, options.key))
    return place_rows(table, options)


def _datasets(file: Any) -> dict[str, Any]:
    import h5py

    found: dict[str, Any] = {}

    def visit(name: str, item: Any) -> None:
        # An external or virtual dataset would read files that the user did not name.
        if not isinstance(item, h5py.Dataset) or item.external or item.is_virtual:
            return
        if item.shape is not None and not re.search("^#refs#|(^|/)_i_table/", name):
            found[name] = item

    file.visititems(visit)
    return found


def load_hdf5(path: Path, key: str | None) -> NDArray[Any]:
    import h5py

    with h5py.File(path, "r") as file:
        arrays = {name: item for name, item in _datasets(file).items() if not item.dtype.names}
        shapes = {name: item.shape for name, item in arrays.items()}
        return np.asarray(arrays[choose_array(path, shapes, key)][()])
