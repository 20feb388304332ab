"""Modules whose calls change their buffers, as batch norm and spectral norm do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from ..factory._bundle import is_floating
from ..factory._family import Tensors
from ._arithmetic import widened
from ._contents import by_plain_name


def buffers_of(module: nn.Module | None) -> Tensors:
    return {} if module is None else by_plain_name(module.named_buffers())


def changing_buffers(module: nn.Module | None, call: Callable[[], object]) -> list[str]:
    """A first call may only fill a cache, so it is the second that tells."""
    try:
        with torch.no_grad():
            call()
            before = {name: x.clone() for name, x in buffers_of(module).items()}
            call()
    except Exception:  # The oracle will report it.
        return []
    after = buffers_of(module)
    return [name for name, x in before.items() if x.shape == after[name].shape and not torch.equal(x, after[name])]


class Rewinder:
    """A runner's context that gives every call the same start, outside the timed region."""

    def __init__(self) -> None:
        self.start: Tensors = {}
        self.modules: WeakSet[nn.Module] = WeakSet()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        for module in self.modules if self.start else ():
            for name, buffer in buffers_of(module).items():
                if name in self.start and buffer.shape == self.start[name].shape:
                    buffer.data.copy_(self.start[name].detach())
        torch.clear_autocast_cache()  # The caller's autocast would keep the weights' casts from call to call.
        yield


def returning_buffers(
    forward: Callable[..., Any], module: nn.Module | None, names: Sequence[str]
) -> Callable[..., Tensors]:
    """The function from the inputs to what one call leaves in these buffers."""

    def after(*inputs: Any) -> Tensors:
        if torch.get_default_dtype() == torch.float64:  # This is the oracle's call.
            for buffer in filter(is_floating, buffers_of(module).values()):
                buffer.data = widened(buffer)
        forward(*inputs)
        return {name: buffers_of(module)[name].detach().clone() for name in names}

    return after
