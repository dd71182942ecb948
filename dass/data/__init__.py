"""Reads and checks data sets: features, labels, classes and splits."""

from dass.data.checking import check
from dass.data.dataset import DataSet, Split, Video, read_split
from dass.data.options import ReadOptions
from dass.data.synthetic import write_synthetic_data

__all__ = [
    "DataSet",
    "ReadOptions",
    "Split",
    "Video",
    "check",
    "read_split",
    "write_synthetic_data",
]
