"""One layer on padded input as a differentiable operation: its arguments and results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.autograd import UNGRAPHED, differentiable
from ..._runtime.memory import dense
from .. import loop, precision
from . import passes
from .cores import GATES, Kind, Spec

# Arguments starts with this many floating tensors, and this many of any dtype.
_FLOATING, _TENSORS = 8, 10


class Arguments(NamedTuple):
    """Each weight holds the directions one above the other. The flags are [T, B, directions]."""

    x: Tensor
    first_h: Tensor | None
    first_c: Tensor | None
    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_hr: Tensor | None
    cut: Tensor | None
    valid: Tensor | None
    cell: str
    directions: int
    precision: str  # Empty in compiled code, which must read the switch each time that it runs.
    save: bool
    wants_dx: bool
    wants_dw: bool

    def spec(self) -> Spec:
        rows, width = self.w_hh.shape
        sizes = rows // (self.directions * GATES[self.cell]), 0 if self.w_hr is None else width, self.directions
        return Spec(
            self.cell, self.x.dtype, *sizes, self.b_ih is not None, self.cut is not None, self.valid is not None
        )

    def prepared(self, kind: Kind) -> Any:
        x = self.x
        return _prepared(self.spec(), kind, self.precision or precision.current(x.dtype), x.shape, x.device)


_TYPES = {Tensor: "Tensor", str: "str", int: "int", bool: "bool"}
_SCHEMA = ", ".join(f"{_TYPES.get(kind, 'Tensor?')} {name}" for name, kind in Arguments.__annotations__.items())


def _allocate(*values: Any) -> list[Tensor]:
    a = Arguments(*values)
    spec, (steps, batch, _) = a.spec(), a.x.shape
    widths = spec.width, *(spec.saved().values() if a.save else ())
    y, *saved = (a.x.new_empty(steps, batch, a.directions * width) for width in widths)
    state = (spec.width, spec.hidden) if a.cell == "lstm" else (spec.width,)
    return [y, *(a.x.new_empty(a.directions, batch, width) for width in state), *saved]


def _forward(*values: Any) -> list[Tensor]:
    a = Arguments(*values)
    results: list[Tensor] = a.prepared("forward" if a.save else "inference")(_named(a._fields[:_TENSORS], values))
    return results


def _backward(grads: list[Tensor | None], results: list[Tensor], *values: Any) -> list[Tensor]:
    a = Arguments(*values)
    run = a.prepared("backward")
    tensors = _named(a._fields[:_TENSORS], (a.x, None, None, *values[3:]))
    tensors |= _named(("dy", "first_h", "first_c"), grads) | _named(list(run.spec.saved()), results)
    found = run(tensors, a.wants_dx, a.wants_dw)
    return [found[name] for name, value in zip(a._fields[:_FLOATING], values, strict=False) if value is not None]


def _composite(*values: Any) -> list[Tensor]:
    a = Arguments(*values)
    weights = [weight.chunk(a.directions) for weight in values[3:_FLOATING] if weight is not None]
    state = [part for part in (a.first_h, a.first_c) if part is not None] or None
    return loop.padded(a.cell, a.x, state, list(zip(*weights, strict=True)), a.cut, a.valid)


def _named(names: Sequence[str], tensors: Sequence[Any]) -> passes.Tensors:
    return {name: dense(tensor) for name, tensor in zip(names, tensors, strict=False) if tensor is not None}


@functools.lru_cache(maxsize=4096)
def _prepared(spec: Spec, kind: Kind, declared: str, shape: tuple[int, int, int], device: torch.device) -> passes.Pass:
    return (passes.Backward if kind == "backward" else passes.Forward)(spec, kind, declared, shape, device)


def _operation(name: str, outputs: int) -> Callable[..., Sequence[Tensor]]:
    return differentiable(
        name,
        _SCHEMA,
        outputs=outputs,
        forward=_forward,
        backward=_backward,
        allocate=_allocate,
        keep=lambda tensors, results: [*tensors, *results[outputs:]],
        composite=_composite,
        replays=True,
        tags=UNGRAPHED,
    )


with_two_states, with_one_state = _operation("lstm_layer", 3), _operation("rnn_layer", 2)
