"""What a run stores beside its weights, and the network that follows from it."""

from dataclasses import dataclass

from dass.data.origins import Extraction
from dass.moments.config import DETECTOR, Config, Source
from dass.moments.networks import Detector, Grounder
from dass.moments.text import Pinned, SentenceEncoder, WordEncoder
from dass.runs.folder import BaseRecord


@dataclass(frozen=True)
class Record(BaseRecord):
    TASK, LENGTH = "moments", "epochs"

    config: Config
    source: Source
    channels: int
    training_videos: dict[str, str]  # a digest of each video's features, by name
    training_spans: str  # a digest of all their sentences or actions
    classes: list[str]  # S-2D-TAN's classes
    vocabulary: list[str]  # the words that 2D-TAN's LSTM knows
    text_encoder: Pinned | None
    fps: float | None
    columns: list[str] | None
    extraction: Extraction | None


def build_network(record: Record, encoder: SentenceEncoder | None = None) -> Grounder | Detector:
    """Pass `encoder` if the record's sentence encoder is loaded already."""
    config, pinned = record.config, record.text_encoder
    if config.model == DETECTOR:
        return Detector(config, record.channels, len(record.classes))
    if pinned:
        text = encoder or SentenceEncoder(pinned.name, config.width, pinned)
        return Grounder(config, record.channels, text)
    return Grounder(config, record.channels, WordEncoder(config, record.vocabulary))
