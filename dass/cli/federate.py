from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dass.cli import common, settings
from dass.cli.common import computing, results, say
from dass.report.scores import figures_table, scores_table

if TYPE_CHECKING:
    from dass.federated import Config
    from dass.federated.rounds import Scored

app = typer.Typer(help="Train across sites that keep their data (FedSeg).", no_args_is_help=True)


def _flag(kind: type, text: str) -> Any:
    return Annotated[kind | None, typer.Option(help=text, rich_help_panel="Training")]


_ROUNDS = {
    "method": _flag(str, "fedavg; backce, the default; or fedseg, which adds the contrast."),
    "rounds": _flag(int, "By default 100."),
    "local_epochs": _flag(int, "A site's passes over its data in a round. By default 1."),
    "sites_per_round": _flag(int, "Drawn at random. By default all."),
    "contrast_weight": _flag(float, "Of the contrast against BackCE. By default 0.1."),
    "server_momentum": _flag(float, "Share of a round's move that is made again. By default 0.7."),
    "model": _flag(
        str, "dass (the default), dass-source, mstcn, mstcn2, asformer; unet for images."
    ),
    **{name: settings.TRAINING[name] for name in ("option", "learning_rate", "subsample", "seed")},
    "batch_size": _flag(int, "By default 1 video, or 8 images."),
}
_Split = Annotated[int, typer.Option(help="Which train and test lists to use.")]


@app.command()
@settings.with_flags(_ROUNDS, settings.FEATURES, settings.LABELS, settings.FOLDS)
def simulate(
    flags: dict[str, Any],
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A fully labelled data set, of videos or images.")
    ],
    out: common.RunOut,
    sites: Annotated[int, typer.Option(help="Each gets a share of examples and classes.")] = 4,
    classes_per_site: Annotated[
        int | None, typer.Option(help="By default each class is labelled at one site.")
    ] = None,
    alone: Annotated[
        int | None, typer.Option(help="Train only this site, counted from 1, as a baseline.")
    ] = None,
    split: _Split = 1,
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Split a data set by class among sites, and federate them on this machine."""
    from dass import federated
    from dass.cli.task_progress import TerminalTaskMonitor

    config = _take_config(flags)
    with computing(None, threads), TerminalTaskMonitor() as monitor:
        scored = federated.simulate(
            data,
            out,
            config,
            sites=sites,
            classes_per_site=classes_per_site,
            alone=alone,
            split=split,
            resume=resume,
            overwrite=overwrite,
            device=device,
            monitor=monitor,
            **flags,
        )
    print_scores(scored)


@app.command()
@settings.with_flags(_ROUNDS, settings.FEATURES, settings.LABELS)
def serve(
    flags: dict[str, Any],
    source: Annotated[
        Path,
        typer.Argument(
            metavar="CLASSES",
            help="A mapping.txt with every site's classes, or a data set that has one, and test "
            "data to score on.",
        ),
    ],
    out: common.RunOut,
    sites: Annotated[int, typer.Option(help="How many to wait for before the first round.")],
    host: Annotated[
        str, typer.Option(help="Any but loopback needs a certificate and the sites' keys.")
    ] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(help="By default 8642.")] = None,
    certificate: Annotated[Path | None, typer.Option(help="The server's, for TLS.")] = None,
    certificate_key: Annotated[Path | None, typer.Option(help="Its private key.")] = None,
    site_keys: Annotated[
        Path | None, typer.Option(help="A folder with NAME.pub for each site that may join.")
    ] = None,
    round_seconds: Annotated[
        float, typer.Option(help="A site that takes longer misses the round.")
    ] = 3600,
    split: _Split = 1,
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Wait for sites, average their weights round by round, and write the run."""
    from dass import federated
    from dass.cli.task_progress import TerminalTaskMonitor

    config, port = _take_config(flags), federated.Listener.port if port is None else port
    with computing(None, threads), TerminalTaskMonitor() as monitor:
        scored = federated.serve(
            source,
            out,
            config,
            sites=sites,
            listener=federated.Listener(host, port, certificate, certificate_key, site_keys),
            round_seconds=round_seconds,
            split=split,
            resume=resume,
            overwrite=overwrite,
            device=device,
            monitor=monitor,
            **flags,
        )
    if scored:
        print_scores(scored)
    say(f"Wrote {out}.")


@app.command()
@settings.with_flags(settings.FEATURES, settings.LABELS)
def join(
    flags: dict[str, Any],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="This site's videos or images.")],
    server: Annotated[str, typer.Option(metavar="HOST[:PORT]")] = "127.0.0.1",
    labelled: Annotated[
        list[str] | None,
        typer.Option(help="A class that was annotated here; repeat for more. Not needed if all."),
    ] = None,
    ignored: Annotated[
        list[str] | None, typer.Option(help="A label for what could be any class. Repeatable.")
    ] = None,
    site_key: Annotated[
        Path | None, typer.Option(help="This site's private key. It turns TLS on.")
    ] = None,
    certificate: Annotated[
        Path | None, typer.Option(help="The server's, unless this system trusts its issuer.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="Of a site without a key. By default DATA's.")
    ] = None,
    patience: Annotated[float, typer.Option(help="Seconds to wait for the server.")] = 3600,
    split: _Split = 1,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Train on this site's data for a server, until its last round."""
    from dass import federated
    from dass.cli.task_progress import TerminalTaskMonitor

    with computing(None, threads):
        federated.join(
            data,
            server,
            labelled=labelled or (),
            ignored=ignored or (),
            name=name,
            site_key=site_key,
            certificate=certificate,
            patience=patience,
            split=split,
            device=device,
            monitor=TerminalTaskMonitor(),
            **flags,
        )
    say("The server has finished.")


def _take_config(flags: dict[str, Any]) -> "Config":
    """Leaves the flags that say how to read the files."""
    from dass.federated import Config

    given = {f.name: flags.pop(f.name) for f in fields(Config) if f.name in flags}
    return Config(**given, options=common.parse_options(flags.pop("option", None)))


def print_scores(scored: "Scored") -> None:
    from dass.training import Evaluation

    if isinstance(scored, Evaluation):
        results.print(scores_table(scored.scores, scored.title, scored.notes))
    else:
        figures = {"Pixel accuracy": scored.accuracy, "Mean IoU": scored.mean_iou}
        results.print(figures_table(figures, "Test images", scored.notes))
