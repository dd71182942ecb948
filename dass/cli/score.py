import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dass.cli import common, settings
from dass.cli.common import computing, results
from dass.cli.federate import print_scores
from dass.report.folders import score_folders
from dass.report.scores import scores_as_json, scores_table
from dass.report.timeline import check_picture, write_timeline


@settings.with_flags(settings.FEATURES, settings.LABELS)
def evaluate(
    flags: dict[str, Any],
    run: common.Run,
    data: Annotated[Path | None, typer.Option(help="By default the run's data set.")] = None,
    split: Annotated[int | None, typer.Option(help="By default the run's split.")] = None,
    protocol: Annotated[str | None, typer.Option(help=common.PROTOCOL_HELP)] = None,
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
            print(json.dumps(scores.as_json(), indent=2))
        else:
            print_scores(scores)
        return
    check_picture(timeline, overwrite)
    with computing(backend, threads):
        result = evaluate_run(
            run,
            data=data,
            split=split,
            protocol=protocol,
            device=device,
            **flags,
        )
    if timeline:
        write_timeline(timeline, result.predictions, result.truths, result.title)
    if as_json:
        print(json.dumps(result.as_json(), indent=2))
    else:
        results.print(scores_table(result.scores, result.title, result.notes))


def score(
    truth: Annotated[Path, typer.Argument(metavar="TRUTH_DIR", help="Label files.")],
    predictions: Annotated[
        Path, typer.Argument(metavar="PREDICTION_DIR", help="Files of the same names.")
    ],
    background: common.Background = None,
    protocol: Annotated[str, typer.Option(help=common.PROTOCOL_HELP)] = "mstcn",
    as_json: common.AsJson = False,
    timeline: common.Timeline = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Score prediction files, from any model, against true labels."""
    check_picture(timeline, overwrite)
    result = score_folders(truth, predictions, background=background or None, protocol=protocol)
    if timeline:
        write_timeline(timeline, result.predictions, result.truths, str(predictions))
    if as_json:
        print(json.dumps(scores_as_json(result.scores) | {"notes": result.notes}, indent=2))
    else:
        results.print(scores_table(result.scores, str(predictions), result.notes))
