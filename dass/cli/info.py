"""`dass info`."""

import platform

from rich.table import Table
from rich.text import Text

import dass
from dass.cli.common import results


def info() -> None:
    """Show the versions, and which backend runs on each device and why."""
    import torch

    import dass_kernels
    from dass_kernels import cpu, cuda, triton
    from dass_kernels.gpu.hardware import why_torch_cannot_use

    choice = dass_kernels.explain()
    rows = {
        "dass": dass.__version__,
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
    rows["CUDA kernels"] = cuda.load()[1] or "built"
    if not torch.cuda.device_count():
        rows["GPU"] = "torch finds none"
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        if obstacle := why_torch_cannot_use(device):
            rows[str(device)] = f"not used: {obstacle}"
            continue
        rows[str(device)] = torch.cuda.get_device_name(index)
        for name, backend in (("cuda", cuda), ("triton", triton)):
            rows[f"{name} backend on {device}"] = backend.why_missing(device) or "ready"
    rows["backends"] = ", ".join(dass_kernels.dispatch.BACKENDS)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(name, Text(value))
    results.print(table)
