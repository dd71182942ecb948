"""Scores of predicted labels and spans against the true ones."""

from dass.metrics.classes import TrackScores, evaluate_tracks
from dass.metrics.labelling import UNKNOWN, Labelling
from dass.metrics.scores import FRAME_TOLERANCE, PROTOCOLS, Scores, evaluate
from dass.metrics.segments import OVERLAPS, Segment, segments

__all__ = [
    "FRAME_TOLERANCE",
    "OVERLAPS",
    "PROTOCOLS",
    "UNKNOWN",
    "Labelling",
    "Scores",
    "Segment",
    "TrackScores",
    "evaluate",
    "evaluate_tracks",
    "segments",
]
