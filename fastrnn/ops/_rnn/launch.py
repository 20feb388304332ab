"""One layer as an operation: its arguments and results, and the memory for them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.memory import stored
from . import packing, passes, precision

# Arguments starts with this many floating tensors.
_FLOATING = 11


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
        """The fields of passes.Sizes. They come from shapes where those tell, since the compiler sees no values."""
        shape, batch_sizes = self.x.shape, self.batch_sizes
        if batch_sizes is None:
            steps, sequences, _ = shape
        elif self.order is not None:
            steps, sequences = batch_sizes.shape[0], self.order.shape[0]
        else:
            steps, sequences = batch_sizes.shape[0], int(batch_sizes[0]) if self.h0 is None else self.h0.shape[1]
        return self.cell, shape, self.w_hh.shape, 1 if self.w_hh_reverse is None else 2, steps, sequences, self.save


SCHEMA = ", ".join(
    f"{ {Tensor: 'Tensor', str: 'str', bool: 'bool'}.get(kind, 'Tensor?') } {name}"
    for name, kind in Arguments.__annotations__.items()
)


def allocate(*values: Any) -> list[Tensor]:
    """The results of passes.Sizes and then, if saving, any packed layout."""
    a = Arguments(*values)
    sizes = passes.Sizes(*a.sizes())
    results = [a.x.new_empty(shape) for shape in sizes.result_shapes()]
    if a.save and a.batch_sizes is not None:
        results.append(a.x.new_empty(sizes.sequences + sizes.steps, dtype=torch.int32))
    return results


def forward(*values: Any) -> list[Tensor]:
    a = tuple.__new__(Arguments, values)
    x, layout = a.x, None
    run = _prepared(passes.Forward, a.sizes(), a.precision or precision.current(x.dtype), x.device)
    if a.batch_sizes is not None:
        layout = packing.layout(a.batch_sizes, len(x), run.sizes.sequences, x.device)
    _held, given = _addresses((*values[: _FLOATING + 1], layout))
    results, scratch = [x.new_empty(*shape) for shape in run.result_shapes], x.new_empty(run.scratch_elements)
    run(x, given, [result.data_ptr() for result in results], scratch.data_ptr())
    return [*results, layout] if a.save and layout is not None else results


def backward(grads: list[Tensor | None], results: list[Tensor], *values: Any) -> list[Tensor]:
    a = tuple.__new__(Arguments, values)
    x, (saved, layout, *_) = a.x, (*results, None)
    run = _prepared(passes.Backward, a.sizes(), a.precision or precision.current(x.dtype), x.device)
    grads = [None if grad is None else stored(grad) for grad in grads]
    _held, given = _addresses((x if a.wants_dw else None, *values[3 : _FLOATING + 1], layout, saved, *grads, None))
    others = a.h0, a.c0, a.b_ih, a.b_ih_reverse, a.b_hh, a.b_hh_reverse
    found, places = _addresses([None if tensor is None else x.new_empty(tensor.shape) for tensor in others])
    scratch = x.new_empty(run.scratch_elements)
    dx, dw = run(x, given, places, scratch.data_ptr(), a.wants_dx, a.wants_dw)
    in_order = [dx, *found[:2], *dw[0], *found[2::2], *(dw[1] if len(dw) == 2 else ()), *found[3::2]]
    return [gradient for gradient in in_order if gradient is not None]


@functools.lru_cache(maxsize=4096)
def _prepared(kind: type[passes.Pass], sizes: tuple[Any, ...], declared: str, device: torch.device) -> Any:
    return kind(passes.Sizes(*sizes), declared, device)


def _addresses(tensors: Sequence[Tensor | None]) -> tuple[list[Tensor | None], list[int]]:
    """Contiguous tensors, which the caller must hold until its launches are queued, and their addresses or 0."""
    held = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    return held, [0 if tensor is None else tensor.data_ptr() for tensor in held]
