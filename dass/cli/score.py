"""`dass eval` and `dass score`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dass.cli import common
from dass.cli.common import computing, print_json, results
from dass.cli.federate import print_scores
from dass.cli.flags import FEATURES, LABELS, flags_of, with_flags
from dass.report.folders import score_folders
from dass.report.tables import scores_as_json, scores_table
from dass.report.timeline import check_picture, write_timeline
from dass.runs.config import TrainConfig


@with_flags(FEATURES, LABELS)
def evaluate(
    flags: dict[str, Any],
    run: common.Run,
    data: Annotated[Path | None, typer.Option(help="By default the run's data set.")] = None,
    split: Annotated[int | None, typer.Option(help="By default the run's split.")] = None,
    protocol: Annotated[
        str | None, typer.Option(help="mstcn or legacy. By default the run's protocol.")
    ] = None,
    as_json: common.AsJson = False,
    timeline: common.Timeline = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    backend: common.Backend = None,
    threads: common.Threads = None,
) -> None:
    """Score a run on a split's test videos."""
    from dass.runs.folder import is_image_run
    from dass.training import evaluate_run

    if is_image_run(run):
        from dass.federated import images

        with computing(backend, threads):
            scores = images.evaluate(images.ImageModel(run, device), data)
        if as_json:
            print_json(scores.as_json())
        else:
            print_scores(scores)
        return
    check_picture(timeline, overwrite)
    with computing(backend, threads):
        result = evaluate_run(
            run, data=data, split=split, protocol=protocol, device=device, **flags
        )
    if timeline:
        write_timeline(timeline, result.predictions, result.truths, result.title)
    if as_json:
        print_json(result.as_json())
    else:
        results.print(scores_table(result.scores, result.title, result.notes))


@with_flags({"background": LABELS["background"], "protocol": flags_of(TrainConfig)["protocol"]})
def score(
    flags: dict[str, Any],
    truth: Annotated[Path, typer.Argument(metavar="TRUTH_DIR", help="Label files.")],
    predictions: Annotated[
        Path, typer.Argument(metavar="PREDICTION_DIR", help="Files of the same names.")
    ],
    as_json: common.AsJson = False,
    timeline: common.Timeline = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Score prediction files, from any model, against true labels."""
    check_picture(timeline, overwrite)
    result = score_folders(truth, predictions, **flags)
    if timeline:
        write_timeline(timeline, result.predictions, result.truths, str(predictions))
    if as_json:
        print_json(scores_as_json(result.scores) | {"notes": result.notes})
    else:
        results.print(scores_table(result.scores, str(predictions), result.notes))
