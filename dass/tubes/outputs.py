"""Writes tubes as JSON or CSV, where frames count from 1, and draws them on their video."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from dass.data.options import ReadOptions
from dass.errors import DassError
from dass.files import refuse_existing, write_atomically, write_json
from dass.progress import Monitor
from dass.report.colours import class_levels
from dass.report.tables import as_csv
from dass.tubes.boxes import Tube
from dass.tubes.finder import Finder
from dass.video.clock import Timed
from dass.video.colours import Picture
from dass.video.decoding import Frame, open_video
from dass.video.rendering import check_target, fit_for_drawing, lettering, write_video

MIN_TUBE_SCORE = 0.25
_Times = Sequence[tuple[float, float]]


def predict_file(
    finder: Finder,
    video: Path | str,
    out: Path | str,
    *,
    render: Path | str | None = None,
    least_score: float = MIN_TUBE_SCORE,
    bank: bool = False,
    link_only: bool = False,
    fps: float | None = None,
    overwrite: bool = False,
    monitor: Monitor | None = None,
) -> list[Tube]:
    """Finds the tubes of a video, and writes them to a file.

    Args:
        finder: The run, from `load`.
        video: A video file, or a folder of numbered images.
        out: The .json or .csv file to write. Its frames count from 1.
        render: An .mp4 file to write as well, with the boxes drawn on the video.
        least_score: Tubes with a lower score are left out.
        bank: Use the long-term feature bank.
        link_only: Use YOWO's linking, whose tubes span the whole video.
        fps: The frame rate of a folder of images, or of a video that states none.
        overwrite: Replace existing files.
        monitor: Receives progress.

    Returns:
        The tubes that were written, ordered by their first frame.
    """
    video, out, monitor = Path(video), Path(out), monitor or Monitor()
    if out.suffix.lower() not in (".json", ".csv"):
        raise DassError(f"{out}: the name must end in .json or .csv")
    if not 0 <= least_score <= 1:
        raise DassError(f"least_score must be from 0 to 1, not {least_score}")
    fps = ReadOptions(fps=fps).fps
    refuse_existing(out, overwrite, video)
    if render:
        check_target(Path(render), video, overwrite)
    source, times = open_video(video, fps), []

    def pictures() -> Iterator[Picture]:
        for read, start, end in source.frames():
            times.append((start, end))
            yield read()

    monitor.started(video.name, source.extent.frames)
    found = finder.join(finder.detect(pictures(), bank, monitor), link_only)
    tubes = sorted((t for t in found if t.score >= least_score), key=lambda tube: tube.start)
    if out.suffix.lower() == ".json":
        content = {"video": video.name, "frames": len(times)}
        write_json(out, content | {"tubes": [_as_json(tube, times) for tube in tubes]})
    else:
        write_atomically(out, _as_csv(tubes, times))
    if render:
        monitor.started(Path(render).name, len(times))
        drawn = _drawn(source.frames(), tubes, finder.record.classes)
        write_video(Path(render), drawn, source.extent.fps, monitor)
    return tubes


def _as_json(tube: Tube, times: _Times) -> dict[str, Any]:
    return {
        "class": tube.label,
        "score": round(tube.score, 4),
        "first_frame": tube.start + 1,
        "last_frame": tube.end,
        "start_seconds": times[tube.start][0],
        "end_seconds": times[tube.end - 1][1],
        "boxes": tube.boxes.round(1).tolist(),
    }


def _as_csv(tubes: Sequence[Tube], times: _Times) -> str:
    rows: list[list[object]] = [
        ["tube", "frame", "seconds", "class", "x1", "y1", "x2", "y2", "score"]
    ]
    for number, tube in enumerate(tubes, start=1):
        score = round(tube.score, 4)
        for frame, box in enumerate(tube.boxes.round(1).tolist(), start=tube.start):
            rows.append([number, frame + 1, times[frame][0], tube.label, *box, score])
    return as_csv(rows)


def _drawn(
    frames: Iterator[Frame], tubes: Sequence[Tube], classes: list[str]
) -> Iterator[Timed[Picture]]:
    colours, shown = class_levels(classes), defaultdict(list)
    for tube in tubes:
        caption = f"{tube.label[:60]} {tube.score:.2f}"
        for frame, box in enumerate(tube.boxes, start=tube.start):
            shown[frame].append((box, caption, colours[tube.label]))
    for number, (read, start, end) in enumerate(frames):
        image = Image.fromarray(fit_for_drawing(picture := read()))
        draw = ImageDraw.Draw(image)
        scale = np.tile(np.divide(image.size, picture.shape[1::-1]), 2)
        for box, caption, colour in shown.pop(number, []):
            x1, y1, x2, y2 = (box * scale).tolist()
            draw.rectangle((x1, y1, x2, y2), outline=colour, width=max(2, image.width // 240))
            text = lettering(caption, image.width / 32)
            left, top = (
                int(max(0, min(x1, image.width - text.width))),
                int(max(0, y1 - text.height)),
            )
            image.paste(colour, (left, top, left + text.width, top + text.height))
            image.paste("black" if sum(colour) > 390 else "white", (left, top), text)
        yield Timed(np.asarray(image), start, end)
