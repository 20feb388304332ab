"""A layer's launches, forward and backward. Tensors go by the names that the cores give them."""

import functools

import torch
from torch import Tensor

from .. import chip
from ..generated import launch
from . import choice
from .cores import Kind, Spec
from .products import Product

Tensors = dict[str, Tensor]


class Pass:
    """What follows from the sizes, which is worked out once."""

    def __init__(
        self, spec: Spec, kind: Kind, precision: str, shape: tuple[int, int, int], device: torch.device
    ) -> None:
        self.spec, self.kind, (self.steps, self.batch, self.inputs) = spec, kind, shape
        self.tokens = self.steps * self.batch
        if self.tokens > launch.MOST_TOKENS:
            raise RuntimeError(f"the input must have at most {launch.MOST_TOKENS} tokens, got {self.tokens}")
        found = chip.describe(device)
        if isinstance(found, str) or not (layout := choice.layout(found, spec, kind, precision, self.batch)):
            raise RuntimeError(
                f"no kernel takes hidden size {spec.hidden} in {precision} on {device}; "
                "if the TF32 switch has changed since torch.compile ran, compile again"
            )
        self._schedule = layout.schedule
        self._kernel = launch.compiled(found, layout, device)
        self._target = precision, spec.dtype, device, found.architecture

    def product(self, form: str, shape: tuple[int, int, int], strides: tuple[int, int, int]) -> Product:
        return Product(form, shape, strides, *self._target)

    def by_token(self, like: Tensor, width: int) -> Tensor:
        return like.new_empty(self.steps, self.batch, self.spec.directions * width)

    def recur(self, tensors: Tensors) -> list[Tensor]:
        """Returns the last state. States come and go as [directions, B, width]."""
        spec, schedule, x = self.spec, self._schedule, tensors["gates"]
        directions, is_backward, lasts = spec.directions, self.kind == "backward", []
        for name, width in [("h", spec.width), ("c", spec.hidden)][: 2 if spec.cell == "lstm" else 1]:
            first, shape = tensors.get(f"first_{name}"), (self.batch, directions, width)
            tensors[f"first_{name}"] = x.new_zeros(shape) if first is None else _swapped(first)
            tensors[f"last_{name}"] = x.new_empty(shape if directions == 2 else (1, self.batch, width))
            lasts.append(tensors[f"last_{name}"])

        matrices = [tensors[product.name] for product in schedule.products]
        matrices = [matrix.view(directions, -1, matrix.shape[1]) for matrix in matrices]
        if not is_backward:
            matrices = [matrix.mT for matrix in matrices]
        arrays = [*schedule.inputs, *schedule.outputs]
        given = [tensors[array.name] for array in arrays]
        # Backward takes each direction the other way.
        flip = launch.REVERSED if is_backward else 0
        if schedule.core.heads == 2:
            self._kernel(self.steps, self.batch, launch.BOTH_WAYS ^ flip, matrices, given)
        else:
            self._kernel(self.steps, self.batch, launch.FORWARD ^ flip, matrices, given)
            if directions == 2:
                given = [tensor.view(-1)[array.width // 2 :] for tensor, array in zip(given, arrays, strict=True)]
                self._kernel(self.steps, self.batch, launch.REVERSED ^ flip, [each[1:] for each in matrices], given)
        return lasts if directions == 1 else [_swapped(last) for last in lasts]


class Forward(Pass):
    @functools.cached_property
    def _gates(self) -> Product:
        gates = self.spec.directions * self.spec.gates
        return self.product("NT", (self.tokens, gates, self.inputs), (self.inputs, self.inputs, gates))

    def __call__(self, tensors: Tensors) -> list[Tensor]:
        """y, the final state and whatever is saved."""
        x, saves = tensors["x"], self.kind == "forward"
        widths = self.spec.saved() if saves else {"gates": self.spec.gates}
        own = {name: self.by_token(x, width) for name, width in widths.items()}
        self._gates(x, x.data_ptr(), tensors["w_ih"].data_ptr(), own["gates"].data_ptr())
        y = self.by_token(x, self.spec.width)
        return [y, *self.recur({**tensors, **own, "y": y}), *(own.values() if saves else ())]


class Backward(Pass):
    @functools.cached_property
    def _dx(self) -> Product:
        gates = self.spec.directions * self.spec.gates
        return self.product("NN", (self.tokens, self.inputs, gates), (gates, self.inputs, self.inputs))

    @functools.cached_property
    def _dw(self) -> list[tuple[Product, list[tuple[str, int]]]]:
        """Each product, with the tensor and the byte at which its left, right and result start."""
        spec, size, found = self.spec, self.spec.dtype.itemsize, []
        directions, gates, hidden, width = spec.directions, spec.gates, spec.hidden, spec.width
        shape, strides = (directions * gates, self.inputs, self.tokens), (directions * gates, self.inputs, self.inputs)
        found.append((self.product("TN", shape, strides), [("d_gates", 0), ("x", 0), ("w_ih", 0)]))

        # The weight, its rows in all, the first and the count of these rows, the gradient and its width, the operand
        pieces = [("w_hh", gates, 0, 2 * hidden if spec.cell == "gru" else gates, "d_gates", gates, "old_h")]
        if spec.cell == "gru":
            pieces.append(("w_hh", gates, 2 * hidden, hidden, "d_n_of_h", hidden, "old_h"))
        if spec.projection:
            pieces.append(("w_hr", width, 0, width, "d_projected", width, "unprojected"))
        for weight, height, first, rows, gradient, row, operand in pieces:
            columns = spec.saved()[operand]
            strides = directions * row, directions * columns, columns
            product = self.product("TN", (rows, columns, self.tokens), strides)
            for way in range(directions):
                starts = {gradient: way * row, operand: way * columns, weight: (way * height + first) * columns}
                found.append((product, [(name, start * size) for name, start in starts.items()]))
        return found

    def __call__(self, tensors: Tensors, wants_dx: bool, wants_dw: bool) -> Tensors:
        """Gradients by name, unfilled if not wanted. The first state holds the final state's gradient."""
        spec, x = self.spec, tensors["x"]
        widths = {"d_gates": spec.gates, "d_n_of_h": spec.hidden * (spec.cell == "gru"), "d_projected": spec.projection}
        tensors |= {name: self.by_token(x, width) for name, width in widths.items() if width}
        if "dy" not in tensors:
            tensors["dy"] = self.by_token(x, spec.width).zero_()
        if spec.has_bias:
            terms = x.new_empty(2, self.batch, spec.directions * spec.gates, dtype=torch.float32)
            tensors["d_b_ih"], tensors["d_b_hh"] = terms.unbind()
        found = dict(zip(("first_h", "first_c"), self.recur(tensors), strict=False))
        if spec.has_bias:
            found["b_ih"], found["b_hh"] = terms.sum(1).to(x.dtype).unbind()

        found |= {name: x.new_empty(tensors[name].shape) for name in ("x", "w_ih", "w_hh", "w_hr") if name in tensors}
        if wants_dx:
            self._dx(x, tensors["d_gates"].data_ptr(), tensors["w_ih"].data_ptr(), found["x"].data_ptr())
        for product, (left, right, out) in self._dw if wants_dw else ():
            addresses = [tensors[name].data_ptr() + start for name, start in (left, right)]
            product(x, addresses[0], addresses[1], found[out[0]].data_ptr() + out[1])
        return found


def _swapped(state: Tensor) -> Tensor:
    return state.transpose(0, 1).contiguous()
