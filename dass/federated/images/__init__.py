"""Semantic segmentation of images, which FedSeg was made for."""

from dass.federated.images.run import ImageModel, evaluate, predict_file

__all__ = ["ImageModel", "evaluate", "predict_file"]
