"""The one door to TorchScript, which PyTorch has deprecated."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ._unsupported import Unsupported


def script(target: Any) -> Any:
    """Compiles a function or module. Never returns it uncompiled."""
    return _compiled(target, lambda: torch.jit.script(target))


def trace(module: torch.nn.Module, *inputs: torch.Tensor) -> Any:
    """As `script`, from one call."""
    return _compiled(module, lambda: torch.jit.trace(module, inputs, check_trace=False))


def _compiled(target: Any, build: Callable[[], Any]) -> Any:
    if sys.version_info >= (3, 14) or not hasattr(torch.jit, "script"):
        raise Unsupported("TorchScript is not available with this Python and PyTorch")
    if isinstance(target, torch.nn.Module):
        # Instances of one class would share an optimised graph, which can have another instance's sizes baked in.
        kind = type(target)
        target.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*torch\.jit\.\w+.* is deprecated")
        scripted = build()
    if scripted is target:
        raise Unsupported("TorchScript is switched off (PYTORCH_JIT=0)")
    return scripted


def has_run_torchscript() -> bool:
    return hasattr(torch.jit, "script") and torch.jit.last_executed_optimized_graph() is not None
