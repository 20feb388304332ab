"""The products that do not depend on the last step, which cuBLAS takes straight from the layer's tensors.

A call gets addresses, one for each direction where it gets several. Results and scratch memory are allocated `like` a
tensor, and as late as they can be, since a step's memory peaks here.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import cublas
from .tiling import Problem

Stream = ctypes.c_void_p


class Operands(NamedTuple):
    """x is [tokens, inputs], and the gradient of the four sums, dz, is [tokens, 4·hidden]."""

    problem: Problem
    tokens: int
    inputs: int
    row: int  # elements from one token's gates, or old h, to the next's
    directions: int
    device: torch.device

    @property
    def width(self) -> int:
        return self.problem.gates * self.problem.hidden

    @property
    def weight_shapes(self) -> list[tuple[int, int]]:
        return [(self.width, self.inputs), (self.width, self.problem.hidden)]

    @property
    def stretches(self) -> list[tuple[int, int, int]]:
        """Of dw_hh: how many rows, from which column of dz, to which row. A GRU's fourth sum is n's hidden part."""
        hidden = self.problem.hidden
        return (
            [(4 * hidden, 0, 0)]
            if self.problem.cell == "lstm"
            else [(2 * hidden, 0, 0), (hidden, 3 * hidden, 2 * hidden)]
        )


class Gates:
    """rows = x·W_ihᵀ"""

    def __init__(self, of: Operands) -> None:
        shape, strides = (of.tokens, of.width, of.inputs), (of.inputs, of.inputs, of.row)
        self._multiply = cublas.Product(of.problem.precision, "NT", shape, strides)

    def __call__(self, stream: Stream, like: Tensor, x: int, w_ih: Sequence[int], rows: Sequence[int]) -> None:
        for own, out in zip(w_ih, rows, strict=True):
            self._multiply(x, own, out)


class InputGradient:
    """dx = Σ dz·W_ih"""

    def __init__(self, of: Operands) -> None:
        shape, strides = (of.tokens, of.inputs, of.width), (4 * of.problem.hidden, of.inputs, of.inputs)
        self._multiply = cublas.Product(of.problem.precision, "NN", shape, strides)

    def __call__(self, stream: Stream, like: Tensor, dz: Sequence[int], w_ih: Sequence[int]) -> Tensor:
        """dx is shaped `like` x."""
        dx = like.new_empty(like.shape)
        for direction, own in enumerate(dz):
            self._multiply(own, w_ih[direction], dx.data_ptr(), add=direction > 0)
        return dx


class WeightGradients:
    """dW_ih = dzᵀ·x and dW_hh = dzᵀ·old h, for one direction."""

    def __init__(self, of: Operands) -> None:
        (_, precision, hidden), size = of.problem, of.problem.stored_bytes
        self._shapes = of.weight_shapes
        self._of_x = cublas.Product(
            precision, "TN", (of.width, of.inputs, of.tokens), (4 * hidden, of.inputs, of.inputs)
        )
        self._of_h = [
            (
                cublas.Product(precision, "TN", (rows, hidden, of.tokens), (4 * hidden, of.row, hidden)),
                column * size,
                row * hidden * size,
            )
            for rows, column, row in of.stretches
        ]

    def __call__(self, stream: Stream, like: Tensor, dz: int, x: int, old_h: int) -> list[Tensor]:
        dw_ih, dw_hh = found = [like.new_empty(*shape) for shape in self._shapes]
        self._of_x(dz, x, dw_ih.data_ptr())
        for multiply, from_dz, into_dw in self._of_h:
            multiply(dz + from_dz, old_h, dw_hh.data_ptr() + into_dw)
        return found
