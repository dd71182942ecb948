from pathlib import Path
from typing import Annotated

import typer

from dass.cli import common
from dass.cli.common import parse_options, say


def import_checkpoint(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="A state dict that torch.save wrote.")
    ],
    mapping: Annotated[Path, typer.Option(help="The mapping.txt that it was trained with.")],
    out: common.RunOut,
    model: Annotated[
        str | None, typer.Option(help="Such as mstcn or asrf. By default what the keys show.")
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="What weights cannot tell: first_stage and first_dilation for dass, dataset, "
            "num_soft_lbp and use_lbp for bcn, window for asformer. Repeatable.",
        ),
    ] = None,
    post_processor: Annotated[
        Path | None, typer.Option(help="For bcn, the checkpoint of its resized barrier network.")
    ] = None,
    fps: common.Fps = None,
    subsample: Annotated[
        int, typer.Option(help="It was trained on every Nth frame: 2 for 50 Salads, as published.")
    ] = 1,
    overwrite: common.Overwrite = False,
) -> None:
    """Make a run from a checkpoint of the original MS-TCN, ASFormer, ASRF or another peer."""
    from dass.training import import_run

    record = import_run(
        checkpoint,
        mapping,
        out,
        model=model,
        options=parse_options(option),
        post_processor=post_processor,
        fps=fps,
        subsample=subsample,
        overwrite=overwrite,
    )
    say(
        f"Wrote {out}: {record.config.model}, {record.channels} channels, {len(record.classes)} "
        "classes."
    )
    if subsample == 1:
        say("If it was trained on every second frame, as for 50 Salads, import with --subsample 2.")
