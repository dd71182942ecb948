"""A DASS model labels each track's frames, so that tubes start and end where the actions do."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from dass.data.dataset import Video
from dass.data.features import Features
from dass.data.options import CHANNELS_FIRST
from dass.metrics.segments import segments
from dass.runs.loop import run_epochs
from dass.runs.processes import ProcessGroup
from dass.runs.record import RunRecord, SegmentationFolder, resolve_config
from dass.training import Predictor, TrainConfig
from dass.training.planning import Videos
from dass.training.trainer import Trainer
from dass.tubes.boxes import Tube, box_iou
from dass.tubes.tracking import Track

# No class of a data set can have this name.
_NO_ACTION = ""
_OPTIONS = {
    "n_layers": 7,
    "n_features": 32,
    "first_dilation": 1,
    "input_dropout": 0.1,
    "priors": False,
}
_STEPS = 1500
# A track's frame takes a true box's action if their IoU is at least this.
_MIN_IOU = 0.3


def track_features(track: Track) -> Features:
    """The detector's probabilities and objectness, and the box's speed, shape and growth."""
    centres = (track.boxes[:, :2] + track.boxes[:, 2:]) / 2
    sides = (track.boxes[:, 2:] - track.boxes[:, :2]).clip(1)
    moves, growth = (np.diff(own, axis=0, prepend=own[:1]) for own in (centres, np.log(sides)))
    shape = np.log(sides[:, 0] / sides[:, 1])
    columns = [track.probabilities, track.objectness, np.abs(moves) / sides[:, 1:], shape, growth]
    array = np.column_stack(columns).T.astype(np.float32)
    return Features("a track", lambda: array, CHANNELS_FIRST, *array.shape)


def track_labels(track: Track, truths: Sequence[Tube], classes: list[str]) -> list[int]:
    """Each frame's action, or `len(classes)` for none."""
    labels, best = np.full(len(track.boxes), len(classes)), np.full(len(track.boxes), _MIN_IOU)
    for tube in truths:
        shared = np.arange(max(tube.start, track.start), min(tube.end, track.start + len(labels)))
        own = shared - track.start
        overlaps = box_iou(track.boxes[own], tube.boxes[shared - tube.start])
        labels[own[overlaps >= best[own]]] = classes.index(tube.label)
        best[own] = np.maximum(best[own], overlaps)
    return list(labels.tolist())


def train_labeller(
    examples: Sequence[tuple[Track, list[int]]],
    classes: list[str],
    seed: int,
    folder: SegmentationFolder,
    device: torch.device,
) -> None:
    """Trains the labeller as an ordinary segmentation run. It seeds torch's generators."""
    videos = [Video("a track", track_features(track), np.array(own)) for track, own in examples]
    epochs = -(-_STEPS // len(videos))
    config = resolve_config(
        TrainConfig("", options=_OPTIONS, epochs=epochs, seed=seed, adapt=False)
    )
    record = RunRecord(config, [*classes, _NO_ACTION], videos[0].stored.channels, {})
    trainer = Trainer(record, Videos(videos, [], []), ProcessGroup(device))
    trainer.prepare()
    folder.start(record, keep_checkpoint=False)
    run_epochs(trainer, folder)


def label_tracks(labeller: Predictor, tracks: Iterable[Track]) -> list[Tube]:
    """Cuts tracks into tubes of one action. A frame's score is probability times objectness."""
    tubes = []
    for track in tracks:
        probabilities = labeller.probabilities(track_features(track))
        for label, start, end in segments(probabilities.argmax(0).tolist()):
            if (name := labeller.classes[label]) != _NO_ACTION:
                scores = (probabilities[label] * track.objectness)[start:end]
                tubes.append(Tube(name, track.start + start, track.boxes[start:end], scores))
    return tubes
