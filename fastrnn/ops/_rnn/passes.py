"""A layer's launches, forward and backward.

At most sizes the host takes longer than the GPU. So whatever follows from the sizes is worked out once, and a call
makes no views. It gets contiguous tensors, bar x and dy, and passes on their addresses, with 0 for one that is absent.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.graphs.branches import side_by_side
from . import plan, products, recurrence, small, staged
from .chip import Chip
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

    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip, device: torch.device) -> None:
        self.sizes, self.device, tokens = sizes, device, math.prod(sizes.x[:-1])
        chosen = plan.best(chip, problem, self.backward, sizes.sequences, sizes.directions)
        assert chosen is not None
        self.operands = products.Operands(problem, tokens, sizes.x[-1], sizes.row, sizes.directions, device)
        self.recur = recurrence.load(chosen, sizes.directions, len(sizes.x) == 2, device)
        self.batch = tokens, sizes.steps, sizes.sequences
        self.element_bytes = problem.stored_bytes
        # From one direction's rows to the other's.
        self.rows_bytes = tokens * sizes.row * self.element_bytes


class Forward(Pass):
    backward = False

    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip, device: torch.device) -> None:
        super().__init__(sizes, problem, chip, device)
        y, *_, rows = sizes.result_shapes()
        self._shapes, self._rows = [y, rows] if sizes.save else [y], (sizes.row, sizes.save)
        rows_bytes = 0 if sizes.save else sizes.directions * self.rows_bytes
        self._scratch_elements = (self.recur.scratch_bytes + rows_bytes) // self.element_bytes
        self._gates = staged.gates(self.operands)

    def __call__(
        self, x: Tensor, weights: Weights, states: Sequence[Tensor | None], order: Tensor | None, layout: Tensor | None
    ) -> list[Tensor]:
        """`states` are h0 and c0, and h_n and c_n, which it fills. Returns y and, if saving, the rows."""
        x = x.contiguous()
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

    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip, device: torch.device) -> None:
        super().__init__(sizes, problem, chip, device)
        dz_rows = staged.dz_rows(self.operands.tokens)
        self._rows, dz_elements = (sizes.row, dz_rows), sizes.directions * dz_rows * 4 * problem.hidden
        self._scratch_elements = self.recur.scratch_bytes // self.element_bytes + dz_elements
        self._gradients = Gradients(self.operands, chip.architecture)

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
        """`states` are dh_n and dc_n, and dh0 and dc0, which it fills. Returns what Gradients does."""
        dy = None if dy is None else dy.contiguous()
        d_biases = [[x.new_empty(bias.shape) for bias in own[2:]] for own in weights]
        memory, (_, w_hh, b_ih, _), rows = x.new_empty(self._scratch_elements), _by_kind(weights), saved.data_ptr()
        stream, scratch = driver.current_stream(self.device), memory.data_ptr()
        start, has_terms = scratch + self.recur.scratch_bytes, b_ih[0] and not self._gradients.sums_biases
        bias_terms = scratch + self.recur.bias_terms if has_terms else 0
        *given, dh0, dc0, at, places = _addresses((dy, *states, layout, order))
        values = rows, *given, start, dh0, dc0, bias_terms, *self._rows
        self.recur(stream, scratch, self.batch, at, places, w_hh[0], w_hh[1], values)
        if bias_terms:
            d_b_ih, d_b_hh, _, _ = _by_kind(d_biases)
            self.recur.sum_biases(stream, scratch, (*d_b_ih, *d_b_hh))
        return self._gradients(stream, x, weights, rows, start, d_biases, wants_dx, wants_dw)


class Gradients:
    """Those of x and of the weights, from dz [directions, dz_rows, 4·hidden]."""

    def __init__(self, of: products.Operands, architecture: int, offers_biases: bool = False) -> None:
        """`offers_biases` is for a caller that has no quick sum of its own."""
        hidden, size, ways = of.problem.hidden, of.problem.stored_bytes, range(of.directions)
        self._dz = [way * staged.dz_rows(of.tokens) * 4 * hidden * size for way in ways]
        self._old_h = [(way * of.tokens * of.row + of.width + hidden) * size for way in ways]
        self._shapes, self._is_small = of.weight_shapes, small.suits(of)
        self.sums_biases = self._is_small or (offers_biases and small.suits_biases(of))
        if self.sums_biases:
            self._small = small.Gradients(of)
        if not self._is_small:
            self._dx, self._dw = staged.gradients(of, architecture)

    def __call__(
        self,
        stream: products.Stream,
        x: Tensor,
        weights: Weights,
        rows: int,
        dz: int,
        d_biases: list[list[Tensor]],
        wants_dx: bool,
        wants_dw: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        """dx, and the others in the order of the weights. dx and dw are unfilled if not wanted.

        It fills `d_biases` if it `sums_biases`.
        """
        starts, x = [dz + offset for offset in self._dz], x.contiguous() if wants_dw else x
        if self._is_small:
            groups = [[x.new_empty(shape) for shape in self._shapes] + biases for biases in d_biases]
            dx, (dw_ih, dw_hh, db_ih, db_hh) = x.new_empty(x.shape), _by_kind(groups)
            given = starts[0], starts[-1], rows + self._old_h[0], rows + self._old_h[-1], *_by_kind(weights)[0]
            targets = *((*dw_ih, *dw_hh) if wants_dw else (0,) * 4), *db_ih, *db_hh
            self._small(stream, given, x.data_ptr(), targets, dx.data_ptr() if wants_dx else 0)
            return dx, [gradient for group in groups for gradient in group]

        def multiply() -> tuple[Tensor, list[Tensor]]:
            found = []
            for own, old_h, biases in zip(starts, self._old_h, d_biases, strict=True):
                if wants_dw:
                    found += self._dw(stream, x, own, x.data_ptr(), rows + old_h) + biases
                else:
                    found += [x.new_empty(shape) for shape in self._shapes] + biases
            w_ih = [own[0].data_ptr() for own in weights]
            return self._dx(stream, x, starts, w_ih) if wants_dx else x.new_empty(x.shape), found

        if not (self.sums_biases and d_biases[0]):
            return multiply()
        db_ih, db_hh, _, _ = _by_kind(d_biases)
        given, targets = (starts[0], starts[-1], 0, 0, 0, 0), (0, 0, 0, 0, *db_ih, *db_hh)
        return side_by_side(stream, lambda: self._small(stream, given, 0, targets, 0), multiply)


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _by_kind(weights: Weights) -> list[tuple[int, int]]:
    """Four pairs of addresses, with one for each direction."""
    own, reverse = [[tensor.data_ptr() for tensor in group] + [0] * 4 for group in (*weights, ())[:2]]
    return list(zip(own[:4], reverse, strict=False))
