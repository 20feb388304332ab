"""Chooses a back end for a call, and runs it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._unsupported import Unsupported
from ..ops._runtime import private
from . import explain, internals
from .capture import Captured, capture
from .loop import Steps, join, loop, step
from .refusal import Refusal
from .trace import in_graph, is_like
from .trees import holds_only_tensors, leaves, map_tensors, tensors

# Under autocast, or from None, the first step or two change the state's kind. They run on their own.
MOST_FIRST_STEPS = 2
UNSETTLED = "the state's shapes or dtypes keep changing"


class Choice(NamedTuple):
    first: list[Any]  # The ys of the steps that ran on their own
    steps: Steps  # The rest, and the state that they start from
    state: Any
    outcome: Captured | Refusal


def choose(cell: nn.Module, steps: Steps, state: Any, backend: str) -> Choice:
    first: list[Any] = []
    try:
        while (captured := _capture(cell, steps, state, backend)).chosen is None:
            if steps.length() == 1:
                return Choice(first, steps, state, Refusal("no step is left once the state has its lasting dtypes"))
            if len(first) == MOST_FIRST_STEPS:
                raise Refusal(UNSETTLED)
            y, state = step(cell, *steps.first(), state)
            first, steps = [*first, y], steps.rest()
    except Refusal as refusal:
        if backend == "auto":
            return Choice(first, steps, state, refusal)
        if refusal.cell_raised:
            step(cell, *steps.first(), state)  # Its own error says more.
        raise Unsupported(f"backend={backend!r} cannot be used: {refusal}") from None
    return Choice(first, steps, state, captured)


@torch.compiler.disable
def run(cell: nn.Module, steps: Steps, state: Any, backend: str) -> tuple[Any, Any]:
    first, steps, state, outcome = choose(cell, steps, state, backend)
    ys, state = outcome.run(steps, state) if isinstance(outcome, Captured) else loop(cell, steps, state)
    return _joined(first, ys, steps.reverse), state


def run_traced(cell: nn.Module, steps: Steps, state: Any, backend: str) -> tuple[Any, Any]:
    """Inside a caller's torch.compile. Only by running a step can this learn whether the state keeps its kind."""
    first: list[Any] = []
    while len(first) <= MOST_FIRST_STEPS and steps.length() > 1:
        y, new = step(cell, *steps.first(), state)
        is_settled = is_like(state, new) and holds_only_tensors(new)
        first, steps, state = [*first, y], steps.rest(), new
        if is_settled:
            ys, state = in_graph(cell, steps, state, backend)
            return _joined(first, ys, steps.reverse), state
    if backend != "auto" and steps.length() > 1:
        raise Unsupported(f"backend={backend!r} cannot be used: {UNSETTLED}")
    ys, state = loop(cell, steps, state)
    return _joined(first, ys, steps.reverse), state


@torch.compiler.disable
def describe(cell: nn.Module, steps: Steps, state: Any, backend: str, in_full: bool) -> str:
    first, steps, state, outcome = choose(cell, steps, state, backend)
    if isinstance(outcome, Refusal):
        return "\n".join([f"pytorch ({outcome})", *outcome.source * in_full])
    assert outcome.chosen is not None
    given = outcome.chosen.program.step.gather(outcome.own, tensors(steps[:2]), tensors(state))
    call = explain.Call(*outcome.chosen, outcome.sizes, [x.requires_grad for x in given])
    return call.explanation(len(first)) if in_full else call.label()


def _capture(cell: nn.Module, steps: Steps, state: Any, backend: str) -> Captured:
    xs = tensors(steps.xs)
    for sequence in xs:
        if not sequence.numel():
            raise Refusal("the input is empty")
    for x in *leaves(state), *xs, steps.valid:
        if x is None:
            continue
        if not isinstance(x, Tensor):
            raise Refusal("the state holds something other than tensors in tuples, lists and dicts")
        if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested:
            raise Refusal("an input is sparse, nested or a tensor subclass")
        if not (x.is_cuda or x.is_cpu):
            raise Refusal(f"an input is on the {x.device.type} device")
    if internals.is_replica(cell):
        raise Refusal("DataParallel makes a new cell for each call")
    if torch.is_anomaly_enabled():
        raise Refusal("anomaly detection is on")
    if private.has_function_modes():
        raise Refusal("a TorchFunctionMode is active")
    if internals.is_backend_forced():  # Its trace would be found later, in place of ours.
        raise Refusal("set_stance forces another back end on torch.compile")
    if not private.has_dispatch_modes():
        return capture(cell, steps, state, backend)
    with private.disable_dispatch_modes():
        return capture(cell, steps, state, backend)


def _joined(first: list[Any], ys: Any, reverse: bool) -> Any:
    if not first:
        return ys
    pieces = [*(map_tensors(lambda leaf: leaf[None], y) for y in first), ys]
    return join(pieces[::-1] if reverse else pieces, torch.cat)
