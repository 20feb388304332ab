"""A layer's launches, forward and backward.

At most sizes the host takes longer than the GPU. So whatever follows from the sizes is worked out once, and a call
makes no views. It gets contiguous tensors, and passes on their addresses, with 0 for one that is absent.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .._runtime import driver
from . import chip, plan, products, recurrence, staged
from .tiling import VECTOR, Problem, round_up

Weights = Sequence[Sequence[Tensor]]  # For each direction: w_ih, w_hh and, optionally, b_ih and b_hh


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
        y, *_, rows = sizes.result_shapes()
        self._shapes, self._rows = [y, rows] if sizes.save else [y], (sizes.row, sizes.save)
        rows_bytes = 0 if sizes.save else sizes.directions * self.rows_bytes
        self._scratch_elements = (self.recur.scratch_bytes + rows_bytes) // self.element_bytes
        self._gates = staged.gates(self.operands)

    def __call__(
        self, x: Tensor, weights: Weights, states: Sequence[Tensor | None], order: Tensor | None, layout: Tensor | None
    ) -> list[Tensor]:
        """`states` are h0 and c0, and h_n and c_n, which it fills. Returns y and, if saving, the rows."""
        results, memory = [x.new_empty(shape) for shape in self._shapes], x.new_empty(self._scratch_elements)
        (w_ih, w_hh, b_ih, b_hh), scratch = _by_kind(weights), memory.data_ptr()
        h0, c0, h_n, c_n, *packing = _addresses((*states, layout, order))
        rows = results[1].data_ptr() if self.sizes.save else scratch + self.recur.scratch_bytes
        stream, directions = driver.current_stream(self.device), self.sizes.directions
        self._gates(stream, x, x.data_ptr(), w_ih[:directions], (rows, rows + self.rows_bytes)[:directions])
        values = *b_ih, *b_hh, h0, c0, results[0].data_ptr(), h_n, c_n, rows, *self._rows
        self.recur(stream, scratch, self.batch, packing[0], packing[1], w_hh[0], w_hh[1], values)
        return results


class Backward(Pass):
    backward = True

    def __init__(self, sizes: Sizes, precision: str, device: torch.device) -> None:
        super().__init__(sizes, precision, device)
        (width, hidden), dz_rows = sizes.w_hh, staged.dz_rows(self.operands.tokens)
        self._rows = sizes.row, dz_rows
        self._dz_bytes, self._old_h = dz_rows * 4 * hidden * self.element_bytes, (width + hidden) * self.element_bytes
        self._scratch_elements = (self.recur.scratch_bytes + sizes.directions * self._dz_bytes) // self.element_bytes
        self._dx, self._dw = staged.gradients(self.operands, self.architecture)

    def __call__(
        self,
        x: Tensor,
        weights: Weights,
        states: Sequence[Tensor | None],
        order: Tensor | None,
        layout: Tensor | None,
        saved: Tensor,
        dy: Tensor | None,
        wants_dx: bool,
        wants_dw: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        """`states` are dh_n and dc_n, and dh0 and dc0, which it fills. dx and dw are unfilled if not wanted."""
        d_biases = [[x.new_empty(bias.shape) for bias in own[2:]] for own in weights]
        memory, (w_ih, w_hh, b_ih, _), rows = x.new_empty(self._scratch_elements), _by_kind(weights), saved.data_ptr()
        stream, scratch = driver.current_stream(self.device), memory.data_ptr()
        start, bias_terms = scratch + self.recur.scratch_bytes, scratch + self.recur.bias_terms if b_ih[0] else 0
        *given, dh0, dc0, at, places = _addresses((dy, *states, layout, order))
        values = rows, *given, start, dh0, dc0, bias_terms, *self._rows
        self.recur(stream, scratch, self.batch, at, places, w_hh[0], w_hh[1], values)
        if bias_terms:
            d_b_ih, d_b_hh, _, _ = _by_kind(d_biases)
            self.recur.sum_biases(stream, scratch, (*d_b_ih, *d_b_hh))

        dz, old_h = (start, start + self._dz_bytes)[: len(weights)], rows + self._old_h
        if wants_dw:
            dw = [self._dw(stream, x, own, x.data_ptr(), old_h + way * self.rows_bytes) for way, own in enumerate(dz)]
        else:
            dw = [[x.new_empty(shape) for shape in self.operands.weight_shapes] for _ in dz]
        dx = self._dx(stream, x, dz, w_ih[: len(dz)]) if wants_dx else x.new_empty(x.shape)
        return dx, [gradient for own, biases in zip(dw, d_biases, strict=True) for gradient in (*own, *biases)]


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _by_kind(weights: Weights) -> list[tuple[int, int]]:
    """Four pairs of addresses, with one for each direction."""
    own, reverse = [[tensor.data_ptr() for tensor in group] + [0] * 4 for group in (*weights, ())[:2]]
    return list(zip(own[:4], reverse, strict=False))
