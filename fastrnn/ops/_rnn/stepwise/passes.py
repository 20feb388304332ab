"""A layer's launches, forward and backward. They take and give what those of ../passes.py do."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import cublas, driver
from ..._runtime.graphs.branches import side_by_side
from ..._runtime.triton_launch import Launch
from .. import products, staged
from ..chip import Chip
from ..passes import Gradients, Sizes, Weights
from ..tiling import Problem
from . import tiling
from .backward_kernels import backward_step
from .forward_kernels import forward_step
from .gradients import ScaledGradients
from .staging import ForwardStaging, Transposing, as_it_lies, padded


class Pass:
    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip) -> None:
        self.sizes, self.problem, self.tokens = sizes, problem, math.prod(sizes.x[:-1])
        self.is_single, self._overlaps = sizes.steps == 1, chip.architecture >= 90 and sizes.steps > 1
        self.state = sizes.directions, sizes.sequences, problem.hidden

    def launcher(self, kernel: Any, chosen: tiling.Tiling, counts: Sequence[int], *others: int) -> Launch:
        (cell, precision, hidden), sizes = self.problem, self.sizes
        scalars = (
            0, sizes.steps, sizes.sequences, self.tokens, *counts, cell == "lstm", sizes.directions, hidden, sizes.row,
            chosen.rows, chosen.units, precision == "fp32", self._overlaps, *others,
        )  # fmt: skip
        programs = chosen.programs(hidden, sizes.sequences, sizes.directions)
        options = {"num_warps": chosen.warps, "num_stages": chosen.stages, "maxnreg": chosen.registers}
        return Launch(kernel, programs, *scalars, **options, launch_pdl=self._overlaps)


class Forward(Pass):
    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip, device: torch.device) -> None:
        super().__init__(sizes, problem, chip)
        y, *_, rows = sizes.result_shapes()
        self._shapes, operands = (y, rows), tiling.operands(chip, problem, sizes)
        is_staged, self._products = operands == "staged", []
        if operands == "multiplied":
            width, precision = sizes.w_hh[0], f"{problem.precision} to fp32"
            for terms in sizes.x[-1], problem.hidden:
                shape, strides = (sizes.sequences, width, terms), (terms, terms, 2 * width)
                self._products.append(cublas.Product(precision, "NT", shape, strides))
        self._stage = ForwardStaging(sizes, problem, self.tokens, is_staged)
        chosen = tiling.forward(chip, problem, sizes, operands)
        depth = chosen.depth // (2 if is_staged and problem.precision == "tf32" else problem.stored_bytes)
        lengths = *self._stage.widths, *self._stage.terms
        self._launch = self.launcher(forward_step, chosen, (), *lengths, depth, chosen.splits)

    def __call__(
        self, x: Tensor, weights: Weights, states: Sequence[Tensor | None], order: Tensor | None, layout: Tensor | None
    ) -> list[Tensor]:
        y, rows = x.new_empty(self._shapes[0]), x.new_empty(self._shapes[1]) if self.sizes.save else None
        given = [x, *_by_kind(weights)]
        given[:5], old_h, scales = self._stage(given[:5], states[0], order)
        if self._products:
            given[:5] = self._multiply(given[0], weights, states[0]), None, None, None, None
        carried = None if self.is_single else x.new_empty(self.state, dtype=torch.float32)
        self._launch.steps(range(self.sizes.steps), *given, *states, order, layout, y, rows, carried, old_h, *scales)
        return [y] if rows is None else [y, rows]

    def _multiply(self, x: Tensor, weights: Weights, h0: Tensor | None) -> Tensor:
        sums = x.new_empty(*self.state[:2], 2, self.sizes.w_hh[0], dtype=torch.float32)

        def multiply(kind: int, lefts: Iterable[Tensor], workspace: Tensor | None = None) -> None:
            for left, own, out in zip(lefts, weights, sums[:, 0, kind], strict=True):
                self._products[kind](left.data_ptr(), own[kind].data_ptr(), out.data_ptr(), workspace=workspace)

        of_x = functools.partial(multiply, 0, [x] * len(weights))
        if h0 is None:
            of_x()
        else:
            of_h = functools.partial(multiply, 1, h0, cublas.workspace(x))
            side_by_side(driver.current_stream(x.device), of_h, of_x)
        return sums


class Backward(Pass):
    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip, device: torch.device) -> None:
        super().__init__(sizes, problem, chip)
        (width, hidden), dz_rows, self._device = sizes.w_hh, staged.dz_rows(self.tokens), device
        directions, batch = sizes.directions, sizes.sequences
        self._is_scaled = problem.precision == "tf32" and not self.is_single
        self._dz = directions, dz_rows, padded(4 * hidden) if self._is_scaled else 4 * hidden
        self._operand, self._product = (directions, batch, padded(width)), (directions, batch, padded(hidden))
        depth, columns = self._operand[2], self._product[2]
        precision = f"{'fp16' if self._is_scaled else problem.precision} to fp32"
        if self.is_single:
            self._multiply = cublas.Product(precision, "NN", (batch, hidden, width), (depth, hidden, columns))
        else:
            self._w_hh = Transposing(problem, width, hidden, directions)
            apart = directions, batch * depth, columns * depth, batch * columns
            self._multiply = cublas.Product(precision, "NT", (batch, columns, depth), (depth, depth, columns), apart)
        chosen = tiling.backward(hidden, self._is_scaled)
        self._launches = {
            n: self.launcher(backward_step, chosen, [dz_rows, n], self._dz[2], depth, columns) for n in {1, batch}
        }
        operands = products.Operands(problem, self.tokens, sizes.x[-1], sizes.row, directions, device)
        self._gradients: Any = (
            ScaledGradients(operands) if self._is_scaled else Gradients(operands, chip.architecture, offers_biases=True)
        )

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
        dz = self._zero_padded(x, self._dz, 4 * self.problem.hidden)
        dz_scales = x.new_empty(self._dz[:2]) if self._is_scaled else None
        dy, batch = (None, 1) if dy is None else as_it_lies(dy)
        w_hh = [own[1] for own in weights]
        recur = self._recurrence(self._launches[batch], x, w_hh, (saved, dy, *states, order, layout, dz), dz_scales)
        stream, wants_dh0 = driver.current_stream(self._device), states[2] is not None

        def gradients() -> tuple[Tensor, list[Tensor]]:
            if self._is_scaled:
                return self._gradients(x, weights, saved, dz, dz_scales, wants_dx, wants_dw)
            d_biases = [self._biases(own) if len(weights[0]) > 2 else [] for own in dz]
            return self._gradients(stream, x, weights, saved.data_ptr(), dz.data_ptr(), d_biases, wants_dx, wants_dw)

        if self.is_single and wants_dh0:
            recur([0], None)
            return side_by_side(stream, functools.partial(recur, [1], cublas.workspace(x)), gradients)
        recur(range(self.sizes.steps + wants_dh0), None)
        del recur  # It holds memory.
        return gradients()

    def _recurrence(
        self, launch: Launch, x: Tensor, w_hh: list[Tensor], tensors: Sequence[Any], dz_scales: Tensor | None
    ) -> Callable[[Iterable[int], Tensor | None], None]:
        """What runs some of the steps, given a workspace for cuBLAS or none. One after the last gives dh0."""
        operand = product = w_scales = None
        calls: list[tuple[Tensor, ...]] = []
        if not self.is_single or tensors[4] is not None:
            operand = self._zero_padded(x, self._operand, self.sizes.w_hh[0])
            product = x.new_empty(self._product, dtype=torch.float32)
            if self.is_single:
                calls = list(zip(operand, w_hh, product, strict=True))
            else:
                transposed, w_scales = self._w_hh(w_hh)
                calls = [(operand, transposed, product)]
        carried = x.new_empty(self.state, dtype=torch.float32)

        def between_products(steps: Iterable[int], workspace: Tensor | None) -> Iterator[int]:
            for step in steps:
                for left, right, out in calls if step else ():
                    self._multiply(left.data_ptr(), right.data_ptr(), out.data_ptr(), workspace=workspace)
                yield step

        return lambda *these: launch.steps(
            between_products(*these), *tensors, carried, operand, product, dz_scales, w_scales
        )

    def _zero_padded(self, like: Tensor, shape: tuple[int, int, int], width: int) -> Tensor:
        allocate = like.new_zeros if shape[2] > width else like.new_empty
        return allocate(shape, dtype=torch.float16 if self._is_scaled else like.dtype)

    def _biases(self, dz: Tensor) -> list[Tensor]:
        if self._gradients.sums_biases:
            return [dz.new_empty(self.sizes.w_hh[0]) for _ in range(2)]
        hidden, sums = self.problem.hidden, dz[: self.tokens].sum(0)
        if self.problem.cell == "lstm":
            return [sums, sums.clone()]
        return [sums[: 3 * hidden].clone(), torch.cat([sums[: 2 * hidden], sums[3 * hidden :]])]


def _by_kind(weights: Weights) -> list[Any]:
    """w_ih, w_hh, b_ih and b_hh, each for both directions, with None for one that is absent."""
    own, reverse = [(*group, None, None, None, None)[:4] for group in (*weights, ())[:2]]
    return [tensor for pair in zip(own, reverse, strict=True) for tensor in pair]
