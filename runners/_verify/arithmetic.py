"""Runs a reference in other arithmetic than it was written for. Dispatch modes also reach backward and TorchScript."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...factory._bundle import wide_dtype, widened
from ...factory._rounding import truncated_to_tf32
from ...ops._runtime.private import TorchDispatchMode, mutates, tree_map_only
from .._core.contexts import DisableCuDNN, default_dtype

_aten = torch.ops.aten
# With the place of the first of the two factors.
_PRODUCTS = {_aten.mm: 0, _aten.bmm: 0, _aten.addmm: 1, _aten.baddbmm: 1, _aten.addbmm: 1}


@contextmanager
def in_float64() -> Iterator[None]:
    """Undoes a reference's own casts, which would leave the oracle no more exact than the code that it judges."""
    with default_dtype(torch.float64), _in_plain_operations(), torch.jit.optimized_execution(False), _Widening():
        yield


@contextmanager
def truncating_products() -> Iterator[None]:
    with _in_plain_operations(), _Truncating():
        yield


@contextmanager
def _in_plain_operations() -> Iterator[None]:
    """A dispatch mode sees nothing inside compiled code, nor the products inside cuDNN's RNNs."""
    with torch.compiler.set_stance("force_eager"), DisableCuDNN():
        yield


class _Widening(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(torch.dtype, wide_dtype, (args, kwargs))
        # What an operation writes into must stay the tensor that it is.
        return func(*(args if mutates(func) else tree_map_only(Tensor, widened, args)), **kwargs)


class _Truncating(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (first := _PRODUCTS.get(func.overloadpacket)) is not None:
            args = *args[:first], *map(truncated_to_tf32, args[first : first + 2]), *args[first + 2 :]
        return func(*args, **(kwargs or {}))
