import platform
from importlib import metadata

from rich.table import Table
from rich.text import Text

from dass.cli.common import results


def info() -> None:
    """Show which backend runs, and why."""
    import torch

    import dass_kernels
    from dass_kernels import cpu

    choice = dass_kernels.explain()
    rows = {
        "dass": metadata.version("dass"),
        "torch": torch.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "backend on the CPU": f"{choice.backend}: {choice.reason}",
    }
    if cpu.native is not None:
        rows["instruction set"] = (
            f"{cpu.native.instruction_set()} (this CPU runs {', '.join(cpu.instruction_sets())})"
        )
        threaded = cpu.native.threaded
        rows["threads"] = str(torch.get_num_threads()) if threaded else "1: built without OpenMP"
    rows["backends"] = ", ".join(dass_kernels.dispatch.BACKENDS)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(name, Text(value))
    results.print(table)
