"""TorchScript and torch.compile for runners.

Both cache what they learn by function, and would carry one case's shapes and settings into the next.
So every creator compiles a copy of its own.
"""

import functools
import os
import shutil
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from .._torchscript import script
from .._unsupported import Unsupported

Function = Callable[..., Any]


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
    if not torch.compile(_copy(_is_compiling), backend="eager")():
        raise Unsupported("torch.compile is switched off, so this would run eagerly")
    return torch.compile(_copy(lambda *inputs: function(*inputs)), fullgraph=True, dynamic=False)


def _is_compiling() -> bool:
    return torch.zeros(()).numel() == 1 and torch.compiler.is_compiling()  # The compiler skips code with no tensor.


def _copy(function: Function) -> Function:
    assert isinstance(function, FunctionType)
    copy = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    copy.__defaults__ = function.__defaults__
    functools.update_wrapper(copy, function)
    del copy.__dict__["__wrapped__"]
    return copy
