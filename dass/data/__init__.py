from dass.data.dataset import Split, Video, read_split
from dass.data.synthetic import write_synthetic_data

__all__ = ["Split", "Video", "read_split", "write_synthetic_data"]
