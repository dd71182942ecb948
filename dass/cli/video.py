"""`dass extract` and `dass render`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dass import video
from dass.cli import common
from dass.cli.common import say
from dass.cli.flags import LABELS, with_flags
from dass.cli.progress import working
from dass.imports import require_extra


def extract(
    videos: Annotated[
        list[Path],
        typer.Argument(
            metavar="VIDEOS",
            help="Video files, or folders of them. A folder of numbered images is a video too.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The data set's folder. Files go in its features/.")],
    backbone: Annotated[
        str,
        typer.Option(
            help="A model's name on the Hugging Face hub, or its folder; i3d; two-stream."
        ),
    ] = "microsoft/xclip-base-patch32",
    weights: Annotated[
        list[Path] | None,
        typer.Option(help="For i3d, each stream's file. For two-stream, the run folder."),
    ] = None,
    motion: Annotated[
        bool, typer.Option("--motion", help="Also run the hub's model on optical flow.")
    ] = False,
    size: Annotated[
        int | None, typer.Option(help="The side of the hub model's input. By default its own.")
    ] = None,
    fps: Annotated[
        float | None,
        typer.Option(
            help="Feature vectors per second. By default one for each frame. For a folder of "
            "images, its frame rate."
        ),
    ] = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Turn videos into features for `dass train`. Repeating it skips those that are done."""
    from dass.data.video_files import find_videos

    require_extra("video")
    # Check the paths before downloading a model.
    find_videos(videos)
    with working(None, threads) as monitor:
        extractor = video.Extractor(
            backbone, weights=weights or (), motion=motion, size=size, device=device
        )
        done = video.extract(videos, out, extractor, fps=fps, overwrite=overwrite, monitor=monitor)
    say(
        f"Videos extracted into {out / 'features'}: {len(done.written)}."
        + (f" There already: {len(done.kept)}." if done.kept else "")
        + (f" Failed: {len(done.failures)}." if done.failures else "")
    )
    if done.failures:
        raise typer.Exit(1)


@with_flags(LABELS)
def render(
    flags: dict[str, Any],
    labels: Annotated[
        Path,
        typer.Argument(
            metavar="RUN_OR_LABELS",
            help="A run to predict with, or a file of labels or predicted segments.",
        ),
    ],
    source: Annotated[Path, typer.Argument(metavar="VIDEO")],
    out: Annotated[Path, typer.Option(help="The .mp4 file to write.")],
    truth: Annotated[
        Path | None, typer.Option(help="A file of labels for a second timeline.")
    ] = None,
    fps: Annotated[float | None, typer.Option(help="The rate of a folder of images.")] = None,
    weights: common.MovedWeights = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Write a video with its labels and a moving timeline."""
    from dass.training import load

    with working(None, threads) as monitor:
        shown: Path | video.VideoPredictor = labels
        if labels.is_dir():
            shown = video.VideoPredictor(
                load(labels, device), weights=weights or (), monitor=monitor
            )
        video.render(
            shown, source, out, truth=truth, fps=fps, overwrite=overwrite, monitor=monitor, **flags
        )
    say(f"Wrote {out}.")
