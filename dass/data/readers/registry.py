"""The reader for each file ending. To add a format, write its reader and list it here."""

from collections.abc import Callable
from pathlib import Path

from dass.data.annotations import Annotation
from dass.data.options import ReadOptions
from dass.data.readers import arrays, hdf5
from dass.data.readers.arrays import StoredArray, container_reader
from dass.data.readers.elan import read_elan
from dass.data.readers.feature_tables import read_feature_table
from dass.data.readers.json_labels import read_json_labels
from dass.data.readers.label_tables import read_label_table, read_text_labels
from dass.data.readers.timed_text import read_textgrid, read_webvtt
from dass.errors import DassError
from dass.files import TABLE_SUFFIXES

# The message for a missing file names the first ending of its table.
FEATURE_READERS: dict[str, Callable[[Path, ReadOptions], StoredArray]] = {
    ".npy": arrays.read_npy,
    ".npz": container_reader(arrays.load_npz),
    **dict.fromkeys((".pt", ".pth"), container_reader(arrays.load_torch)),
    ".mat": container_reader(hdf5.load_matlab),
    **dict.fromkeys((".h5", ".hdf5"), hdf5.read_hdf5),
    **dict.fromkeys((*TABLE_SUFFIXES, ".txt"), read_feature_table),
}
LABEL_READERS: dict[str, Callable[[Path, ReadOptions], dict[str, Annotation]]] = {
    **dict.fromkeys((".txt", *TABLE_SUFFIXES), read_text_labels),
    ".eaf": read_elan,
    ".textgrid": read_textgrid,
    ".vtt": read_webvtt,
    **dict.fromkeys((".json", ".boris"), read_json_labels),
}


def read_features(path: Path, options: ReadOptions) -> StoredArray:
    if (read := FEATURE_READERS.get(path.suffix.lower())) is None:
        endings = ", ".join(FEATURE_READERS)
        raise DassError(f"{path}: features must be a file that ends in {endings}")
    try:
        return read(path, options)
    except MemoryError as error:
        raise DassError(
            f"{path}: does not fit in memory; save it as .npy, which is read from disk as needed"
        ) from error


def read_annotations(path: Path, options: ReadOptions) -> dict[str, Annotation]:
    """Returns labels by video name, or under "" if the file names no video.

    A file with an unknown ending is read as text.
    """
    found = LABEL_READERS.get(path.suffix.lower(), read_text_labels)(path, options)
    return {name: annotation.at_own_rate(options) for name, annotation in found.items()}


def read_shared_annotations(
    path: Path, options: ReadOptions, is_video: Callable[[str], bool]
) -> dict[str, Annotation]:
    """Returns labels by video name, or nothing if the file is not one that names its videos."""
    found = None
    if path.suffix.lower() in TABLE_SUFFIXES:
        found = read_label_table(path, options, is_video)
    elif LABEL_READERS.get(path.suffix.lower()) is read_json_labels:
        found = read_json_labels(path, options)
    if not found or list(found) == [""]:
        return {}
    return {name: annotation.at_own_rate(options) for name, annotation in found.items()}
