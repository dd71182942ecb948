"""Thin modules over the ops, with the constructors and state-dict keys of the published models."""

from dass_kernels.nn.dilated_conv1d import DilatedConv1d, Projection
from dass_kernels.nn.dilated_stack import SingleStageModel, SingleStageTCN
from dass_kernels.nn.dual_residual import DualDilatedLayer
from dass_kernels.nn.layers import DilatedResidualLayer, DilatedStack
from dass_kernels.nn.ltam import SelfLocalAttention

__all__ = [
    "DilatedConv1d",
    "DilatedResidualLayer",
    "DilatedStack",
    "DualDilatedLayer",
    "Projection",
    "SelfLocalAttention",
    "SingleStageModel",
    "SingleStageTCN",
]
