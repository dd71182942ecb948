"""Semantic segmentation of images, which FedSeg was made for."""

from dass.federated.images.predicting import evaluate, predict_file
from dass.federated.images.run import ImageModel

__all__ = ["ImageModel", "evaluate", "predict_file"]
