"""Recognises layers in a user's model by what they compute, and runs them on the fused ops.

survey      walks the model, and asks for a probe of each module that could gain
probing     records a twin of it (recording), rewrites the graph (rewriting, from layers,
            attention and parts, to calls of steps), and checks the result (confirming)
patching    runs such a plan for each call that its guards cover, and otherwise the host's code
"""

import warnings

from torch import nn

from dass_kernels.accelerate.errors import AccelerateWarning
from dass_kernels.accelerate.patching import patch
from dass_kernels.accelerate.report import Report, report_of

__all__ = ["AccelerateWarning", "Report", "accelerate"]


def accelerate(model: nn.Module) -> Report:
    """Fuses the model's layers in place. Its modules, parameters, keys and results stay the same,
    except that dropout drops other elements."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    report = report_of(model, patch(model))
    if not any(layer.backend for layer in report.accelerated.values()):
        message = f"accelerate made nothing faster in {type(model).__name__}. {report}"
        if not (report.accelerated or report.refused):
            message += " It found no plain nn.Conv1d layer over frames, and no attention it knows."
        warnings.warn(message, AccelerateWarning, stacklevel=2)
    return report
