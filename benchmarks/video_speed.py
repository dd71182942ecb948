"""Times extraction against its network alone, in turns, and writes that table of docs/video.md."""

import io
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks import docs
from dass.video import Extractor, Monitor, flow
from dass.video.decoding import open_video
from testing.films import sliding, write_film

_FRAMES, _ROUNDS = 96, 5


def row(extractor: Extractor, path: Path) -> list[str]:
    backbone, between, fields = extractor.backbone, flow.Flow.between, itertools.count()
    batches = list(backbone.prepare(frame.item() for frame in open_video(path).frames()))

    def counted(self, grey, later):
        if grey is not later:
            next(fields)
        return between(self, grey, later)

    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        with torch.inference_mode():
            for batch in batches:
                backbone.embed(batch)
        middle = time.perf_counter()
        with mock.patch.object(flow.Flow, "between", counted):
            extractor.write(open_video(path), io.BytesIO(), None, Monitor())
        rounds.append((middle - start, time.perf_counter() - middle))
    rates = [_FRAMES / statistics.median(own) for own in zip(*rounds, strict=True)]
    share = statistics.median(alone / whole for alone, whole in rounds)
    per_pair = next(fields) / _ROUNDS / (_FRAMES - 1)
    return [*(f"{rate:.1f}" for rate in rates), f"{share:.0%}", f"{per_pair:g}"]


if __name__ == "__main__":
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for motion, size in ((False, (240, 320)), (False, (1080, 1920)), (True, (1080, 1920))):
            pictures = sliding(_FRAMES, 3, 1, size=size)
            video = write_film(Path(folder, "a.mp4"), pictures, crf="30", preset="veryfast")
            title = f"{size[1]} × {size[0]}" + ", `--motion`" * motion
            rows.append([title, *row(Extractor(motion=motion, device="cpu"), video)])
    header = ["Video", "Network alone, frames/s", "Extraction", "Share", "Flow fields a pair"]
    print(*(table := docs.table(header, rows)), sep="\n")
    docs.fill("video.md", {"speed": table})
