"""A causal model on a video that is still arriving."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dass.data.options import CHANNELS_FIRST, ReadOptions
from dass.errors import DassError
from dass.inference.inputs import Normalization
from dass.metrics.labelling import Labelling
from dass.runs.record import RunRecord
from dass_kernels import CausalStream


class Stream:
    """Labels one video as it arrives, on the CPU and in constant memory.

    Pieces of any size give the same results as the whole video would.
    """

    def __init__(
        self, stages: CausalStream, record: RunRecord, normalization: Normalization, layout: str
    ) -> None:
        self.classes, self.channels, self.frames = record.classes, record.input_channels, 0
        self._multi_label, self._poses, self._seen = record.config.multi_label, record.poses, None
        self._layout, self._step = ReadOptions(layout=layout).layout, record.subsample
        self._stages = stages
        self._scaling = [
            normalization[name].T.numpy() for name in ("mean", "deviation") if normalization
        ]
        self._last = np.zeros((1, len(self.classes)), np.float32)

    def push(self, features: NDArray[Any] | Tensor) -> list[Any]:
        """Takes the next frames, and returns a class name for each, or a multi-label run's tuple.

        Args:
            features: One frame as (channels,), or several as a 2-D array in the stream's layout.
                Bad features raise a DassError, and leave the stream as it was.
        """
        chances = self.push_probabilities(features)
        labels = (chances.T > 0.5).astype(np.int8) if self._multi_label else chances.argmax(0)
        return Labelling(self.classes, labels).names()

    def push_probabilities(self, features: NDArray[Any] | Tensor) -> NDArray[np.float32]:
        """As `push`, but returns probabilities as (classes, new frames)."""
        rows = self._rows(features)
        skipped = -self.frames % self._step
        x = rows[skipped :: self._step]
        x = (x - self._scaling[0]) / self._scaling[1] if self._scaling else x
        results = self._stages.push(torch.from_numpy(x)).numpy()
        if not np.isfinite(results).all():
            raise DassError("the model's output is not finite; are the values too large?")
        if self._step > 1:
            # A frame that is not run has the result of the last one that was.
            known = np.concatenate([self._last, results])
            results = known[(np.arange(len(rows)) - skipped) // self._step + 1]
            self._last = known[-1:].copy()
        self.frames += len(rows)
        return results.T

    def _rows(self, features: NDArray[Any] | Tensor) -> NDArray[np.float32]:
        if isinstance(features, Tensor):
            features = features.detach().float().cpu().numpy()
        array = np.asarray(features)
        rows = (
            array[None] if array.ndim == 1 else array.T if self._layout == CHANNELS_FIRST else array
        )
        if rows.ndim != 2 or rows.shape[1] != self.channels or rows.dtype.kind not in "fiub":
            raise DassError(
                f"features: expected {self.channels} channels of numbers, {self._layout}, not "
                f"{array.dtype} of shape {array.shape}"
            )
        rows = np.array(rows, np.float32, order="C")
        seen = self._seen
        if self._poses and len(rows):
            derived, seen = self._poses.continued(rows.T, seen)
            rows = np.ascontiguousarray(derived.T)
        elif self._poses:
            rows = np.empty((0, self._poses.channels), np.float32)
        if not np.isfinite(rows).all():
            frame = self.frames + int(np.isfinite(rows).all(1).argmin())
            raise DassError(f"features: frame {frame} holds NaN or infinity")
        self._seen = seen
        return rows
