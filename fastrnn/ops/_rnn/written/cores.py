"""A step of each cell, forward and backward, as a core. Values are float32, and only stores round.

An array's row holds the directions side by side. So a kernel with one head serves the second direction too, if each
array starts one direction's width further on.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch

from ..generated.core import Array, Carry, Core, Place, Product, Reduction, Store, Value, apply, carried

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
Kind = Literal["inference", "forward", "backward"]


class Spec(NamedTuple):
    """What a layer's kernels depend on."""

    cell: str
    dtype: torch.dtype
    hidden: int
    projection: int  # 0 for none
    directions: int
    has_bias: bool
    has_cut: bool
    has_padding: bool

    @property
    def width(self) -> int:
        """Of h."""
        return self.projection or self.hidden

    @property
    def gates(self) -> int:
        """The width of them all."""
        return GATES[self.cell] * self.hidden

    def saved(self) -> dict[str, int]:
        """The arrays that forward leaves for backward, with one direction's width. They hold what cells.cuh lists."""
        own = {"lstm": ["old_c"], "gru": ["n_of_h"]}.get(self.cell, []) + ["unprojected"] * bool(self.projection)
        return {"gates": self.gates, "old_h": self.width, **dict.fromkeys(own, self.hidden)}


def write(spec: Spec, kind: Kind, heads: int, strides: Mapping[str, int] | None = None) -> Core:
    """With `strides`, those arrays are parts of wider ones, and any array may be missing.

    If they name "dz_scales", the gates' gradients are stored in fp16, in units of that.
    """
    step = _Step(spec, heads, kind == "forward", strides or {})
    forward, backward = _CELLS.get(spec.cell, (_rnn, _rnn_backward))
    (backward if kind == "backward" else forward)(step)
    return Core(heads, step.carries, step.stores)


class _Step:
    """Arrays and products bear the names of the tensors that a launch gives them."""

    def __init__(self, spec: Spec, heads: int, saves: bool, strides: Mapping[str, int]) -> None:
        self.spec, self._heads, self._saves, self._strides = spec, heads, saves, strides
        self.scales_dz = "dz_scales" in strides
        self.carries: list[Carry] = []
        self.stores: list[Store] = []
        self._cut = self._flag("cut") if spec.has_cut else None
        self._valid = self._flag("valid") if spec.has_padding else None

    def load(self, name: str, units: int, parts: int = 1, by_step: bool = True, shared: bool = False) -> list[Value]:
        array = self._array(name, self.spec.dtype, parts * units, by_step, not shared)
        return [array.load(place, units).to(torch.float32) for place in self._places(units, parts, parts * units)]

    def store(
        self,
        name: str,
        *values: Value,
        when: Literal["step", "last", "total"] = "step",
        dtype: torch.dtype | None = None,
    ) -> None:
        units, dtype = values[0].units, dtype or self.spec.dtype
        array = self._array(name, dtype, len(values) * units, when == "step")
        places = self._places(units, len(values), len(values) * units)
        self.stores += [Store(array, place, value, units, when) for place, value in zip(places, values, strict=True)]

    def save(self, name: str, *values: Value) -> None:
        if self._saves:
            self.store(name, *values)

    def multiply(self, name: str, operands: Sequence[Value], units: int, parts: int = 1) -> list[Value]:
        rows = self._places(operands[0].units, len(operands), 0)
        product = Product(name, list(operands), operands[0].units, rows, units, Place(0, 1))
        return [product.result(place) for place in self._places(units, parts, 0)]

    def biased(self, name: str, values: list[Value]) -> list[Value]:
        if not self.spec.has_bias:
            return values
        return _sums(values, self.load(name, self.spec.hidden, len(values), by_step=False, shared=True))

    def carry(self, state: Value, following: Value) -> None:
        """Padding leaves a state as it was."""
        (first,) = self.load(f"first_{state.name}", state.units, by_step=False)
        if self._valid is not None:
            following = apply("where", self._valid, following, state)
        self.carries.append(Carry(state, first, following))
        self.store(f"last_{state.name}", state, when="last")

    def cut(self, x: Value) -> Value:
        """A factor of zero would not stop a NaN."""
        return x if self._cut is None else apply("where", self._cut, 0.0, x)

    def unpadded(self, *values: Value) -> list[Value]:
        return [x if self._valid is None else apply("where", self._valid, x, 0.0) for x in values]

    def _array(self, name: str, dtype: torch.dtype, width: int, by_step: bool, by_sequence: bool = True) -> Array:
        width = self._strides.get(name, self.spec.directions * width)
        return Array(name, dtype, width, by_step, by_sequence, is_optional=bool(self._strides))

    def _flag(self, name: str) -> Value:
        return Array(name, torch.bool, self.spec.directions, True).load(Place(0, 1), 0)

    def _places(self, units: int, parts: int, jump: int) -> list[Place]:
        """Of parts that lie side by side, and `jump` further on for the second head."""
        rest = (units, jump) if self._heads > 1 and jump != units else ()
        return [Place(part * units, 1, *rest) for part in range(parts)]


