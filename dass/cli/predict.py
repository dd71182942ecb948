"""`dass predict` and `dass export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dass.cli import common
from dass.cli.common import computing, say, say_notes
from dass.cli.flags import FEATURES, with_flags
from dass.cli.progress import working


@with_flags(FEATURES)
def predict(
    flags: dict[str, Any],
    run: common.Run,
    source: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="A video or a file of features, or a folder of them."),
    ],
    out: Annotated[
        Path,
        typer.Option(
            help="A file of segments (.csv, .json, ELAN's .eaf, WebVTT's .vtt), of a label per "
            "frame (.txt) or with a timeline (.png). For a folder of inputs, a folder."
        ),
    ],
    file_format: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="One of those endings, by default txt in a folder; or mstcn, for the original "
            "MS-TCN's result files.",
        ),
    ] = None,
    timeline: Annotated[
        Path | None, typer.Option(help="Also draw the segments in this .png file.")
    ] = None,
    weights: common.MovedWeights = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    backend: common.Backend = None,
    threads: common.Threads = None,
) -> None:
    """Find the named, timed segments of new videos."""
    from dass.data import features, video_files
    from dass.inference.files import predict_files
    from dass.runs.folder import is_image_run
    from dass.training import load

    if is_image_run(run):
        from dass.federated import images

        with computing(backend, threads):
            images.predict_file(model := images.ImageModel(run, device), source, out, overwrite)
        say_notes(model.notes)
        say(f"Wrote {out}.")
        return
    outputs: dict[str, Any] = {
        "file_format": file_format,
        "timeline": timeline,
        "overwrite": overwrite,
    }
    with computing(backend, threads):
        predictor = load(run, device)
        suffixes = (".npy",) if predictor.record.extraction else features.SUFFIXES
        if video_files.names_videos(source, suffixes):
            from dass.video import VideoPredictor

            with working(None, None) as monitor:
                reader = VideoPredictor(predictor, weights=weights or (), monitor=monitor)
                written, failures = reader.predict_files(
                    source, out, fps=flags.get("fps"), **outputs
                )
        else:
            written, failures = predict_files(predictor, source, out, **outputs, **flags), []
    say_notes(predictor.notes)
    say(f"Wrote {written[0]}." if len(written) == 1 else f"Wrote {len(written)} files to {out}.")
    if failures:
        raise typer.Exit(1)


def export(
    run: common.Run,
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    overwrite: common.Overwrite = False,
) -> None:
    """Write a run as ONNX, for videos of any length."""
    from dass.training import export_run

    say_notes(export_run(run, out, overwrite=overwrite))
    say(f"Wrote {out}, and checked it in ONNX Runtime.")
