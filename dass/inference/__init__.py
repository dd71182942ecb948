"""Using a trained segmentation run: prediction, streaming, evaluation and export."""
