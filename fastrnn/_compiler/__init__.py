"""Compiles a user's cell: choice → capture → passes → programs → persistent or stepped.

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
