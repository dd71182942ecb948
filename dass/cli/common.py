"""Arguments and output that several commands share."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from dass.cli.flags import Flags, argument
from dass.errors import DassError, check_choice

# Results go to standard output, and everything else to standard error.
results = Console(highlight=False)
messages = Console(stderr=True, highlight=False)

DATA_HELP = "A folder with features/ and groundTruth/, and perhaps mapping.txt and splits/."
Run = Annotated[Path, argument("RUN", "A folder that training wrote.")]
RunOut = Annotated[Path, typer.Option(help="The run folder to write.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]


def say(message: str, style: str = "") -> None:
    """Prints a line to standard error. Users' names in it are never read as markup."""
    messages.print(Text(message, style), soft_wrap=True)


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(note, "yellow")


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


@contextmanager
def computing(flags: Flags) -> Iterator[None]:
    """Applies --backend and --threads, and removes them from `flags`."""
    import torch

    import dass_kernels
    from dass_kernels.cpu.sharing import sharing_cores
    from dass_kernels.dispatch import BACKENDS

    backend, threads = flags.pop("backend", None), flags.pop("threads", None)
    if backend is not None:
        check_choice("backend", backend, BACKENDS)
    if threads is not None:
        torch.set_num_threads(threads)
    try:
        with dass_kernels.backend(backend) if backend else nullcontext(), sharing_cores():
            yield
    except dass_kernels.BackendError as error:
        raise DassError(str(error)) from error
