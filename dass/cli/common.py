"""Options and output that several commands share."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from dass.errors import DassError, check_choice

# Results go to standard output, and everything else to standard error.
results = Console(highlight=False)
messages = Console(stderr=True, highlight=False)

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A folder that `dass train` wrote.")]
Backend = Annotated[
    str | None, typer.Option(help="A backend that `dass info` lists. By default the fastest.")
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU if there is one.")
]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads. By default one per core.")]
Graphs = Annotated[bool, typer.Option(help="On a GPU, replay steps as CUDA graphs.")]
DATA_HELP = "A folder with features/ and groundTruth/, and perhaps mapping.txt and splits/."
DataOrConfig = Annotated[Path | None, typer.Argument(metavar="DATA", help=DATA_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
Timeline = Annotated[
    Path | None, typer.Option(help="Also draw truth against prediction in this .png file.")
]
MovedWeights = Annotated[
    list[Path] | None,
    typer.Option(help="For a video: where the backbone's weights are, if they have moved."),
]
RunOut = Annotated[Path, typer.Option(help="The run folder to write.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace output that exists.")]


def say(message: str, style: str = "") -> None:
    """Prints a line to standard error. Users' names in it are never read as markup."""
    messages.print(Text(message, style), soft_wrap=True)


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(note, "yellow")


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


@contextmanager
def computing(backend: str | None, threads: int | None) -> Iterator[None]:
    import torch

    import dass_kernels
    from dass_kernels.dispatch import BACKENDS

    if backend is not None:
        check_choice("backend", backend, BACKENDS)
    if threads is not None:
        torch.set_num_threads(threads)
    try:
        with dass_kernels.backend(backend) if backend else nullcontext():
            yield
    except dass_kernels.BackendError as error:
        raise DassError(str(error)) from error
