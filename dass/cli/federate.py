"""`dass federate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dass import federated
from dass.cli.common import RunOut, computing, results, say
from dass.cli.flags import (
    DEVICE,
    FEATURES,
    LABELS,
    NEW_RUN,
    PLAIN_READING,
    SPLIT,
    Flags,
    argument,
    flag,
    flags_of,
    take,
    with_flags,
)
from dass.cli.progress import TerminalMonitor, working
from dass.federated.config import Config
from dass.report.tables import figures_table, scores_table

if TYPE_CHECKING:
    from dass.federated.rounds import Scored

app = typer.Typer(help="Train across sites that keep their data (FedSeg).", no_args_is_help=True)

_LISTENER = {
    "host": flag(str, "By default 127.0.0.1. Any but loopback needs a certificate and site keys."),
    "port": flag(int, "By default 8642."),
    "certificate": flag(Path, "The server's TLS certificate."),
    "certificate_key": flag(Path, "That certificate's private key."),
    "site_keys": flag(Path, "A folder with NAME.pub for each site that may join."),
}
_CLASSES_HELP = "A mapping.txt with every site's classes, or a data set with one and test data."


@app.command()
@with_flags(
    NEW_RUN,
    SPLIT,
    flags_of(Config),
    PLAIN_READING,
    sites=flag(int, "How many sites share the examples and classes. By default 4."),
    classes_per_site=flag(int, "Classes that each site labels. By default each has one site."),
    alone=flag(int, "Train only this site, counted from 1, as a baseline."),
)
def simulate(
    flags: Flags,
    data: Annotated[Path, argument("DATA", "A fully labelled data set, of videos or images.")],
    out: RunOut,
) -> None:
    """Split a data set by class among sites, and federate them on this machine."""
    config = Config(**take(flags, Config))
    with working(flags):
        scored = federated.simulate(data, out, config, **flags)
    print_scores(scored)


@app.command()
@with_flags(
    _LISTENER,
    NEW_RUN,
    SPLIT,
    flags_of(Config),
    FEATURES | LABELS,
    round_seconds=flag(float, "A site that takes longer misses the round. By default 3600."),
)
def serve(
    flags: Flags,
    source: Annotated[Path, argument("CLASSES", _CLASSES_HELP)],
    out: RunOut,
    sites: Annotated[int, typer.Option(help="How many sites to wait for before starting.")],
) -> None:
    """Wait for sites, average their weights round by round, and write the run."""
    config, listener = Config(**take(flags, Config)), federated.Listener(**take(flags, _LISTENER))
    with working(flags):
        scored = federated.serve(source, out, config, sites=sites, listener=listener, **flags)
    if scored:
        print_scores(scored)
    say(f"Wrote {out}.")


@app.command()
@with_flags(
    DEVICE | SPLIT | FEATURES | LABELS,
    server=flag(str, "The server's address. By default 127.0.0.1.", metavar="HOST[:PORT]"),
    labelled=flag(list[str], "A class that was annotated here. Repeatable. By default all."),
    ignored=flag(list[str], "A label that marks frames of unknown class. Repeatable."),
    site_key=flag(Path, "This site's private key. It turns TLS on."),
    certificate=flag(Path, "The server's certificate, if its issuer is not trusted here."),
    name=flag(str, "The site's name, if it has no key. By default DATA's name."),
    patience=flag(float, "Seconds to wait for the server. By default 3600."),
)
def join(flags: Flags, data: Annotated[Path, argument("DATA", "This site's data.")]) -> None:
    """Train on this site's data for a server, until its last round."""
    with computing(flags):
        federated.join(data, monitor=TerminalMonitor(), **flags)
    say("The server has finished.")


def print_scores(scored: "Scored") -> None:
    from dass.training import Evaluation

    if isinstance(scored, Evaluation):
        results.print(scores_table(scored.comparison, scored.title, scored.notes))
    else:
        figures = {"Pixel accuracy": scored.accuracy, "Mean IoU": scored.mean_iou}
        results.print(figures_table(figures, "Test images", scored.notes))
