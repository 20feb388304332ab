"""TorchScript and torch.compile for runners.

Both cache what they learn by function, and would carry one case's shapes and settings into the next.
So every creator compiles a copy of its own.
"""

import functools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch

from .._torchscript import script
from .._unsupported import Unsupported
from ..ops._runtime.private import compiler_is_loaded

Function = Callable[..., Any]
_MAY_RUN_EAGERLY = ContextVar("may run eagerly", default=False)


def scripted(function: Function) -> Function:
    result: Function = script(_copy(function))
    return result


def with_graph_for(forward: Function) -> Function:
    """Gives a Python wrapper around scripted code the `graph_for` of a scripted function."""

    def graph_for(*inputs: Any) -> torch.Graph:
        forward(*inputs)
        graph: torch.Graph = torch.jit.last_executed_optimized_graph()
        return graph

    forward.__dict__["graph_for"] = graph_for
    return forward


def compiled(function: Function, device: torch.device) -> Function:
    if device.type == "cpu" and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl"))):
        raise Unsupported("torch.compile needs a C++ compiler on CPU")

    def guarded(*inputs: Any) -> Any:
        if not torch.compiler.is_compiling() and not _MAY_RUN_EAGERLY.get():
            raise Unsupported("torch.compile is switched off, so this would run eagerly")
        return function(*inputs)

    return torch.compile(_copy(guarded), fullgraph=True, dynamic=False)


@contextmanager
def without_compiling() -> Iterator[None]:
    """What has been compiled for such a call runs compiled, and anything else eagerly."""
    token = _MAY_RUN_EAGERLY.set(True)
    stance = torch.compiler.set_stance("eager_on_recompile") if compiler_is_loaded() else nullcontext()
    try:
        with stance, torch.jit.optimized_execution(False):
            yield
    finally:
        _MAY_RUN_EAGERLY.reset(token)


def compiling_anyway() -> AbstractContextManager[object]:
    """Undoes `without_compiling`, for code whose compiled form is the very thing on trial."""
    return torch.compiler.set_stance("default") if _MAY_RUN_EAGERLY.get() else nullcontext()


def _copy(function: Function) -> Function:
    assert isinstance(function, FunctionType)
    copy = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    copy.__defaults__ = function.__defaults__
    functools.update_wrapper(copy, function)
    del copy.__dict__["__wrapped__"]
    return copy
