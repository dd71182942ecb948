"""Clips in a folder per class. Their frames and flow wait on disk as JPEG, as in the paper."""

from pathlib import Path

from dass.data.video_files import videos_in
from dass.errors import DassError
from dass.video.decoding import ImageFolder, VideoFile, open_video
from dass.video.flow import with_flow
from dass.video.pipeline import with_short_side
from dass.video.store import Store, Stored
from dass.video.two_stream.config import Config
from dass.video.two_stream.stacking import Sample, stacked


def find_clips(root: Path) -> dict[str, list[Path]]:
    """By class."""
    if not root.is_dir():
        raise DassError(f"{root}: no such folder")
    folders = sorted(p for p in root.iterdir() if p.is_dir() and not p.name.startswith((".", "__")))
    if not folders:
        raise DassError(f"{root}: needs a folder of clips for each class")
    found = {folder.name: videos_in(folder) for folder in folders}
    for name, paths in found.items():
        if not paths:
            raise DassError(f"{root / name}: holds no clips; each folder in {root} is a class")
    return found


def open_clip(path: Path) -> VideoFile | ImageFolder:
    # Nothing here depends on times.
    return open_video(path, image_fps=1)


class Clip:
    def __init__(self, path: Path, config: Config, store: Store) -> None:
        self.config, self.store = config, store
        self.pictures: list[Stored] = []
        self.forward: list[Stored] = []
        self.backward: list[Stored] = []
        scaled = (with_short_side(f.item(), config.short_side) for f in open_clip(path).frames())
        for picture, forward, backward in with_flow(scaled, config.flow, config.bidirectional):
            self.pictures.append(store.put(picture))
            self.forward.append(store.put_field(forward))
            self.backward += [] if backward is None else [store.put_field(backward)]
        self.behind = config.length // 2 if config.bidirectional else 0
        self.ahead = config.length - self.behind

    @property
    def starts(self) -> range:
        """The frames that a whole stack fits around or, in too short a clip, the nearest one."""
        frames = len(self.pictures)
        first = min(self.behind, frames // 2)
        return range(first, max(first + 1, frames - self.ahead))

    def sample(self, frame: int) -> Sample:
        # Each end's field is zero, so it can stand for those past it.
        last = len(self.pictures) - 1
        forward = [self.forward[min(frame + k, last)] for k in range(self.ahead)]
        backward = [self.backward[max(frame - k, 0)] for k in range(self.behind)]
        fields = ([self.store.get_field(p) for p in places] for places in (forward, backward))
        stack = stacked(next(fields), next(fields), self.config)
        return Sample(self.store.get(self.pictures[frame]), stack)
