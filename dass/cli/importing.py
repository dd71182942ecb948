"""`dass import`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dass.cli import common
from dass.cli.common import say
from dass.cli.flags import FEATURES, flag, with_flags
from dass.settings import MODEL_FLAGS

_OPTION_HELP = (
    "What the weights do not show: first_stage and first_dilation for dass; dataset, num_soft_lbp "
    "and use_lbp for bcn; window for asformer. Repeatable."
)


@with_flags(
    {"options": flag(dict[str, Any], _OPTION_HELP, MODEL_FLAGS, "--option"), "fps": FEATURES["fps"]}
)
def import_checkpoint(
    flags: dict[str, Any],
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="A state dict that torch.save wrote.")
    ],
    mapping: Annotated[Path, typer.Option(help="The mapping.txt that it was trained with.")],
    out: common.RunOut,
    model: Annotated[
        str | None, typer.Option(help="Such as mstcn or asrf. By default what the keys show.")
    ] = None,
    post_processor: Annotated[
        Path | None, typer.Option(help="For bcn, the checkpoint of its resized barrier network.")
    ] = None,
    subsample: Annotated[
        int, typer.Option(help="N, if it was trained on every Nth frame. 2 for 50 Salads.")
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
        post_processor=post_processor,
        subsample=subsample,
        overwrite=overwrite,
        **flags,
    )
    say(
        f"Wrote {out}: {record.config.model}, {record.channels} channels, {len(record.classes)} "
        "classes."
    )
    if subsample == 1:
        say("If it was trained on every second frame, as for 50 Salads, import with --subsample 2.")
