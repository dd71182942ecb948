"""A trained run, ready for new videos."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from dass import training
from dass.progress import Monitor
from dass.runs.folder import RunFolder
from dass.tubes.boxes import Found, Tube
from dass.tubes.detection import detect
from dass.tubes.labelling import label_tracks
from dass.tubes.linking import link
from dass.tubes.network import Yowo
from dass.tubes.record import Record, build_network, labeller_folder
from dass.tubes.tracking import find_tracks
from dass.video.decoding import Picture, open_video


@dataclass(frozen=True)
class Finder:
    network: Yowo
    record: Record
    # None if the detector found nobody to follow in its own training videos.
    labeller: training.Predictor | None

    def tubes(
        self, video: Path | str, *, bank: bool = False, link_only: bool = False
    ) -> list[Tube]:
        """Best first. `link_only` gives YOWO's own, which span the whole video."""
        frames = open_video(Path(video), image_fps=1).frames()
        return self.join(self.detect((frame.item() for frame in frames), bank), link_only)

    def detect(
        self, pictures: Iterable[Picture], bank: bool = False, monitor: Monitor | None = None
    ) -> list[Found]:
        """Each picture's boxes. They are uint8 (height, width, RGB)."""
        frames, monitor = [], monitor or Monitor()
        for found in detect(self.network, self.record.config, pictures, bank):
            frames.append(found)
            monitor.advanced(1)
        return frames

    def join(self, frames: Sequence[Found], link_only: bool = False) -> list[Tube]:
        if link_only:
            tubes = link(frames, self.record.classes)
        else:
            tubes = label_tracks(self.labeller, find_tracks(frames)) if self.labeller else []
        return sorted(tubes, key=lambda tube: -tube.score)

    @property
    def notes(self) -> list[str]:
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
