"""The `dass` command. It parses and prints; the work is in functions that Python users call too.

Commands import torch only when they run, so that `--help` and `score` start at once.
"""

import atexit
import gc
import io
import sys
import warnings
from typing import Annotated, Any

import typer

import dass
from dass.cli import analysis, check, federate, info, moments, runs, train, tubes, two_stream, video
from dass.cli.common import say
from dass.errors import DassError

app = typer.Typer(
    help="Temporal action segmentation on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("extract")(video.extract)
app.command("check")(check.check)
app.command("train")(train.train)
app.command("study")(train.study)
app.command("eval")(runs.evaluate)
app.command("predict")(runs.predict)
app.command("render")(video.render)
app.command("score")(runs.score)
app.command("summarize")(analysis.summarize)
app.command("review")(analysis.review)
app.command("export")(runs.export)
app.command("import")(runs.import_checkpoint)
app.command("info")(info.info)
app.command("demo")(train.demo)
app.add_typer(federate.app, name="federate")
app.add_typer(moments.app, name="moments")
app.add_typer(tubes.app, name="tubes")
app.add_typer(two_stream.app, name="two-stream")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"dass {dass.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"warning: {message}", "yellow")


def _skip_collection() -> None:
    """Saves a second of garbage collection at exit, except with Triton, which reports a leak."""
    if "triton" not in sys.modules:
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    atexit.register(_skip_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the terminal cannot show must not cost the user their scores.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(arguments, prog_name="dass")
    except (DassError, OSError) as error:
        say(f"error: {error}", "red")
        sys.exit(1)
