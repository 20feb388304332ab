"""Differentiable operations: Triton kernels on a GPU, vectorised PyTorch elsewhere."""

from . import head_first
from ._delta import delta_rule
from ._gla import gla
from ._poly_norm import poly_norm
from ._relative_shift import RelativeShiftFunction, relative_shift
from ._scan import linear_scan

__all__ = ["RelativeShiftFunction", "delta_rule", "gla", "head_first", "linear_scan", "poly_norm", "relative_shift"]