def _lstm(step: _Step) -> None:
    spec = step.spec
    h, c = _state("h", spec.width), _state("c", spec.hidden)
    old_h, old_c = step.cut(h), step.cut(c)
    i, f, g, o = _activated(*(sums := _gate_sums(step, old_h)))
    new_c = f * old_c + i * g
    new_h = o * _tanh(new_c)
    if spec.projection:
        step.save("unprojected", new_h)
        (new_h,) = step.multiply("w_hr", [new_h], spec.projection)
    step.save("gates", *sums)
    step.save("old_c", old_c)
    _finish(step, h, old_h, new_h)
    step.carry(c, new_c)


def _lstm_backward(step: _Step) -> None:
    spec = step.spec
    (dh, d_new_h), dc = _gradient_of_h(step), _state("c", spec.hidden)
    (i, f, g, o), (old_c,) = _activated(*step.load("gates", spec.hidden, 4)), step.load("old_c", spec.hidden)
    if spec.projection:
        step.store("d_projected", *step.unpadded(d_new_h))
        (d_new_h,) = step.multiply("w_hr", [d_new_h], spec.hidden)
    squashed = _tanh(f * old_c + i * g)
    # The factors in brackets need no gradient, so they are ready before it arrives.
    d_new_c = dc + d_new_h * (o * _tanh_slope(squashed))
    d_gates = step.unpadded(
        d_new_c * (g * _sigmoid_slope(i)),
        d_new_c * (old_c * _sigmoid_slope(f)),
        d_new_c * (i * _tanh_slope(g)),
        d_new_h * (squashed * _sigmoid_slope(o)),
    )
    step.carry(dh, step.cut(_through_weights(step, d_gates, d_gates)))
    step.carry(dc, step.cut(d_new_c * f))


def _gru(step: _Step) -> None:
    hidden = step.spec.hidden
    h = _state("h", hidden)
    old_h = step.cut(h)
    r_of_x, z_of_x, n_of_x = step.biased("b_ih", step.load("gates", hidden, 3))
    r_of_h, z_of_h, n_of_h = step.biased("b_hh", step.multiply("w_hh", [old_h], hidden, 3))
    sums = r_of_x + r_of_h, z_of_x + z_of_h, n_of_x
    _, z, n = _gru_gates(*sums, n_of_h)
    step.save("gates", *sums)
    step.save("n_of_h", n_of_h)
    _finish(step, h, old_h, (1 - z) * n + z * old_h)


def _gru_backward(step: _Step) -> None:
    hidden = step.spec.hidden
    dh, d_new_h = _gradient_of_h(step)
    (old_h,), (n_of_h,) = step.load("old_h", hidden), step.load("n_of_h", hidden)
    r, z, n = _gru_gates(*step.load("gates", hidden, 3), n_of_h)
    to_n = (1 - z) * _tanh_slope(n)
    factors = to_n * n_of_h * _sigmoid_slope(r), (old_h - n) * _sigmoid_slope(z), to_n, to_n * r
    dr, dz, dn, dn_of_h = step.unpadded(*(d_new_h * factor for factor in factors))
    step.carry(dh, step.cut(_through_weights(step, [dr, dz, dn], [dr, dz, dn_of_h]) + d_new_h * z))


