"""A layer's launches, forward and backward. Every product that does not depend on the last step goes to cuBLAS.

At most sizes the host takes longer than the GPU. So whatever follows from the sizes is worked out once, and a call
gets only addresses, with 0 for a tensor that is absent.
"""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch

from .. import _cublas, _driver
from . import chip, plan, recurrence
from .tiling import Problem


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
        """Values for each token and direction: the gates or, if saving, the parts that cells.cuh lists."""
        width, hidden = self.w_hh
        return width + 2 * hidden if self.save else width

    def result_shapes(self) -> list[tuple[int, ...]]:
        """y, the final state and, if saving, the rows."""
        leading, hidden = self.x[:-1], self.w_hh[1]
        state = [(self.directions, self.sequences, hidden)] * (2 if self.cell == "lstm" else 1)
        return [(*leading, self.directions * hidden), *state, *[(self.directions, *leading, self.row)] * self.save]


class Pass:
    backward: ClassVar[bool]

    def __init__(self, sizes: Sizes, precision: str, device: torch.device) -> None:
        (self.width, self.hidden), self.inputs, self.tokens = sizes.w_hh, sizes.x[-1], math.prod(sizes.x[:-1])
        if self.tokens >= 2**31:
            raise RuntimeError(f"the input must have fewer than 2^31 tokens, got {self.tokens}")
        problem, found = Problem(sizes.cell, precision, self.hidden), chip.describe(device)
        chosen = None
        if not isinstance(found, str):
            chosen = plan.best(found, problem, self.backward, sizes.sequences, sizes.directions)
        if chosen is None:
            raise RuntimeError(
                f"no kernel takes {sizes.sequences} sequences of hidden size {self.hidden} in {precision} on "
                f"{device}; if the TF32 switch has changed since torch.compile ran, compile again"
            )
        self.sizes, self.device, self.element_bytes = sizes, device, problem.stored_bytes
        self.product = functools.partial(_cublas.Product, precision)
        self.recur = recurrence.load(chosen, sizes.directions, len(sizes.x) == 2, device)
        self.batch = self.tokens, sizes.steps, sizes.sequences
        # From one direction's rows to the other's.
        self.rows_bytes = self.tokens * sizes.row * self.element_bytes


class Forward(Pass):
    backward = False

    def __init__(self, sizes: Sizes, precision: str, device: torch.device) -> None:
        super().__init__(sizes, precision, device)
        self.result_shapes, self._parts = sizes.result_shapes(), sizes.row // self.hidden
        rows_bytes = 0 if sizes.save else sizes.directions * self.rows_bytes
        self.scratch_elements = (self.recur.scratch_bytes + rows_bytes) // self.element_bytes
        self._gates = self.product("NT", (self.tokens, self.width, self.inputs), (self.inputs, self.inputs, sizes.row))

    def __call__(self, given: Sequence[int], results: Sequence[int], scratch: int) -> None:
        x, h0, c0, w_ih, w_hh, b_ih, b_hh, w_ih_reverse, w_hh_reverse, b_ih_reverse, b_hh_reverse, order, layout = given
        rows = results[-1] if self.sizes.save else scratch + self.recur.scratch_bytes
        stream = _driver.current_stream(self.device)
        self._gates(x, w_ih, rows)
        if w_ih_reverse:
            self._gates(x, w_ih_reverse, rows + self.rows_bytes)
        c_n = results[2] if self.sizes.cell == "lstm" else 0
        values = b_ih, b_ih_reverse, b_hh, b_hh_reverse, h0, c0, results[0], results[1], c_n, rows, self._parts
        self.recur(stream, scratch, self.batch, layout, order, w_hh, w_hh_reverse, values)


class Backward(Pass):
    backward = True

    def __init__(self, sizes: Sizes, precision: str, device: torch.device) -> None:
        super().__init__(sizes, precision, device)
        tokens, inputs, width, hidden = self.tokens, self.inputs, self.width, self.hidden
        part_bytes, sums = hidden * self.element_bytes, 4 * hidden
        self._dz_bytes, self._old_h = tokens * 4 * part_bytes, (sizes.row - hidden) * self.element_bytes
        self.scratch_elements = (self.recur.scratch_bytes + sizes.directions * self._dz_bytes) // self.element_bytes
        self._dx = self.product("NN", (tokens, inputs, width), (sums, inputs, inputs))
        self._dw_ih = self.product("TN", (width, inputs, tokens), (sums, inputs, inputs))
        # Stretches of dw_hh: how many gates, from which sum, to which gate. A GRU's fourth sum is the hidden part of n.
        stretches = [(4, 0, 0)] if sizes.cell == "lstm" else [(2, 0, 0), (1, 3, 2)]
        self._dw_hh = [
            (
                self.product("TN", (gates * hidden, hidden, tokens), (sums, sizes.row, hidden)),
                first_sum * part_bytes,
                first_gate * hidden * part_bytes,
            )
            for gates, first_sum, first_gate in stretches
        ]

    def __call__(self, given: Sequence[int], out: Sequence[int], scratch: int, wants_dx: bool, wants_dw: bool) -> None:
        x, *weights, order, layout, rows, dy, dh_n, dc_n = given[:15]
        dx, dh0, dc0, *d_weights = out
        stream, dz = _driver.current_stream(self.device), scratch + self.recur.scratch_bytes
        bias_terms = scratch + self.recur.bias_terms if weights[2] else 0
        values = rows, dy, dh_n, dc_n, dz, dh0, dc0, bias_terms
        self.recur(stream, scratch, self.batch, layout, order, weights[1], weights[5], values)
        if bias_terms:
            self.recur.sum_biases(stream, scratch, d_weights[2::4] + d_weights[3::4])

        for direction in range(self.sizes.directions):
            own, old_h = dz + direction * self._dz_bytes, rows + direction * self.rows_bytes + self._old_h
            if wants_dx:
                self._dx(own, weights[4 * direction], dx, add=direction > 0)
            if wants_dw:
                self._dw_ih(own, x, d_weights[4 * direction])
                for product, from_dz, into_dw in self._dw_hh:
                    product(own + from_dz, old_h, d_weights[4 * direction + 1] + into_dw)
