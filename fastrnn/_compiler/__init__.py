"""Compiles a user's cell. In the order of a first call:

    loop                      The plain loop, which defines the results.
    choice, capture, trace    Choose a back end. Dynamo traces one step, and checks its guards once for each call.
    passes.step, lower        The step and its backward become one graph of ATen operations.
    passes.simplify, products Tables of rules rewrite it.
    program, function         Forward is a scan over time, and backward another. What forward keeps.
    passes.split, batching    A scan is split into constant, before, core and after. Before and after take many steps.
    programs, runner, parts   The choice between the two back ends, and what they share.
    persistent                Translates the core for ops/_rnn/generated, which writes its kernel.
    stepped                   Runs a scan in blocks, fused by Inductor and replayed as CUDA graphs of up to 64 steps.

Blocks keep the peak memory near the plain loop's: a whole sequence's gates and their gradients would exceed it.
`choice` is imported at the first call, since it loads Dynamo.
"""

from typing import Any

import torch
from torch import nn

from .._unsupported import Unsupported
from ..ops._runtime import private
from .loop import Steps, loop

BACKENDS = "auto", "persistent", "stepped", "pytorch"


def run(cell: nn.Module, steps: Steps, state: Any, backend: str) -> tuple[Any, Any]:
    if _why_plain(backend):
        return loop(cell, steps, state)
    from . import choice

    return (choice.run_traced if torch.compiler.is_dynamo_compiling() else choice.run)(cell, steps, state, backend)


def describe(cell: nn.Module, steps: Steps, state: Any, backend: str, in_full: bool) -> str:
    if reason := _why_plain(backend):
        return f"pytorch ({reason})"
    from . import choice

    return choice.describe(cell, steps, state, backend, in_full)


def _why_plain(backend: str) -> str | None:
    """The reasons that hold for any cell."""
    if backend == "pytorch":
        return "as asked"
    reason = None
    if private.is_exporting():
        reason = "torch.export is tracing"
    elif private.in_func_transform() or private.in_forward_ad():
        reason = "a torch.func transform or forward-mode autograd is active"
    elif not torch.compiler.is_dynamo_compiling() and private.in_jit_trace():
        reason = "torch.jit.trace is tracing"
    if reason and backend != "auto":
        raise Unsupported(f"backend={backend!r} cannot be used: {reason}")
    return reason
