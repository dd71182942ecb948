"""Finds action tubes in new videos with a trained run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from dass import training
from dass.progress import Monitor
from dass.runs.folder import RunFolder
from dass.tubes.boxes import Detections, Tube
from dass.tubes.detection import detect
from dass.tubes.labelling import label_tracks
from dass.tubes.network import Record, Yowo, build_network, labeller_folder
from dass.tubes.tracking import find_tracks, link
from dass.video.colours import Picture
from dass.video.decoding import read_pictures


@dataclass(frozen=True)
class Finder:
    """A trained run, as `load` returns it: the detector, and the model that labels its tracks."""

    network: Yowo
    record: Record
    # None if the detector found no tracks in the training videos.
    labeller: training.Predictor | None

    def tubes(
        self, video: Path | str, *, bank: bool = False, link_only: bool = False
    ) -> list[Tube]:
        """Finds the action tubes of a video.

        Args:
            video: A video file, or a folder of numbered images.
            bank: Use the long-term feature bank, which is faster and looks at later frames.
            link_only: Use YOWO's linking, whose tubes span the whole video.

        Returns:
            All tubes, best first.
        """
        return self.join(self.detect(read_pictures(Path(video)), bank), link_only)

    def detect(
        self, pictures: Iterable[Picture], bank: bool = False, monitor: Monitor | None = None
    ) -> list[Detections]:
        """Detects the boxes of each frame.

        Args:
            pictures: The frames in order, each as uint8 RGB of shape (height, width, 3).
            bank: Use the long-term feature bank.
            monitor: Advances by one for each frame.

        Returns:
            For each frame, its `boxes` (boxes, 4) in pixels, their `objectness` (boxes,) and their
            class `probabilities` (boxes, classes).
        """
        frames, monitor = [], monitor or Monitor()
        for found in detect(self.network, self.record.config, pictures, bank):
            frames.append(found)
            monitor.advanced(1)
        return frames

    def join(self, frames: Sequence[Detections], link_only: bool = False) -> list[Tube]:
        """Joins the boxes of consecutive frames into tubes.

        Args:
            frames: The result of `detect`.
            link_only: Use YOWO's linking instead of tracking and labelling.

        Returns:
            All tubes, best first.
        """
        if link_only:
            tubes = link(frames, self.record.classes)
        else:
            tubes = label_tracks(self.labeller, find_tracks(frames)) if self.labeller else []
        return sorted(tubes, key=lambda tube: -tube.score)

    @property
    def notes(self) -> list[str]:
        """A warning if the run has no labeller, or else an empty list."""
        nobody = "The detector found nobody in its training videos; train with more --steps."
        return [] if self.labeller else [nobody]


def load(run: Path | str, device: str | torch.device | None = None) -> Finder:
    """Opens a run folder that `train` wrote.

    Args:
        run: The run's folder.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.

    Returns:
        A `Finder`, whose `tubes` finds the actions in a new video.
    """
    folder = RunFolder(run, Record)
    has_labeller = folder.finished_results().get("training_tracks")
    network, record, _ = folder.load(build_network, device)
    labeller = training.load(labeller_folder(folder.path).path, device) if has_labeller else None
    return Finder(network, record, labeller)
