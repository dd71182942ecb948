"""Fused kernels for temporal action segmentation. Tensors are (batch, channels, frames)."""

from pkgutil import extend_path

# In a source checkout, this folder shadows the installed package. Search both, so that the
# installed compiled modules are still found.
__path__ = extend_path(__path__, __name__)

from dass_kernels import nn
from dass_kernels.accelerate import AccelerateWarning, accelerate
from dass_kernels.cpu import empty_cache
from dass_kernels.cpu.sharing import sharing_cores
from dass_kernels.dispatch import BackendError, SlowBackendWarning, backend, explain
from dass_kernels.ops.attention_residual import attention_residual
from dass_kernels.ops.barrier_pool import barrier_pool
from dass_kernels.ops.conv_block import conv_block
from dass_kernels.ops.dilated_conv1d import dilated_conv1d, projection
from dass_kernels.ops.dilated_stack import dilated_residual, dilated_stack
from dass_kernels.ops.dropout_add import dropout_add
from dass_kernels.ops.dual_residual import dual_residual
from dass_kernels.ops.ltam import ltam
from dass_kernels.ops.segmentation_loss import segmentation_loss
from dass_kernels.ops.span_max_pool import candidate_spans, span_max_pool
from dass_kernels.ops.window_attention import window_attention
from dass_kernels.reference.activation import Activation
from dass_kernels.reference.conv_block import Norm
from dass_kernels.replay import ReplayWarning, replay
from dass_kernels.streaming import CausalStream
from dass_kernels.torch_internals import refuse_script as _refuse_script

__all__ = [
    "AccelerateWarning",
    "Activation",
    "BackendError",
    "CausalStream",
    "Norm",
    "ReplayWarning",
    "SlowBackendWarning",
    "accelerate",
    "attention_residual",
    "backend",
    "barrier_pool",
    "candidate_spans",
    "conv_block",
    "dilated_conv1d",
    "dilated_residual",
    "dilated_stack",
    "dropout_add",
    "dual_residual",
    "empty_cache",
    "explain",
    "ltam",
    "nn",
    "projection",
    "replay",
    "segmentation_loss",
    "sharing_cores",
    "span_max_pool",
    "window_attention",
]

for _op in [globals()[name] for name in __all__]:
    if getattr(_op, "__module__", "").startswith("dass_kernels.ops."):
        _refuse_script(_op)
