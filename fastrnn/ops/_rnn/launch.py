"""One layer, forward and backward. Every product that does not depend on the last step is one call to cuBLAS."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import chip, packing, plan, precision, recurrence
from .tiling import Problem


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
    batch_sizes: Tensor | None
    order: Tensor | None
    cell: str
    precision: str  # Empty in compiled code, which must read the switch each time that it runs.
    save: bool
    wants_dx: bool
    wants_dw: bool

    @property
    def directions(self) -> int:
        return 1 if self.w_hh_reverse is None else 2

    @property
    def sequences(self) -> int:
        """From shapes where they tell, since the compiler sees no values."""
        if self.batch_sizes is None:
            return self.x.shape[1]
        if self.order is not None:
            return self.order.shape[0]
        return int(self.batch_sizes[0]) if self.h0 is None else self.h0.shape[1]


SCHEMA = ", ".join(
    f"{ {Tensor: 'Tensor', str: 'str', bool: 'bool'}.get(kind, 'Tensor?') } {name}"
    for name, kind in Arguments.__annotations__.items()
)


def allocate(*values: Any) -> list[Tensor]:
    """y and the final state. Then, if saving: the sums z, the cell's extra value, old h, and any packed layout."""
    a = Arguments(*values)
    results = _outputs(a)
    if a.save:
        results += [_gates(a), *_saved(a)]
        if a.batch_sizes is not None:
            results.append(a.x.new_empty(a.sequences + a.batch_sizes.shape[0], dtype=torch.int32))
    return results


def forward(*values: Any) -> list[Tensor]:
    a = Arguments(*values)
    layout = None if a.batch_sizes is None else packing.layout(a.batch_sizes, len(a.x), a.sequences, a.x.device)
    chosen = _plan(a, backward=False)
    x, gates = a.x.flatten(0, -2), _gates(a)
    # The out= forms are also the ones that autocast leaves alone.
    with precision.products_in(chosen.tiling.problem.precision):
        for direction, w_ih in enumerate(_present(a.w_ih, a.w_ih_reverse)):
            torch.mm(x, w_ih.t(), out=gates[direction])

    outputs, saved = _outputs(a), _saved(a) if a.save else []
    given = _contiguous(a.b_ih, a.b_ih_reverse, a.b_hh, a.b_hh_reverse, a.h0, a.c0)
    _recur(a, chosen, layout, [*given, gates, *_padded(outputs, 3), *_padded(saved, 2)])
    return outputs + _present(gates, *saved, layout) if a.save else outputs


def backward(grads: list[Tensor | None], results: list[Tensor], *values: Any) -> list[Tensor]:
    a = Arguments(*values)
    gates, extra, old_h, *layout = results
    directions, tokens, hidden = old_h.shape
    width = gates.shape[2]
    chosen = _plan(a, backward=True)

    dz = gates.new_empty(directions, tokens, 4 * hidden)
    dh0, dc0 = (None if part is None else part.new_empty(part.shape) for part in (a.h0, a.c0))
    terms = None
    if a.b_ih is not None:
        terms = gates.new_empty(chosen.teams, directions, chosen.rows, 2 * width, dtype=torch.float32)
    tensors = [*_contiguous(gates, extra, old_h, *_padded(grads, 3)), dz, dh0, dc0, terms]
    _recur(a, chosen, layout[0].contiguous() if layout else None, tensors)

    # A gradient that nobody wants is left unfilled, and autograd drops it.
    dx = a.x.new_empty(a.x.shape)
    found = _present(dx, dh0, dc0)
    d_biases = () if terms is None else terms.sum((0, 2)).to(dz.dtype).view(-1, width).unbind()
    x = a.x.flatten(0, -2) if a.wants_dw else a.x
    with precision.products_in(chosen.tiling.problem.precision):
        for direction, w_ih in enumerate(_present(a.w_ih, a.w_ih_reverse)):
            own = dz[direction]
            of_input = own if a.cell == "lstm" else own[:, :width]
            dw_ih, dw_hh = dz.new_empty(w_ih.shape), dz.new_empty(width, hidden)
            if a.wants_dx:
                dx.view(tokens, -1).addmm_(of_input, w_ih, beta=direction)
            if a.wants_dw:
                torch.mm(of_input.t(), x, out=dw_ih)
                _hidden_weight_gradient(a.cell, own.t(), old_h[direction], dw_hh)
            found += [dw_ih, dw_hh, *d_biases[2 * direction : 2 * direction + 2]]
    return found


def _hidden_weight_gradient(cell: str, dz: Tensor, old_h: Tensor, out: Tensor) -> None:
    if cell == "lstm":
        torch.mm(dz, old_h, out=out)
        return
    # A GRU's third sum is the input's part of n, and its fourth the hidden part.
    hidden = out.shape[1]
    torch.mm(dz[: 2 * hidden], old_h, out=out[: 2 * hidden])
    torch.mm(dz[3 * hidden :], old_h, out=out[2 * hidden :])


def _plan(a: Arguments, backward: bool) -> plan.Plan:
    problem = Problem(a.cell, a.precision or precision.current(a.x.dtype), a.w_hh.shape[1])
    found = chip.describe(a.x.device)
    chosen = None if isinstance(found, str) else plan.best(found, problem, backward, a.sequences, a.directions)
    if chosen is None:
        raise RuntimeError(
            f"no kernel takes {a.sequences} sequences of hidden size {problem.hidden} in {problem.precision} on "
            f"{a.x.device}; if the TF32 switch has changed since torch.compile ran, compile again"
        )
    return chosen


def _recur(a: Arguments, chosen: plan.Plan, layout: Tensor | None, tensors: list[Tensor | None]) -> None:
    sequences, (order,) = a.sequences, _contiguous(a.order)
    if layout is None:
        steps = a.x.shape[0]
        batch = recurrence.Batch(None, None, None, steps * sequences, steps, sequences, a.directions)
    else:
        lengths, places = layout.data_ptr(), None if order is None else order.data_ptr()
        steps = len(layout) - sequences
        batch = recurrence.Batch(lengths, lengths + 4 * sequences, places, len(a.x), steps, sequences, a.directions)
    recurrence.run(chosen, batch, [w.contiguous() for w in _present(a.w_hh, a.w_hh_reverse)], tensors)


def _outputs(a: Arguments) -> list[Tensor]:
    directions, hidden = a.directions, a.w_hh.shape[1]
    state = [a.x.new_empty(directions, a.sequences, hidden) for _ in range(2 if a.cell == "lstm" else 1)]
    return [a.x.new_empty(*a.x.shape[:-1], directions * hidden), *state]


def _gates(a: Arguments) -> Tensor:
    return a.x.new_empty(a.directions, _tokens(a.x), a.w_hh.shape[0])


def _saved(a: Arguments) -> list[Tensor]:
    return [a.x.new_empty(a.directions, _tokens(a.x), a.w_hh.shape[1]) for _ in range(2)]


def _tokens(x: Tensor) -> int:
    return x.shape[0] * x.shape[1] if x.ndim == 3 else x.shape[0]


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _padded(tensors: list[Any], count: int) -> list[Tensor | None]:
    return tensors + [None] * (count - len(tensors))


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
