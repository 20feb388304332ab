"""A layer's launches, forward and backward. They take and give what those of ../passes.py do."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.triton_launch import Launch
from .. import products, staged
from ..chip import Chip
from ..passes import Gradients, Sizes, Weights
from ..tiling import VECTOR, Problem, divide_up, round_up
from . import kernels, tiling

_BLOCK = 64


class Staging:
    """A matrix as an operand: rounded to tf32 if need be, in rows of whole vectors."""

    def __init__(self, problem: Problem, height: int, width: int, transposes: bool = False, batch: int = 1) -> None:
        self.shape = height, round_up(width, VECTOR // problem.stored_bytes)
        self._is_needed = transposes or problem.precision == "tf32" or self.shape[1] > width
        programs = divide_up(height, _BLOCK) * divide_up(self.shape[1], _BLOCK)
        constants = width, self.shape[1], transposes, problem.precision == "tf32", _BLOCK
        self.launch = Launch(kernels.stage, programs, height, batch, *constants, num_warps=8)

    def __call__(self, source: Tensor | None) -> Tensor | None:
        if source is None or not self._is_needed:
            return source
        target = source.new_empty(self.shape)
        self.launch(source, target, None)
        return target


class Pass:
    backward: ClassVar[bool]

    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip, device: torch.device) -> None:
        self.sizes, self.problem, self.tokens = sizes, problem, math.prod(sizes.x[:-1])
        self.is_single, self.overlaps = sizes.steps == 1, chip.architecture >= 90 and sizes.steps > 1
        self.tiling = tiling.choose(chip, problem, self.backward, sizes.sequences, sizes.directions, self.is_single)
        self.overlaps &= self.tiling.overlaps
        self.state = sizes.directions, sizes.sequences, problem.hidden

    def launcher(self, kernel: Any, counts: Sequence[int], widths: Sequence[int], *others: int) -> Launch:
        (cell, precision, hidden), sizes, chosen = self.problem, self.sizes, self.tiling
        scalars = (
            0, sizes.steps, sizes.sequences, self.tokens, *counts, cell == "lstm", sizes.directions, hidden, sizes.row,
            *widths, chosen.rows, chosen.units, chosen.depth // self.problem.stored_bytes,
            "tf32x3" if precision == "fp32" else "tf32", precision == "tf32", self.overlaps, *others,
        )  # fmt: skip
        programs = chosen.programs(hidden, sizes.sequences, sizes.directions)
        options = {"num_warps": chosen.warps, "num_stages": chosen.stages, "maxnreg": chosen.registers}
        return Launch(kernel, programs, *scalars, **options, launch_pdl=self.overlaps)


class Forward(Pass):
    backward = False

    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip, device: torch.device) -> None:
        super().__init__(sizes, problem, chip, device)
        (width, hidden), inputs, (y, *_, rows) = sizes.w_hh, sizes.x[-1], sizes.result_shapes()
        self._shapes = y, rows
        self._x, self._w_ih = Staging(problem, self.tokens, inputs), Staging(problem, width, inputs)
        self._w_hh = Staging(problem, width, hidden)
        self._h0 = Staging(problem, sizes.directions * sizes.sequences, hidden, batch=sizes.sequences)
        widths = (inputs, hidden) if self.is_single else (self._x.shape[1], self._h0.shape[1])
        self._launch = self.launcher(kernels.forward_step, (), widths)

    def __call__(
        self, x: Tensor, weights: Weights, states: Sequence[Tensor | None], order: Tensor | None, layout: Tensor | None
    ) -> list[Tensor]:
        y, rows = x.new_empty(self._shapes[0]), x.new_empty(self._shapes[1]) if self.sizes.save else None
        given, carried, old_h = [x, *_by_kind(weights)], None, None
        if not self.is_single:
            stagings = self._x, self._w_ih, self._w_ih, self._w_hh, self._w_hh
            given[:5] = [staging(tensor) for staging, tensor in zip(stagings, given, strict=False)]
            carried, old_h = x.new_empty(self.state, dtype=torch.float32), x.new_empty(2, *self._h0.shape)
            if (h0 := states[0]) is not None:
                for turn in range(1 if layout is None else 2):  # A packed sequence may start at an odd step.
                    self._h0.launch(h0, old_h[turn], order)
        self._launch.steps(self.sizes.steps, *given, *states, order, layout, y, rows, carried, old_h)
        return [y] if rows is None else [y, rows]


class Backward(Pass):
    backward = True

    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip, device: torch.device) -> None:
        super().__init__(sizes, problem, chip, device)
        (width, hidden), dz_rows, self._device = sizes.w_hh, staged.dz_rows(self.tokens), device
        self._w_hh = None if self.is_single else Staging(problem, hidden, width, transposes=True)
        self._dz = sizes.directions, dz_rows, 4 * hidden
        self._terms = sizes.directions, divide_up(sizes.sequences, self.tiling.rows), 4 * hidden
        widths = [self._w_hh.shape[1] if self._w_hh else 0]
        self._launch = self.launcher(
            kernels.backward_step, [dz_rows], widths, self.tiling.pieces, self.tiling.prefetches
        )
        operands = products.Operands(problem, self.tokens, sizes.x[-1], sizes.row, sizes.directions, device)
        self._gradients = Gradients(operands, chip.architecture)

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
        w_hh, dz = _by_kind(weights)[2:4], x.new_empty(self._dz)
        w_hh = [self._w_hh(own) for own in w_hh] if self._w_hh else w_hh
        carried = x.new_empty(self.state, dtype=torch.float32)
        terms = x.new_empty(self._terms, dtype=torch.float32) if len(weights[0]) > 2 else None
        count = self.sizes.steps + (states[2] is not None)
        self._launch.steps(count, saved, dy, *w_hh, *states, order, layout, dz, carried, terms)
        del w_hh, carried
        d_biases = [[] for _ in weights] if terms is None else [self._biases(own, x.dtype) for own in terms.sum(1)]
        stream = driver.current_stream(self._device)
        return self._gradients(stream, x, weights, saved.data_ptr(), dz.data_ptr(), d_biases, wants_dx, wants_dw)

    def _biases(self, sums: Tensor, dtype: torch.dtype) -> list[Tensor]:
        hidden, width = self.problem.hidden, self.sizes.w_hh[0]
        of_h = sums.clone() if width == 4 * hidden else torch.cat([sums[: 2 * hidden], sums[3 * hidden :]])
        return [sums[:width].to(dtype, copy=True), of_h.to(dtype)]


def _by_kind(weights: Weights) -> list[Any]:
    """w_ih, w_hh, b_ih and b_hh, each for both directions, with None for one that is absent."""
    own, reverse = [(*group, None, None, None, None)[:4] for group in (*weights, ())[:2]]
    return [tensor for pair in zip(own, reverse, strict=True) for tensor in pair]
