import time
from pathlib import Path
from typing import Annotated, Any

import typer

from dass.cli import common, settings
from dass.cli.common import computing, results, say
from dass.errors import DassError
from dass.study.tables import for_terminal


@settings.with_flags(settings.TRAINING, settings.FEATURES, settings.LABELS, settings.FOLDS)
def study(
    flags: dict[str, Any],
    out: Annotated[Path, typer.Option(help="The study's folder. Runs that it has are resumed.")],
    data: common.DataOrConfig = None,
    models: Annotated[
        str | None,
        typer.Option(help=f"With commas between: {common.MODEL_NAMES}, or the file's variants."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many, counted up from --seed.")] = 3,
    splits: Annotated[str | None, typer.Option(help="With commas between. By default all.")] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes. By default one for each GPU or core.")
    ] = None,
    threads: Annotated[int, typer.Option(min=1, help="CPU threads of each run.")] = 1,
    streams: Annotated[
        int, typer.Option(min=1, help="Runs at a time in each process, to fill a GPU.")
    ] = 1,
    device: common.Device = None,
    graphs: common.Graphs = True,
    backend: common.Backend = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Train every run anew.")] = False,
) -> None:
    """Train every model on every split with several seeds, and write tables and a report."""
    from dass.cli.progress import TerminalStudyMonitor
    from dass.study import run_study
    from dass.training import TrainConfig

    stored, given = settings.from_file_and_flags(flags, data=data and str(data))
    variants = stored.pop("variants", {})
    names = _listed(models) if models else list(variants) or [stored.get("model", "dass")]
    configs = {
        name: TrainConfig(**settings.merged(stored, variants.get(name, {"model": name}), given))
        for name in names
    }
    if splits is not None and not all(part.isdecimal() for part in _listed(splits) or [""]):
        raise DassError(f"--splits takes numbers with commas between, not {splits!r}")
    numbers = None if splits is None else [int(part) for part in _listed(splits)]

    monitor, start = TerminalStudyMonitor(), time.perf_counter()
    try:
        with monitor.bars, computing(backend, None):
            summary = run_study(
                configs,
                out,
                seeds=seeds,
                splits=numbers,
                jobs=jobs,
                threads=threads,
                streams=streams,
                device=device,
                backend=backend,
                graphs=graphs,
                overwrite=overwrite,
                monitor=monitor,
            )
    except KeyboardInterrupt:
        say("Stopped. Repeat the command, without any --overwrite, to go on.")
        raise
    if summary.models:
        results.print(for_terminal(summary))
        say(f"Took {time.perf_counter() - start:.0f} s. The tables and report.html are in {out}")
    if summary.failures:
        raise DassError(
            f"{len(summary.failures)} of the runs failed; the first was {summary.failures[0]}"
        )


def _listed(text: str) -> list[str]:
    return text.replace(",", " ").split()
