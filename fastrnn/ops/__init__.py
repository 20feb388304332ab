"""Differentiable operations: Triton kernels on a GPU, vectorised PyTorch elsewhere."""

from . import head_first
from ._gla import gla
from ._scan import linear_scan

__all__ = ["gla", "head_first", "linear_scan"]
