"""Layers one after another as one operation, so that autograd and the GPU are each called once for a pass."""

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.autograd import Operation, eager
from .._runtime.memory import dense, stored
from . import chip, choice, loop, passes, plan, staged, wide
from .tiling import Problem

_WEIGHTS = 5  # The arguments are x, h0, c0, order and layout; each layer's weights, by direction; and a Call.


class Call(NamedTuple):
    cell: str
    precision: str
    layers: int
    directions: int
    steps: int
    sequences: int
    save: bool
    wants_dx: bool
    wants_dw: tuple[bool, ...]  # For each layer


def forward(*args: Any) -> list[Tensor]:
    """y and the final state. If saving, then each layer's rows, each later one's x, and the weights that were cast."""
    call, weights = args[-1], args[_WEIGHTS:-1]
    x = stored(args[0])
    h0, c0, order, layout = [None if tensor is None else dense(tensor) for tensor in args[1:_WEIGHTS]]
    own = [dense(weight) if weight.dtype == x.dtype else _cast(weight, x.dtype) for weight in weights]
    shape = call.layers * call.directions, call.sequences, weights[1].shape[1]
    final = [x.new_empty(shape) for _ in range(2 if call.cell == "lstm" else 1)]
    rows: list[Tensor] = []
    inputs: list[Tensor] = []
    for index in range(call.layers):
        run = prepared(False, call, x.shape, weights[1].shape, x.device)
        states = [_layer_of(state, index, call) for state in (h0, c0, *final, None)][:4]
        y, *saved = run(x, _weights_of(own, index, call), states, order, layout)
        x, rows, inputs = y, rows + saved, inputs + [x] * (call.save and index > 0)
    casts = [copy for copy, weight in zip(own, weights, strict=True) if call.save and copy.dtype != weight.dtype]
    return [x, *final, *rows, *inputs, *casts]


def backward(grads: list[Tensor | None], results: list[Tensor], *args: Any) -> list[Tensor]:
    call, (x, h0, c0, order, layout), weights = args[-1], args[:_WEIGHTS], [dense(w) for w in args[_WEIGHTS:-1]]
    dh_n, dc_n, order, layout = [None if t is None else dense(t) for t in (*(*grads, None)[1:3], order, layout)]
    dy = None if grads[0] is None else stored(grads[0])
    first = [None if state is None else x.new_empty(state.shape) for state in (h0, c0)]
    found: list[Tensor] = []
    for index in reversed(range(call.layers)):
        given, wants_dw = results[call.layers + index - 1] if index else x, call.wants_dw[index]
        run = prepared(True, call, given.shape, weights[1].shape, x.device)
        states = [_layer_of(state, index, call) for state in (dh_n, dc_n, *first)]
        tensors = stored(given) if wants_dw else given, _weights_of(weights, index, call), states, order, layout
        dy, own = run(*tensors, results[index], dy, call.wants_dx or index > 0, wants_dw)
        found[:0] = own
    return [gradient for gradient in (dy, *first, *found) if gradient is not None]


def composite(*args: Any) -> list[Tensor]:
    call, (x, h0, c0, order, layout), batch_sizes, finals = args[-1], args[:_WEIGHTS], None, []
    if layout is not None:
        batch_sizes = torch.tensor([*layout[call.sequences :].tolist(), len(x)], device="cpu").diff()
    weights = [weight.to(x.dtype) for weight in args[_WEIGHTS:-1]]
    for index in range(call.layers):
        state: Any = [_layer_of(part, index, call) for part in (h0, c0) if part is not None] or None
        x, final = loop.layer(call.cell, x, state, _weights_of(weights, index, call), batch_sizes, order)
        finals.append(final)
    return [x, *[torch.cat(parts) for parts in zip(*finals, strict=True)]]


@functools.lru_cache(maxsize=4096)
def prepared(is_backward: bool, call: Call, x: torch.Size, w_hh: torch.Size, device: torch.device) -> Any:
    """A layer's pass."""
    if (tokens := math.prod(x[:-1])) > (most := 2**31 - staged.dz_rows(1)):
        raise RuntimeError(f"the input must have at most {most:,} tokens, got {tokens:,}")
    problem, found = Problem(call.cell, call.precision, w_hh[1]), chip.describe(device)
    sizes = passes.Sizes(call.cell, x, w_hh, call.directions, call.steps, call.sequences, call.save)
    kind = choice.kind(device, problem, sizes, is_backward)
    home: Any = wide if kind == "wide" else passes
    if kind == "stepwise":
        home = importlib.import_module(".stepwise.passes", __package__)  # It loads Triton.
    elif isinstance(found, str) or not plan.best(found, problem, is_backward, call.sequences, call.directions):
        raise RuntimeError(
            f"no kernel takes {call.sequences} sequences of hidden size {problem.hidden} in {call.precision} on "
            f"{device}; if the TF32 switch has changed since torch.compile ran, compile again"
        )
    return (home.Backward if is_backward else home.Forward)(sizes, problem, found, device)


def _keep(outputs: int, tensors: Sequence[Any], results: Sequence[Tensor]) -> list[Any]:
    dtype, weights = tensors[0].dtype, tensors[_WEIGHTS:]
    end = len(results) - sum([weight.dtype != dtype for weight in weights])
    if end < len(results):
        casts = iter(results[end:])
        weights = [weight if weight.dtype == dtype else next(casts) for weight in weights]
    return [*tensors[:_WEIGHTS], *weights, *results[outputs:end]]


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype, memory_format=torch.contiguous_format)


def _weights_of(weights: list[Tensor], index: int, call: Call) -> list[list[Tensor]]:
    count = len(weights) // (call.layers * call.directions)
    starts = range(index * call.directions * count, (index + 1) * call.directions * count, count)
    return [weights[start : start + count] for start in starts]


def _layer_of(state: Tensor | None, index: int, call: Call) -> Tensor | None:
    return state if state is None or call.layers == 1 else state.narrow(0, index * call.directions, call.directions)


RUN = {
    cell: eager(
        Operation(cell, 1, outputs, forward, backward, functools.partial(_keep, outputs), composite), replays=True
    )
    for cell, outputs in (("lstm", 3), ("gru", 2))
}
