"""Fused kernels for temporal action segmentation. Tensors are (batch, channels, frames)."""

from pkgutil import extend_path

# In a checkout this folder shadows an installed copy, and would hide its compiled modules.
__path__ = extend_path(__path__, __name__)

from dass_kernels import nn
from dass_kernels.cpu import empty_cache
from dass_kernels.dispatch import BackendError, SlowBackendWarning, backend, explain
from dass_kernels.ops.dilated_conv1d import dilated_conv1d, projection
from dass_kernels.ops.dilated_stack import dilated_residual, dilated_stack
from dass_kernels.ops.ltam import ltam

__all__ = [
    "BackendError",
    "SlowBackendWarning",
    "backend",
    "dilated_conv1d",
    "dilated_residual",
    "dilated_stack",
    "empty_cache",
    "explain",
    "ltam",
    "nn",
    "projection",
]
