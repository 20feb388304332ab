"""Launches the copies of staging_kernels.py."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.triton_launch import Launch
from ..passes import Sizes
from ..tiling import Problem, divide_up, round_up
from . import staging_kernels as kernels

_ROWS, _COLUMNS, _LINE = 8, 128, 64


def padded(length: int) -> int:
    """To whole vectors of 16-bit values."""
    return round_up(length, 8)


def as_it_lies(x: Tensor) -> tuple[Tensor, int]:
    """With its `batch` for `row_of`. Only what is neither time first nor batch first is copied."""
    return (x, x.shape[1]) if x.ndim == 3 and x.transpose(0, 1).is_contiguous() else (x.contiguous(), 1)


def _operand(like: Tensor, is_scaled: bool, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float16 if is_scaled else like.dtype)


class ForwardStaging:
    """Unless `is_wanted`, there is one step, on the caller's own tensors."""

    def __init__(self, sizes: Sizes, problem: Problem, tokens: int, is_wanted: bool) -> None:
        (gates, hidden), inputs, directions = sizes.w_hh, sizes.x[-1], sizes.directions
        self._sizes, self._tokens, self._is_scaled = sizes, tokens, is_wanted and problem.precision == "tf32"
        self.terms = (padded(inputs), padded(hidden)) if is_wanted else (inputs, hidden)
        self._stages_x = self._is_scaled or self.terms[0] > inputs
        self._stages_h = self._is_scaled or self.terms[1] > hidden
        # A product loads rows that start on cache lines in fewer requests.
        self.widths = tuple(
            round_up(terms, _LINE) if is_copied else terms
            for terms, is_copied in zip(self.terms, (self._stages_x, self._stages_h), strict=True)
        )
        self._copies = 2 if len(sizes.x) == 2 and sizes.steps > 1 else 1  # A packed sequence may start at an odd step.
        blocks = directions * divide_up(gates, _ROWS)
        programs = (blocks + divide_up(tokens, _ROWS)) * self._stages_x + blocks * self._stages_h
        counts = 1, tokens, sizes.sequences, self._copies
        scalars = *counts, directions, gates, inputs, hidden, *self.widths, _ROWS, _COLUMNS
        self._launches = [
            Launch(kernels.stage_forward, programs + divide_up(rows, _ROWS), *scalars)
            for rows in (0, self._copies * directions * sizes.sequences)
        ]

    def __call__(
        self, given: Sequence[Any], h0: Tensor | None, order: Tensor | None
    ) -> tuple[list[Any], Tensor | None, list[Any]]:
        """Takes x and each weight's two directions. Returns their operands, old_h, and the scales."""
        x, batch = as_it_lies(given[0]) if self._stages_x else (given[0].contiguous(), 1)
        sizes, (x_width, h_width), operands = self._sizes, self.widths, [x, *given[1:]]
        gates, state = (sizes.directions, sizes.w_hh[0]), (sizes.directions, sizes.sequences)
        to_x = w_ih = w_hh = old_h = None
        if self._stages_x:
            to_x, w_ih = (
                _operand(x, self._is_scaled, self._tokens, x_width),
                _operand(x, self._is_scaled, *gates, x_width),
            )
            operands[:3] = (to_x, *w_ih, None)[:3]
        if self._stages_h:
            w_hh = _operand(x, self._is_scaled, *gates, h_width)
            operands[3:] = (*w_hh, None)[:2]
        if sizes.steps > 1 or (self._stages_h and h0 is not None):
            old_h = _operand(x, self._is_scaled, min(sizes.steps, 2), *state, h_width)
        shapes = [(self._tokens,), (2, *gates), (self._copies, *state)]
        scales = [x.new_empty(shape) if self._is_scaled else None for shape in shapes]
        h0 = None if old_h is None else h0
        if (launch := self._launches[h0 is not None]).programs:
            launch.steps([batch], x, *given[1:], h0, order, to_x, w_ih, w_hh, old_h, *scales)
        return operands, old_h, scales


class Transposing:
    """Each direction's weights [height, width] as the right operand for dz. Its last rows are unfilled."""

    def __init__(self, problem: Problem, height: int, width: int, directions: int) -> None:
        self.shape, self._scales = (directions, padded(width), padded(height)), (directions, width)
        self._is_scaled = problem.precision == "tf32"
        sizes = height, width, *self.shape[1:], _ROWS, 512
        self._launch = Launch(kernels.stage_transposed, directions * divide_up(width, _ROWS), *sizes, num_warps=8)

    def __call__(self, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        target = _operand(weights[0], self._is_scaled, *self.shape)
        scales = weights[0].new_empty(self._scales) if self._is_scaled else None
        self._launch(weights[0], (*weights, None)[1], target, scales)
        return target, scales
