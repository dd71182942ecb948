"""Arrays in HDF5 files and in MATLAB's .mat files, whose version 7.3 is HDF5."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.data.readers.arrays import Shapes, choose_array


def load_matlab(path: Path, key: str | None) -> NDArray[Any]:
    import scipy.io

    if scipy.io.matlab.matfile_version(str(path))[0] == 2:
        # Version 7.3 is HDF5, with its axes in reverse order.
        return load_hdf5(path, key).T
    name = choose_array(path, {name: shape for name, shape, _ in scipy.io.whosmat(path)}, key)
    array: NDArray[Any] = scipy.io.loadmat(path, variable_names=[name])[name]
    return np.asarray(array)


def load_hdf5(path: Path, key: str | None) -> NDArray[Any]:
    import h5py

    arrays: dict[str, Any] = {}
    shapes: Shapes = {}

    def visit(name: str, item: Any) -> None:
        # An external or virtual dataset would read files that the user did not name.
        if not isinstance(item, h5py.Dataset) or item.external or item.is_virtual:
            return
        if name.startswith("#refs#") or "/_i_table/" in f"/{name}":
            return
        # DeepLabCut saves a pandas table, whose numbers are one field of each record.
        if item.dtype.names == ("index", "values_block_0"):
            name = name.removesuffix("/table")
            arrays[name] = item.fields("values_block_0")
            shapes[name] = (*item.shape, *item.dtype["values_block_0"].shape)
        elif item.dtype.names is None and item.shape is not None:
            arrays[name], shapes[name] = item, item.shape

    with h5py.File(path, "r") as file:
        file.visititems(visit)
        return np.asarray(arrays[choose_array(path, shapes, key)][()])
