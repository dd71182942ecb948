"""Arrays in NumPy's and PyTorch's files, and how one is chosen from a file of several."""

import mmap
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dass.data import limits
from dass.data.options import ReadOptions
from dass.data.readers.timeline import Timeline
from dass.errors import DassError

_USUAL_KEYS = ("features", "feature", "feats", "feat")
Shapes = dict[str, tuple[int, ...]]
# Takes a file and --key, and returns one of the file's arrays.
Loader = Callable[[Path, str | None], NDArray[Any]]
# Maps the array afresh on each call, so that its pages are freed along with the last view of them.
Opener = Callable[[], NDArray[Any]]


class Column(NamedTuple):
    """A table's column of numbers."""

    name: str  # its heading, or "column 3"
    # The message for a cell that is not a number, or for a column without any value.
    fault: str | None = None
    # The message for its first missing value, which --fill-gaps can interpolate.
    gap: str | None = None
    # Why its values do not look like a measurement, if they do not.
    doubt: str | None = None
    is_tracked: bool = False  # whether it is from a pose tracker's file


class StoredArray(NamedTuple):
    """What a reader of feature files returns. Either axis may be time, unless it `has_names`."""

    values: NDArray[Any]
    opener: Opener | None = None  # for a file that can be memory-mapped
    # The rest is for tables.
    columns: list[Column] | None = None
    has_names: bool = False
    left_out: Sequence[str] = ()  # the columns of text, times and frame numbers
    timeline: Timeline | None = None
    # The rows as they come, if placing them left gaps. Labels may be given for just those.
    unplaced: "StoredArray | None" = None


def read_npy(path: Path, options: ReadOptions) -> StoredArray:
    with _mapping(path):
        first = np.lib.format.open_memmap(path, mode="c")
    form: Any = {"shape": first.shape, "dtype": first.dtype, "strides": first.strides}
    offset, size = first.offset, path.stat().st_size

    def opener() -> NDArray[Any]:
        # NumPy takes far longer to parse the header again than to read a short recording.
        with _mapping(path), path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        if len(memory) != size:
            raise DassError(f"{path}: has changed since it was first read; run the command again")
        return np.ndarray(buffer=memory, offset=offset, **form)

    return StoredArray(np.asarray(first), opener=opener)


@contextmanager
def _mapping(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DassError(f"{path}: {error.strerror}") from error
    except (ValueError, EOFError) as error:
        raise DassError(f"{path}: not a complete .npy file of numbers") from error


def choose_array(path: Path, shapes: Shapes, key: str | None) -> str:
    """Picks the array named `key`; without a key, the only 2-D one or one with a usual name."""
    found = [name for name, shape in shapes.items() if len(shape) == 2 and min(shape) > 1]
    if key is not None and list(shapes) != [""]:
        found = [name for name in shapes if key.strip("/") in (name, name.replace("/", "."))]
    elif len(found) != 1:
        usual = [name for name in shapes if name.casefold().rpartition("/")[2] in _USUAL_KEYS]
        found = usual or found or list(shapes)
    if len(found) != 1:
        held = ", ".join(f"{name!r} {shape}" for name, shape in list(shapes.items())[:12])
        cause = f"has no array {key!r}" if key else "pass --key to say which array is the features"
        raise DassError(f"{path}: {cause}; it holds {held or 'none'}")
    limits.check_unmapped_size(shapes[found[0]], 4, path)
    return found[0]


def load_npz(path: Path, key: str | None) -> NDArray[Any]:
    with zipfile.ZipFile(path) as archive:
        shapes: Shapes = {}
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(member) as file:
                is_version_1 = np.lib.format.read_magic(file) == (1, 0)
                read = "read_array_header_1_0" if is_version_1 else "read_array_header_2_0"
                shapes[member.removesuffix(".npy")] = getattr(np.lib.format, read)(file)[0]
        with archive.open(f"{choose_array(path, shapes, key)}.npy") as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def load_torch(path: Path, key: str | None) -> NDArray[Any]:
    import torch

    content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    items = content.items() if isinstance(content, dict) else [("", content)]
    tensors = {str(name): value for name, value in items if isinstance(value, torch.Tensor)}
    tensor = tensors[choose_array(path, {name: tuple(t.shape) for name, t in tensors.items()}, key)]
    # NumPy has no bfloat16.
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


@contextmanager
def reading_container(path: Path) -> Iterator[None]:
    """Checks the size of a file that is read whole, and reports any damage as a DassError."""
    try:
        limits.check_unmapped_size((path.stat().st_size,), 1, path)
        with warnings.catch_warnings(action="ignore"):
            yield
    except DassError:
        raise
    except FileNotFoundError as error:
        raise DassError(f"{path}: {error.strerror}") from error
    except Exception as error:
        # A damaged file can make each of these libraries raise nearly anything.
        raise DassError(f"{path}: not a complete {path.suffix} file of numbers") from error


def read_container(path: Path, key: str | None, load: Loader = load_npz) -> NDArray[Any]:
    """Reads one array of a file that may hold several."""
    with reading_container(path):
        return load(path, key)


def container_reader(load: Loader) -> Callable[[Path, ReadOptions], StoredArray]:
    return lambda path, options: StoredArray(read_container(path, options.key, load))
