"""What Dynamo traces to get one step as a graph of its own, and what that becomes in a caller's compiled graph."""

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from .._unsupported import Unsupported
from . import function, internals
from .loop import Steps, loop, step
from .passes.step import Step, enter, leave
from .programs import Programs
from .refusal import Refusal
from .trees import outline, refill, tensors

internals.load_tracing()


def is_like(state: Any, new: Any) -> bool:
    if outline(state) != outline(new):
        return False
    pairs = zip(tensors(state), tensors(new), strict=True)
    return all(a.dtype == b.dtype and a.device == b.device and a.shape == b.shape for a, b in pairs)


def in_graph(cell: nn.Module, steps: Steps, state: Any, backend: str) -> tuple[Any, Any]:
    """For Dynamo to trace. Its graph gets one node, which holds the step's graph and is given all that it reads."""
    return internals.call_with_graph(_repeat, _body, cell, steps, state, backend)


def _body(cell: nn.Module, steps: Steps, state: Any, backend: str) -> tuple[Any, Any]:
    xs = tensors(steps[:2])
    inputs = enter(xs, tensors(state))
    (x, valid), state = refill((steps[:2], state), inputs)
    internals.while_tracing(_note_start)
    y, new = step(cell, x, valid, state)
    internals.while_tracing(_note_end)
    after = tensors((x, valid, state))
    keeps_arguments = len(after) == len(inputs) and all(a is b for a, b in zip(after, inputs, strict=True))
    results = leave(
        xs, inputs, tensors(y), tensors(new), (steps.reverse, is_like(state, new), keeps_arguments, backend)
    )
    return refill((y, new), results)


# Of the trace in progress: the draws from Python's random module before the step, and where it last set an attribute
noted = SimpleNamespace(draws=0, assignment=[])


def _note_start(context: Any) -> None:
    noted.draws = internals.count_python_draws(context)


def _note_end(context: Any) -> None:
    noted.assignment = internals.last_assignment(context)
    if internals.count_python_draws(context) > noted.draws:  # Dynamo would draw once, for all steps.
        context.graph_break("a draw from the random module")


_programs: weakref.WeakKeyDictionary[GraphModule, dict[object, Programs]] = weakref.WeakKeyDictionary()


def _repeat(body: Any) -> Callable[..., Any]:
    """What that node does in a caller's compiled graph."""

    def uncaptured(cell: nn.Module, steps: Steps, state: Any, backend: str) -> tuple[Any, Any]:
        if backend != "auto":
            raise Unsupported(f"backend={backend!r} cannot be used: torch.compile could not capture the cell")
        return loop(cell, steps, state)

    def captured(*operands: Any) -> list[Tensor]:
        floats = tuple(float(x) for x in operands if isinstance(x, float | torch.SymFloat))
        with internals.compiling():
            made = _programs.setdefault(body, {})
            if floats not in made:
                made[floats] = Programs(Step(body, floats))
        cut = made[floats].step
        sizes, own, xs, state = cut.arguments(operands)
        try:
            program = made[floats].choose([internals.hint(size) for size in sizes], cut.backend).program
        except Refusal as refusal:
            if cut.backend != "auto":
                raise Unsupported(f"backend={cut.backend!r} cannot be used: {refusal}") from None
            results = cut.scatter(cut.loop(sizes, cut.gather(own, xs, state)), state)
        else:
            results = function.run(program, sizes, own, xs, state)
        return [results[i] for i in cut.returned]

    return captured if isinstance(body, GraphModule) else uncaptured