def _rnn(step: _Step) -> None:
    h = _state("h", step.spec.hidden)
    old_h = step.cut(h)
    (total,) = _gate_sums(step, old_h)
    new_h = _tanh(total) if step.spec.cell == "rnn_tanh" else apply("maximum", total, 0.0)
    step.save("gates", new_h)
    _finish(step, h, old_h, new_h)


def _rnn_backward(step: _Step) -> None:
    (dh, d_new_h), (new_h,) = _gradient_of_h(step), step.load("gates", step.spec.hidden)
    if step.spec.cell == "rnn_tanh":
        d_gates = step.unpadded(d_new_h * _tanh_slope(new_h))
    else:
        d_gates = step.unpadded(apply("where", apply("le", new_h, 0.0), 0.0, d_new_h))
    step.carry(dh, step.cut(_through_weights(step, d_gates, d_gates)))


_CELLS = {"lstm": (_lstm, _lstm_backward), "gru": (_gru, _gru_backward)}


def _activated(*sums: Value) -> tuple[Value, ...]:
    i, f, g, o = sums
    return _sigmoid(i), _sigmoid(f), _tanh(g), _sigmoid(o)


def _gru_gates(*sums: Value) -> tuple[Value, ...]:
    r, z, n_of_x, n_of_h = sums
    r = _sigmoid(r)
    return r, _sigmoid(z), _tanh(n_of_x + r * n_of_h)


def _gate_sums(step: _Step, old_h: Value) -> list[Value]:
    hidden, count = step.spec.hidden, GATES[step.spec.cell]
    of_x = step.load("gates", hidden, count)
    if step.spec.has_bias:
        of_x = _sums(of_x, step.biased("b_hh", step.load("b_ih", hidden, count, by_step=False, shared=True)))
    return _sums(of_x, step.multiply("w_hh", [old_h], hidden, count))


def _finish(step: _Step, h: Value, old_h: Value, new_h: Value) -> None:
    step.save("old_h", old_h)
    step.store("y", new_h)
    step.carry(h, new_h)


def _gradient_of_h(step: _Step) -> tuple[Value, Value]:
    """What the later steps hand back, and that with y's gradient."""
    dh = _state("h", step.spec.width)
    return dh, dh + step.load("dy", dh.units)[0]


def _through_weights(step: _Step, of_x: list[Value], of_h: list[Value]) -> Value:
    """From the gradients of the two products to that of the old h."""
    stored, dtype = [*of_x, *(x for x in of_h if x not in of_x)], None
    if step.scales_dz:
        # What is not finite should not flush the rest to zero.
        sizes = [apply("where", apply("lt", size := apply("abs", x), math.inf), size, 0.0) for x in of_x]
        largest = Reduction("max", sizes, step.spec.hidden).result()
        step.store("dz_scales", apply("scale", largest))
        factor = apply("inverse_scale", largest)
        stored, dtype = [x * factor for x in stored], torch.float16
    elif step.spec.has_bias:
        step.store("d_b_ih", *of_x, when="total", dtype=torch.float32)
        step.store("d_b_hh", *of_h, when="total", dtype=torch.float32)
    step.store("d_gates", *stored[: len(of_x)], dtype=dtype)
    if len(stored) > len(of_x):
        step.store("d_n_of_h", stored[-1], dtype=dtype)
    return step.multiply("w_hh", of_h, step.spec.width)[0]


def _state(name: str, units: int) -> Value:
    return carried(name, torch.float32, units)


def _sums(left: list[Value], right: list[Value]) -> list[Value]:
    return [a + b for a, b in zip(left, right, strict=True)]


def _sigmoid(x: Value) -> Value:
    return apply("sigmoid", x)


def _tanh(x: Value) -> Value:
    return apply("squash", x)


def _sigmoid_slope(y: Value) -> Value:
    return y * (1 - y)


def _tanh_slope(y: Value) -> Value:
    return 1 - y * y
