"""Scores of predicted labels and spans against the true ones."""

from dass.metrics.scores import FRAME_TOLERANCE, PROTOCOLS, Scores, evaluate
from dass.metrics.segments import OVERLAPS, Segment, segments

__all__ = ["FRAME_TOLERANCE", "OVERLAPS", "PROTOCOLS", "Scores", "Segment", "evaluate", "segments"]
