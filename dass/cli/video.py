"""`dass extract` and `dass render`."""

from pathlib import Path
from typing import Annotated

import typer

import dass
from dass import video
from dass.cli.common import say
from dass.cli.flags import (
    DEVICE,
    LABELS,
    MOVED_WEIGHTS,
    OVERWRITE,
    TRACKS,
    Flags,
    argument,
    flag,
    take,
    with_flags,
)
from dass.cli.progress import working
from dass.data.video_files import find_videos
from dass.imports import require_extra

_VIDEOS_HELP = "Video files, or folders of them. A folder of numbered images is a video too."
_BACKBONE = {
    "backbone": flag(
        str,
        "A model's name on the Hugging Face hub or its folder, i3d, or two-stream. By default "
        "microsoft/xclip-base-patch32.",
    ),
    "weights": flag(list[Path], "For i3d, each stream's file. For two-stream, the run folder."),
    "motion": flag(bool, "Also run the hub's model on optical flow.", name="--motion"),
    "size": flag(int, "The side of the hub model's input, in pixels. By default its own."),
}


@with_flags(
    _BACKBONE | OVERWRITE | DEVICE,
    fps=flag(
        float,
        "Vectors per second, by default one a frame. For images, or a video that states no "
        "frame rate, it gives that rate.",
    ),
)
def extract(
    flags: Flags,
    videos: Annotated[list[Path], argument("VIDEOS", _VIDEOS_HELP)],
    out: Annotated[Path, typer.Option(help="The data set's folder. Files go in its features/.")],
) -> None:
    """Turn videos into features for `dass train`. Repeating it skips those that are done."""
    require_extra("video")
    # Check the paths before downloading a model.
    find_videos(videos)
    with working(flags):
        extractor = video.Extractor(**take(flags, [*_BACKBONE, "device"]))
        done = video.extract(videos, out, extractor, **flags)
    say(
        f"Videos extracted into {out / 'features'}: {len(done.written)}."
        + (f" There already: {len(done.kept)}." if done.kept else "")
        + (f" Failed: {len(done.failures)}." if done.failures else "")
    )
    if done.failures:
        raise typer.Exit(1)


@with_flags(
    MOVED_WEIGHTS | OVERWRITE | DEVICE | LABELS | TRACKS,
    truth=flag(Path, "True labels for a second timeline: a file, a folder or a data set."),
    fps=flag(float, "The frame rate of a folder of images, or of a video that states none."),
)
def render(
    flags: Flags,
    labels: Annotated[Path, argument("RUN_OR_LABELS", "A run, a label file, or a folder of them.")],
    source: Annotated[Path, argument("VIDEO")],
    out: Annotated[Path, typer.Option(help="The .mp4 file to write.")],
) -> None:
    """Write a video with its labels and a moving timeline."""
    device, weights = flags.pop("device", None), take(flags, MOVED_WEIGHTS)
    with working(flags) as monitor:
        shown: Path | video.VideoPredictor = labels
        if (labels / "run.json").exists():
            shown = video.VideoPredictor(dass.load(labels, device), monitor=monitor, **weights)
        video.render(shown, source, out, **flags)
    say(f"Wrote {out}.")
