"""Undoing what a call does to a model."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@contextmanager
def restoring(*roots: object) -> Iterator[None]:
    """Puts back the random state, and the modules, tensors and containers that can be reached from `roots`."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        waiting, seen = list(roots), {}
        while waiting:
            if id(item := waiting.pop()) not in seen:
                seen[id(item)] = item
                undo, parts = _remember(item)
                waiting += parts
                if undo:
                    stack.callback(undo)
        yield


def _remember(item: Any) -> tuple[Callable[[], object] | None, list[Any]]:
    """How to put it back, and what it holds."""
    if isinstance(item, torch.jit.ScriptModule):  # It keeps its tensors outside Python.
        return None, [*item.parameters(), *item.buffers()]
    if isinstance(item, nn.Module | SimpleNamespace) or hasattr(type(item), "__dataclass_fields__"):
        return None, [getattr(item, "__dict__", None)]
    if isinstance(item, Tensor):
        grad = item.grad if item.is_leaf else None
        is_odd = item.is_meta or item.is_nested or item.is_quantized or item.layout != torch.strided
        # A GPU may have no room for a second model.
        values = None if is_odd or type(item.data) is not Tensor else _unexpanded(item.data).to("cpu", copy=True)
        return partial(_restore_tensor, item, item.data, values, grad), [grad]
    if isinstance(item, torch.Generator):
        return partial(item.set_state, item.get_state()), []
    if isinstance(item, dict):
        return partial(_refill, item, dict(item)), list(item.values())
    if isinstance(item, list | set | deque):
        return partial(_refill, item, list(item)), list(item)
    return None, list(item) if isinstance(item, tuple) else []


def _restore_tensor(x: Tensor, memory: Tensor, values: Tensor | None, grad: Tensor | None) -> None:
    """Through `data`, which a graph that waits for its backward does not see."""
    if values is not None:
        if not x.is_set_to(memory):
            x.data = memory
        if not torch.equal(_unexpanded(memory).cpu(), values):
            with torch.inference_mode(memory.is_inference()):
                _unexpanded(memory).copy_(values)
    if x.is_leaf and x.grad is not grad:
        x.grad = grad


def _unexpanded(x: Tensor) -> Tensor:
    """An expanded tensor cannot be written to, and its copy could be huge."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def _refill(container: Any, contents: Any) -> None:
    def identities(x: Any) -> list[int]:
        return list(map(id, [*x, *x.values()] if isinstance(x, dict) else x))

    if identities(container) != identities(contents):  # Some refuse any change.
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)
