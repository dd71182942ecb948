"""What a run stores beside its weights, and the network that follows from it."""

from dataclasses import dataclass
from pathlib import Path

from dass.data.origins import Extraction
from dass.moments.config import DETECTOR, Config, Source
from dass.moments.networks import Detector, Grounder
from dass.moments.text import Pinned, SentenceEncoder, WordEncoder
from dass.training.task_folder import TaskFolder


@dataclass(frozen=True)
class Record:
    config: Config
    source: Source
    channels: int
    # Digests: of each video's features by name, and of all that was said about them.
    training_videos: dict[str, str]
    training_spans: str
    classes: list[str]  # the detector's
    vocabulary: list[str]  # the LSTM's
    text_encoder: Pinned | None
    fps: float | None
    columns: list[str] | None
    extraction: Extraction | None


def run_folder(path: Path | str) -> TaskFolder[Record]:
    return TaskFolder(path, "moments", Record)


def build_network(record: Record, encoder: SentenceEncoder | None = None) -> Grounder | Detector:
    """`encoder` is the record's, if that is loaded already."""
    config, pinned = record.config, record.text_encoder
    if config.model == DETECTOR:
        return Detector(config, record.channels, len(record.classes))
    if pinned:
        text = encoder or SentenceEncoder(pinned.name, config.width, pinned)
        return Grounder(config, record.channels, text)
    return Grounder(config, record.channels, WordEncoder(config, record.vocabulary))
