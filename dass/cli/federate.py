"""`dass federate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dass import federated
from dass.cli import common
from dass.cli.common import computing, results, say
from dass.cli.flags import FEATURES, LABELS, flags_of, take, with_flags
from dass.cli.progress import TerminalMonitor, working
from dass.data.options import ReadOptions
from dass.federated.config import Config
from dass.report.tables import figures_table, scores_table

if TYPE_CHECKING:
    from dass.federated.rounds import Scored

app = typer.Typer(help="Train across sites that keep their data (FedSeg).", no_args_is_help=True)


_Split = Annotated[int, typer.Option(help="Which train and test lists to use.")]


@app.command()
@with_flags(flags_of(Config), flags_of(ReadOptions))
def simulate(
    flags: dict[str, Any],
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A fully labelled data set, of videos or images.")
    ],
    out: common.RunOut,
    sites: Annotated[int, typer.Option(help="How many sites share the examples and classes.")] = 4,
    classes_per_site: Annotated[
        int | None,
        typer.Option(help="Classes that each site labels. By default each has one site."),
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
    config = Config(**take(flags, Config))
    with working(None, threads) as monitor:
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
@with_flags(flags_of(Config), FEATURES, LABELS)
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
    sites: Annotated[int, typer.Option(help="How many sites to wait for before starting.")],
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs a certificate and site keys.")
    ] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(help="The port. By default 8642.")] = None,
    certificate: Annotated[Path | None, typer.Option(help="The server's TLS certificate.")] = None,
    certificate_key: Annotated[Path | None, typer.Option(help="The certificate's key.")] = None,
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
    config = Config(**take(flags, Config))
    port = federated.Listener.port if port is None else port
    with working(None, threads) as monitor:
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
@with_flags(FEATURES, LABELS)
def join(
    flags: dict[str, Any],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="This site's videos or images.")],
    server: Annotated[str, typer.Option(metavar="HOST[:PORT]")] = "127.0.0.1",
    labelled: Annotated[
        list[str] | None,
        typer.Option(help="A class that was annotated here. Repeatable. By default all."),
    ] = None,
    ignored: Annotated[
        list[str] | None,
        typer.Option(help="A label that marks frames of unknown class. Repeatable."),
    ] = None,
    site_key: Annotated[
        Path | None, typer.Option(help="This site's private key. It turns TLS on.")
    ] = None,
    certificate: Annotated[
        Path | None,
        typer.Option(help="The server's certificate, if its issuer is not trusted here."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The site's name, if it has no key. By default DATA's name.")
    ] = None,
    patience: Annotated[float, typer.Option(help="Seconds to wait for the server.")] = 3600,
    split: _Split = 1,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Train on this site's data for a server, until its last round."""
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
            monitor=TerminalMonitor(),
            **flags,
        )
    say("The server has finished.")


def print_scores(scored: "Scored") -> None:
    from dass.training import Evaluation

    if isinstance(scored, Evaluation):
        results.print(scores_table(scored.scores, scored.title, scored.notes))
    else:
        figures = {"Pixel accuracy": scored.accuracy, "Mean IoU": scored.mean_iou}
        results.print(figures_table(figures, "Test images", scored.notes))
