"""One layer as an operation that torch.compile can take: its arguments and results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import loop, packing, passes, precision, stack


class Arguments(NamedTuple):
    x: Tensor
    h0: Tensor | None
    c0: Tensor | None
    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_ih_reverse: Tensor | None
    w_hh_reverse: Tensor | None
    b_ih_reverse: Tensor | None
    b_hh_reverse: Tensor | None
    order: Tensor | None
    batch_sizes: Tensor | None
    cell: str
    precision: str  # Empty in compiled code, which must read the switch each time that it runs.
    save: bool
    wants_dx: bool
    wants_dw: bool

    def sizes(self) -> tuple[Any, ...]:
        """The fields of passes.Sizes."""
        shape, batch_sizes = self.x.shape, self.batch_sizes
        if batch_sizes is None:
            steps, sequences, _ = shape
        else:
            steps, sequences = batch_sizes.shape[0], count_sequences(batch_sizes, self.order, self.h0)
        return self.cell, shape, self.w_hh.shape, 1 if self.w_hh_reverse is None else 2, steps, sequences, self.save

    def call(self) -> stack.Call:
        declared = self.precision or precision.current(self.x.dtype)
        directions, steps, sequences, save = self.sizes()[3:]
        return stack.Call(self.cell, declared, 1, directions, steps, sequences, save, self.wants_dx, (self.wants_dw,))

    def weights(self) -> list[Any]:
        return [weight for weight in self[3:11] if weight is not None]


SCHEMA = ", ".join(
    f"{ {Tensor: 'Tensor', str: 'str', bool: 'bool'}.get(kind, 'Tensor?') } {name}"
    for name, kind in Arguments.__annotations__.items()
)


def count_sequences(batch_sizes: Tensor, order: Tensor | None, h0: Tensor | None) -> int:
    """From shapes where those tell, since the compiler sees no values."""
    return order.shape[0] if order is not None else int(batch_sizes[0]) if h0 is None else h0.shape[1]


def allocate(*values: Any) -> list[Tensor]:
    """The results of passes.Sizes and then, if saving, any packed layout."""
    a = Arguments(*values)
    sizes = passes.Sizes(*a.sizes())
    results = [a.x.new_empty(shape) for shape in sizes.result_shapes()]
    if a.save and a.batch_sizes is not None:
        results.append(a.x.new_empty(sizes.sequences + sizes.steps, dtype=torch.int32))
    return results


def forward(*values: Any) -> list[Tensor]:
    a, layout = Arguments(*values), None
    call = a.call()
    if a.batch_sizes is not None:
        layout = packing.layout(a.batch_sizes, len(a.x), call.sequences, a.x.device)
    results = stack.forward(*a[:3], a.order, layout, *a.weights(), call)
    return [*results, layout] if a.save and layout is not None else results


def composite(*values: Any) -> list[Tensor]:
    a = Arguments(*values)
    groups = [[weight for weight in group if weight is not None] for group in (a[3:7], a[7:11]) if group[0] is not None]
    state = [part for part in (a.h0, a.c0) if part is not None] or None
    y, final = loop.layer(a.cell, a.x, state, groups, a.batch_sizes, a.order)
    return [y, *final]


def backward(grads: list[Tensor | None], results: list[Tensor], *values: Any) -> list[Tensor]:
    a, (rows, layout, *_) = Arguments(*values), (*results, None)
    return stack.backward(grads, [rows], *a[:3], a.order, layout, *a.weights(), a.call())
