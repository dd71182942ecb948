from pathlib import Path
from typing import Annotated

import typer

from dass.cli import common
from dass.cli.common import computing, say


def predict(
    run: common.Run,
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A .npy file of features, or a folder of them.")
    ],
    out: Annotated[
        Path,
        typer.Option(
            help="A .txt file (a label per frame), .csv (segments) or .png (a timeline). "
            "For a folder of inputs, a folder for .txt files."
        ),
    ],
    file_format: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="mstcn writes the original MS-TCN's result files, which have no extension.",
        ),
    ] = None,
    layout: common.Layout = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    backend: common.Backend = None,
    threads: common.Threads = None,
) -> None:
    """Label each frame of new videos."""
    from dass.training import load
    from dass.training.prediction_files import predict_files

    with computing(backend, threads):
        predictor = load(run, device)
        written = predict_files(
            predictor, source, out, file_format=file_format, layout=layout, overwrite=overwrite
        )
    for note in predictor.notes:
        say(note, "yellow")
    say(f"Wrote {written[0]}." if len(written) == 1 else f"Wrote {len(written)} files to {out}.")
