"""A layer's launches, forward and backward.

At most sizes the host takes longer than the GPU. So whatever follows from the sizes is worked out once, and a call
gets only addresses, with 0 for a tensor that is absent.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .._runtime import driver
from . import chip, plan, products, recurrence, staged
from .tiling import VECTOR, Problem, round_up


class Sizes(NamedTuple):
    cell: str
    x: Sequence[int]  # [T, B, I] or, if packed, [tokens, I]
    w_hh: Sequence[int]
    directions: int
    steps: int
    sequences: int
    save: bool

    @property
    def row(self) -> int:
        """Values for each token and direction: the gates or, if saving, the parts that cells.cuh lists.

        Padding makes them whole vectors, for cuBLAS.
        """
        width, hidden = self.w_hh
        return round_up(width + 2 * hidden if self.save else width, VECTOR // 2)

    def result_shapes(self) -> list[tuple[int, ...]]:
        """y, the final state and, if saving, the rows."""
        leading, hidden = self.x[:-1], self.w_hh[1]
        state = [(self.directions, self.sequences, hidden)] * (2 if self.cell == "lstm" else 1)
        return [(*leading, self.directions * hidden), *state, *[(self.directions, *leading, self.row)] * self.save]


class Pass:
    backward: ClassVar[bool]

    def __init__(self, sizes: Sizes, precision: str, device: torch.device) -> None:
        hidden, tokens = sizes.w_hh[1], math.prod(sizes.x[:-1])
        if staged.dz_rows(tokens) >= 2**31:
            raise RuntimeError(f"the input must have fewer than 2^31 - 3 tokens, got {tokens}")
        problem, found = Problem(sizes.cell, precision, hidden), chip.describe(device)
        if isinstance(found, str) or not (
            chosen := plan.best(found, problem, self.backward, sizes.sequences, sizes.directions)
        ):
            raise RuntimeError(
                f"no kernel takes {sizes.sequences} sequences of hidden size {hidden} in {precision} on "
                f"{device}; if the TF32 switch has changed since torch.compile ran, compile again"
            )
        self.sizes, self.device, self.architecture = sizes, device, found.architecture
        self.operands = products.Operands(problem, tokens, sizes.x[-1], sizes.row, sizes.directions, device)
        self.recur = recurrence.load(chosen, sizes.directions, len(sizes.x) == 2, device)
        self.batch = tokens, sizes.steps, sizes.sequences
        self.element_bytes = problem.stored_bytes
        # From one direction's rows to the other's.
        self.rows_bytes = tokens * sizes.row * self.element_bytes


class Forward(Pass):
    backward = False

    def __init__(self, sizes: Sizes, precision: str, device: torch.device) -> None:
        super().__init__(sizes, precision, device)
        self.result_shapes, self._rows = sizes.result_shapes(), (sizes.row, sizes.save)
        rows_bytes = 0 if sizes.save else sizes.directions * self.rows_bytes
        self.scratch_elements = (self.recur.scratch_bytes + rows_bytes) // self.element_bytes
        self._gates = staged.gates(self.operands)

    def __call__(self, like: Tensor, given: Sequence[int], results: Sequence[int], scratch: int) -> None:
        x, h0, c0, w_ih, w_hh, b_ih, b_hh, w_ih_reverse, w_hh_reverse, b_ih_reverse, b_hh_reverse, order, layout = given
        rows = results[-1] if self.sizes.save else scratch + self.recur.scratch_bytes
        stream, directions = driver.current_stream(self.device), self.sizes.directions
        self._gates(stream, like, x, (w_ih, w_ih_reverse)[:directions], (rows, rows + self.rows_bytes)[:directions])
        c_n = results[2] if self.sizes.cell == "lstm" else 0
        values = b_ih, b_ih_reverse, b_hh, b_hh_reverse, h0, c0, results[0], results[1], c_n, rows, *self._rows
        self.recur(stream, scratch, self.batch, layout, order, w_hh, w_hh_reverse, values)


class Backward(Pass):
    backward = True

    def __init__(self, sizes: Sizes, precision: str, device: torch.device) -> None:
        super().__init__(sizes, precision, device)
        (width, hidden), dz_rows = sizes.w_hh, staged.dz_rows(self.operands.tokens)
        self._rows = sizes.row, dz_rows
        self._dz_bytes, self._old_h = dz_rows * 4 * hidden * self.element_bytes, (width + hidden) * self.element_bytes
        self.scratch_elements = (self.recur.scratch_bytes + sizes.directions * self._dz_bytes) // self.element_bytes
        self._dx, self._dw = staged.gradients(self.operands, self.architecture)

    def __call__(
        self, like: Tensor, given: Sequence[int], out: Sequence[int], scratch: int, wants_dx: bool, wants_dw: bool
    ) -> tuple[Tensor, list[list[Tensor]]]:
        """Fills the states' and biases' gradients. Returns dx and each direction's dw, unfilled if not wanted."""
        x, *weights, order, layout, rows, dy, dh_n, dc_n = given[:15]
        dh0, dc0, *d_biases = out
        stream, start = driver.current_stream(self.device), scratch + self.recur.scratch_bytes
        bias_terms = scratch + self.recur.bias_terms if weights[2] else 0
        values = rows, dy, dh_n, dc_n, start, dh0, dc0, bias_terms, *self._rows
        self.recur(stream, scratch, self.batch, layout, order, weights[1], weights[5], values)
        if bias_terms:
            self.recur.sum_biases(stream, scratch, d_biases)

        dz, old_h = (start, start + self._dz_bytes)[: self.sizes.directions], rows + self._old_h
        if wants_dw:
            dw = [self._dw(stream, like, own, x, old_h + way * self.rows_bytes) for way, own in enumerate(dz)]
        else:
            dw = [[like.new_empty(shape) for shape in self.operands.weight_shapes] for _ in dz]
        return self._dx(stream, like, dz, weights[: 4 * len(dz) : 4]) if wants_dx else like.new_empty(like.shape), dw
