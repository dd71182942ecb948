"""Files that hold arrays by name: NumPy's .npz, PyTorch's .pt, MATLAB's .mat and HDF5."""

import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.data import limits
from dass.errors import DassError

_USUAL_KEYS = ("features", "feature", "feats", "feat")
Shapes = dict[str, tuple[int, ...]]


def read_container(path: Path, key: str | None) -> NDArray[Any]:
    try:
        limits.check_unmapped_size((path.stat().st_size,), 1, path)
        with warnings.catch_warnings(action="ignore"):
            return READERS[path.suffix.lower()](path, key)
    except DassError:
        raise
    except FileNotFoundError as error:
        raise DassError(f"{path}: {error.strerror}") from error
    except Exception as error:
        # A damaged file can make each of these libraries raise nearly anything.
        raise DassError(f"{path}: not a complete {path.suffix} file of numbers") from error


def _choose(path: Path, shapes: Shapes, key: str | None) -> str:
    """The array named `key`, or the only table, or one with a usual name."""
    found = [name for name, shape in shapes.items() if len(shape) == 2 and min(shape) > 1]
    if key is not None and list(shapes) != [""]:
        found = [name for name in shapes if name == key.strip("/")]
    elif len(found) != 1:
        usual = [name for name in shapes if name.casefold() in _USUAL_KEYS]
        found = usual or found or list(shapes)
    if len(found) != 1:
        held = ", ".join(f"{name!r} {shape}" for name, shape in list(shapes.items())[:12])
        cause = f"has no array {key!r}" if key else "pass --key to say which array is the features"
        raise DassError(f"{path}: {cause}; it holds {held or 'none'}")
    limits.check_unmapped_size(shapes[found[0]], 4, path)
    return found[0]


def _read_npz(path: Path, key: str | None) -> NDArray[Any]:
    with zipfile.ZipFile(path) as archive:
        shapes: Shapes = {}
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(member) as file:
                is_first = np.lib.format.read_magic(file) == (1, 0)
                read = "read_array_header_1_0" if is_first else "read_array_header_2_0"
                shapes[member.removesuffix(".npy")] = getattr(np.lib.format, read)(file)[0]
        with archive.open(f"{_choose(path, shapes, key)}.npy") as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def _read_torch(path: Path, key: str | None) -> NDArray[Any]:
    import torch

    content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    items = content.items() if isinstance(content, dict) else [("", content)]
    tensors = {str(name): value for name, value in items if isinstance(value, torch.Tensor)}
    tensor = tensors[_choose(path, {name: tuple(t.shape) for name, t in tensors.items()}, key)]
    # NumPy has no bfloat16.
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def _read_matlab(path: Path, key: str | None) -> NDArray[Any]:
    import scipy.io

    if scipy.io.matlab.matfile_version(str(path))[0] == 2:
        # Version 7.3 is HDF5, with its axes in reverse order.
        return _read_hdf5(path, key).T
    name = _choose(path, {name: shape for name, shape, _ in scipy.io.whosmat(path)}, key)
    array: NDArray[Any] = scipy.io.loadmat(path, variable_names=[name])[name]
    return np.asarray(array)


def _read_hdf5(path: Path, key: str | None) -> NDArray[Any]:
    import h5py

    arrays: dict[str, Any] = {}
    shapes: Shapes = {}

    def visit(name: str, item: Any) -> None:
        # An external or a virtual array would read other files than the one that was named.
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
        return np.asarray(arrays[_choose(path, shapes, key)][()])


READERS: dict[str, Callable[[Path, str | None], NDArray[Any]]] = {
    ".npz": _read_npz,
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".mat": _read_matlab,
    ".h5": _read_hdf5,
    ".hdf5": _read_hdf5,
}
