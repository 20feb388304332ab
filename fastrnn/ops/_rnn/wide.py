"""A plain layer's launches for a wide batch, on a generated kernel for each direction in turn.

They take, save and give what those of passes.py do, so forward and backward need not be of one kind.
"""

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import driver
from . import products, staged
from .chip import Chip
from .generated import launch, plan
from .generated.schedule import Schedule
from .generated.tiling import Layout
from .passes import Gradients, Sizes, Weights
from .tiling import VECTOR, Problem, round_up
from .written import cores

Tensors = dict[str, Tensor | None]


def layout(chip: Chip, problem: Problem, sizes: Sizes, is_backward: bool) -> Layout | None:
    kind = "backward" if is_backward else "forward" if sizes.save else "inference"
    return _layout(chip, problem, kind, sizes.row, sizes.directions, plan.rounded(sizes.sequences))


@functools.lru_cache(maxsize=4096)
def _layout(chip: Chip, problem: Problem, kind: cores.Kind, row: int, directions: int, batch: int) -> Layout | None:
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(problem.precision, torch.float32)
    spec = cores.Spec(problem.cell, dtype, problem.hidden, 0, 1, has_bias=True, has_cut=False, has_padding=False)
    strides = dict.fromkeys(spec.saved(), row) | dict.fromkeys(["y", "dy"], directions * problem.hidden)
    strides |= dict.fromkeys(["d_gates", "d_n_of_h"], _dz_width(problem))
    strides |= {"dz_scales": 1} if problem.precision == "tf32" else {}
    layouts = plan.wide_layouts(chip, Schedule(cores.write(spec, kind, 1, strides)), problem.precision, batch)
    return min(layouts, key=lambda each: plan.step_ns(chip, each, batch), default=None)


def _dz_width(problem: Problem) -> int:
    return round_up(4 * problem.hidden, VECTOR // 2 if problem.precision == "tf32" else 1)


class Pass:
    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip, device: torch.device, is_backward: bool) -> None:
        self.sizes, self.problem, self.device, self._is_backward = sizes, problem, device, is_backward
        self.operands = products.Operands(
            problem, math.prod(sizes.x[:-1]), sizes.x[-1], sizes.row, sizes.directions, device
        )
        chosen = layout(chip, problem, sizes, is_backward)
        assert chosen is not None
        self._kernel = launch.compiled(chip, chosen, device)

    def recur(
        self, direction: int, w_hh: Tensor, rows: Tensor, states: Sequence[Tensor | None], tensors: Tensors
    ) -> None:
        schedule, (width, hidden) = self._kernel.layout.schedule, self.sizes.w_hh
        starts = {"gates": 0, "old_c": width, "n_of_h": width, "old_h": width + hidden}
        tensors |= {name: rows[direction].view(-1)[start:] for name, start in starts.items()}
        for name, state in zip(("first_h", "first_c", "last_h", "last_c"), states, strict=True):
            tensors[name] = None if state is None else state[direction]
        order = launch.REVERSED if direction != self._is_backward else launch.FORWARD
        arrays = [tensors.get(array.name) for array in (*schedule.inputs, *schedule.outputs)]
        self._kernel(self.sizes.steps, self.sizes.sequences, order, [w_hh if self._is_backward else w_hh.mT], arrays)


class Forward(Pass):
    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip, device: torch.device) -> None:
        super().__init__(sizes, problem, chip, device, is_backward=False)
        self._gates = staged.gates(self.operands)

    def __call__(
        self, x: Tensor, weights: Weights, states: Sequence[Tensor | None], order: None, layout: None
    ) -> list[Tensor]:
        x, sizes, w_ih = x.contiguous(), self.sizes, [own[0].data_ptr() for own in weights]
        y, rows = x.new_empty(sizes.result_shapes()[0]), x.new_empty(sizes.directions, *sizes.x[:-1], sizes.row)
        self._gates(driver.current_stream(self.device), x, x.data_ptr(), w_ih, [own.data_ptr() for own in rows])
        for direction, own in enumerate(weights):
            tensors: Tensors = dict(zip(("b_ih", "b_hh"), own[2:], strict=False))
            self.recur(direction, own[1], rows, states, tensors | {"y": y.view(-1)[direction * sizes.w_hh[1] :]})
        return [y, rows] if sizes.save else [y]


class Backward(Pass):
    def __init__(self, sizes: Sizes, problem: Problem, chip: Chip, device: torch.device) -> None:
        super().__init__(sizes, problem, chip, device, is_backward=True)
        self._is_scaled = problem.precision == "tf32"
        self._dz = sizes.directions, staged.dz_rows(self.operands.tokens), _dz_width(problem)
        self._gradients: Any
        if self._is_scaled:  # That module loads Triton.
            self._gradients = importlib.import_module(".stepwise.gradients", __package__).ScaledGradients(self.operands)
        else:
            self._gradients = Gradients(self.operands, chip.architecture)

    def __call__(
        self,
        x: Tensor,
        weights: Weights,
        states: Sequence[Tensor | None],
        order: None,
        layout: None,
        saved: Tensor,
        dy: Tensor | None,
        wants_dx: bool,
        wants_dw: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        sizes, (width, hidden), d_biases = self.sizes, self.sizes.w_hh, []
        allocate = x.new_zeros if self._dz[2] > 4 * hidden else x.new_empty
        dz = allocate(self._dz, dtype=torch.float16 if self._is_scaled else x.dtype)
        dz_scales, dy = x.new_empty(self._dz[:2]) if self._is_scaled else None, None if dy is None else dy.contiguous()
        # An LSTM's two biases have the same gradient.
        has_terms = len(weights[0]) > 2 and not self._is_scaled
        names = ["d_b_ih", "d_b_hh"][: has_terms * (1 if self.problem.cell == "lstm" else 2)]
        for direction, own in enumerate(weights):
            terms = {name: x.new_empty(sizes.sequences, width, dtype=torch.float32) for name in names}
            tensors: Tensors = {"d_gates": dz[direction], "d_n_of_h": dz[direction].view(-1)[3 * hidden :], **terms}
            tensors["dz_scales"] = None if dz_scales is None else dz_scales[direction]
            tensors["dy"] = None if dy is None else dy.view(-1)[direction * hidden :]
            self.recur(direction, own[1], saved, states, tensors)
            sums = [each.sum(0).to(x.dtype) for each in terms.values()]
            d_biases.append([*sums, sums[0].clone()] if len(sums) == 1 else sums)
        if self._is_scaled:
            found = self._gradients(x, weights, saved, dz, dz_scales, wants_dx, wants_dw)
        else:
            stream = driver.current_stream(self.device)
            found = self._gradients(stream, x, weights, saved.data_ptr(), dz.data_ptr(), d_biases, wants_dx, wants_dw)
        return found[0], found[1]
