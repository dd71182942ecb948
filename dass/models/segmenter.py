from collections.abc import Sequence

import torch
from torch import Tensor, nn

import dass_kernels as dk
from dass.models.output import Output
from dass_kernels.ops.segmentation_loss import IGNORED_LABEL


class Segmenter(nn.Module):
    """What every model has. `model(x, lengths=None)` gives an `Output`."""

    # Whether a frame's result is independent of all later frames.
    causal = False

    def loss(self, output: Output, labels: Tensor) -> Tensor:
        """`labels` is (batch, frames); frames labelled −100 add no cross-entropy."""
        return dk.segmentation_loss(output.stages, labels, lengths=output.lengths)

    def fit_loss_weights(self, videos: Sequence[Tensor]) -> None:
        """Takes the training videos' labels, for losses that weight by frequency, and priors."""

    @torch.no_grad()
    def decode(self, output: Output) -> Tensor:
        """A class for each frame, after any post-processing; −100 in the padding."""
        videos, _, frames = output.logits.shape
        labels = output.logits.new_full((videos, frames), IGNORED_LABEL, dtype=torch.long)
        lengths = [frames] * videos if output.lengths is None else output.lengths.tolist()
        for video, length in enumerate(lengths):
            if length > 0:
                labels[video, :length] = self._decode_video(output.alone(video, length))
        return labels

    def _decode_video(self, output: Output) -> Tensor:
        return output.logits[0].argmax(0)
