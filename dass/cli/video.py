from pathlib import Path
from typing import Annotated, Any

import typer

from dass.cli import common, settings
from dass.cli.common import computing, say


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
            help="Vectors per second. By default one for each frame. For images, their rate."
        ),
    ] = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Turn videos into features for `dass train`. Repeat the command to go on."""
    from dass import video
    from dass.cli.task_progress import TerminalTaskMonitor
    from dass.data.video_files import find_videos

    # Before a model is downloaded for nothing.
    find_videos(videos)
    with computing(None, threads), TerminalTaskMonitor() as monitor:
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


@settings.with_flags(settings.LABELS)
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
    from dass import video
    from dass.cli.task_progress import TerminalTaskMonitor
    from dass.training import load

    with computing(None, threads), TerminalTaskMonitor() as monitor:
        shown: Path | video.VideoPredictor = labels
        if labels.is_dir():
            shown = video.VideoPredictor(
                load(labels, device), weights=weights or (), monitor=monitor
            )
        video.render(
            shown, source, out, truth=truth, fps=fps, overwrite=overwrite, monitor=monitor, **flags
        )
    say(f"Wrote {out}.")
