"""Recognises layers in a user's model by what they compute, and runs them on the fused ops.

The user's model is called the host. A probe is a run of a twin, which is a copy of one of the
host's modules with random weights. The work has three steps:

1. `survey` walks the host, and picks the modules that could get faster.
2. `probing` records a twin's torch calls as a graph (`recording`), replaces the layers in it with
   fused ops (`rewriting`), and checks the new program against the twin (`confirming`). `layers`,
   `attention` and `parts` find what to replace, and `steps` has the replacements. `idioms` has what
   only attention code may do, and `window_probes` the further checks that this takes.
3. `patching` makes the module run that program whenever its `guards` hold, and the host's own code
   otherwise.
"""

import warnings

from torch import nn

from dass_kernels.accelerate.errors import AccelerateWarning
from dass_kernels.accelerate.patching import patch
from dass_kernels.accelerate.report import Report, report_of

__all__ = ["AccelerateWarning", "Report", "accelerate"]


def accelerate(model: nn.Module) -> Report:
    """Replaces the layers of `model` with fused ops, in place.

    The model keeps its modules, parameters, state-dict keys and results. Only dropout differs: it
    has the same rate, but drops other elements.

    Args:
        model: Any module. It is never called; copies of its modules are.

    Returns:
        A `Report` of the layers that were fused and refused. Its `undo()` restores the model.

    Warns:
        AccelerateWarning: If nothing got faster.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    report = report_of(model, patch(model))
    if not any(layer.backend for layer in report.accelerated.values()):
        message = f"accelerate made nothing faster in {type(model).__name__}. {report}"
        if not (report.accelerated or report.refused):
            message += " It found no plain temporal nn.Conv1d layer, and no supported attention."
        warnings.warn(message, AccelerateWarning, stacklevel=2)
    return report
