"""Runs a reference in other arithmetic than it was written for. Dispatch modes also reach backward and TorchScript."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...factory._bundle import wide_dtype, widened
from ...factory._case import ROUNDOFF
from ...factory._rounding import truncated_to_tf32
from ...ops._runtime.private import TorchDispatchMode, mutates, tree_map_only
from .._core.contexts import DisableCuDNN, default_dtype

_aten = torch.ops.aten
# With the place of the first of the two factors.
_PRODUCTS = {_aten.mm: 0, _aten.bmm: 0, _aten.addmm: 1, _aten.baddbmm: 1, _aten.addbmm: 1}
_SUMS = {_aten.sum, _aten.mean, _aten.dot, _aten.mv}
_WITH_SUMS = {
    *(_aten.cumsum, _aten.logcumsumexp, _aten.logsumexp, _aten.prod, _aten.var, _aten.linalg_vector_norm),
    *(_aten.native_layer_norm_backward, _aten.native_batch_norm_backward, _aten.convolution_backward),
}
_STEP = 0.3 * ROUNDOFF["fp32"]  # what one rounding loses, as an RMS share of the value and along a growing sum


@contextmanager
def in_float64(casts: list[object] | None) -> Iterator[None]:
    """Undoes a reference's own casts, which would leave the oracle no more exact than the code that it judges.

    `casts` collects what was undone. None is for a reference known to have none, since watching takes long.
    """
    watching = nullcontext() if casts is None else _Widening(casts)
    with default_dtype(torch.float64), _in_plain_operations(), torch.jit.optimized_execution(False), watching:
        yield


@contextmanager
def truncating_products() -> Iterator[None]:
    with _in_plain_operations(), _Truncating():
        yield


@contextmanager
def summing_in_order() -> Iterator[None]:
    with _in_plain_operations(), torch.jit.optimized_execution(False), _SummingInOrder():
        yield


@contextmanager
def noting_dtypes() -> Iterator[set[torch.dtype]]:
    """Those of the operations' results."""
    with torch.compiler.set_stance("force_eager"), torch.jit.optimized_execution(False), _Noting() as mode:
        yield mode.dtypes


@contextmanager
def _in_plain_operations() -> Iterator[None]:
    """A dispatch mode sees nothing inside compiled code, nor the products inside cuDNN's RNNs."""
    with torch.compiler.set_stance("force_eager"), DisableCuDNN():
        yield


class _Noting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tree_map_only(Tensor, lambda x: self.dtypes.add(x.dtype), result)
        return result


class _Widening(TorchDispatchMode):
    def __init__(self, casts: list[object]) -> None:
        super().__init__()
        self._casts = casts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **(kwargs or {}))
        keeps_tensors = mutates(func)  # What an operation writes into must stay the tensor that it is.

        def wide(x: Any) -> Any:
            if isinstance(x, list):
                return list(map(wide, x))
            dtype = x.dtype if isinstance(x, Tensor) else x
            if not isinstance(dtype, torch.dtype) or dtype == wide_dtype(dtype):
                return x
            self._casts[:] = [func]
            return wide_dtype(dtype) if x is dtype else x if keeps_tensors else widened(x)

        return func(*map(wide, args), **{name: wide(x) for name, x in (kwargs or {}).items()})


class _SummingInOrder(TorchDispatchMode):
    """Adds what a sum loses if its n terms are added one by one in fp32, where PyTorch uses a tree or float64.

    Each partial sum is rounded, so the errors make a random walk of n steps, about u·√n times the sum's size.
    """

    def __init__(self) -> None:
        super().__init__()
        self._generator = functools.cache(lambda device: torch.Generator(device).manual_seed(0))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, func.overloadpacket
        if operator is _aten.sigmoid and args[0].dtype == torch.float32:
            return args[0].div(2).tanh_().add_(1).div_(2)  # As 1 - sigmoid(-x) too, it is exact only to u.
        result = func(*args, **kwargs)
        if mutates(func) or not (operator in _PRODUCTS or operator in _SUMS or operator in _WITH_SUMS):
            return result
        longest = max(x.numel() for x in args if isinstance(x, Tensor))

        def rounded(y: Tensor) -> Tensor:
            if y.dtype not in (torch.float32, torch.complex64) or not y.numel():
                return y
            error = y.abs() * (torch.randint(2, y.shape, generator=self._generator(y.device), device=y.device) * 2 - 1)
            if operator in (_aten.cumsum, _aten.logcumsumexp):
                return y + _STEP * error.nan_to_num(0, 0, 0).cumsum(args[1])
            count = args[_PRODUCTS[operator]].shape[-1] if operator in _PRODUCTS else longest / y.numel()
            if operator in _PRODUCTS or operator in _SUMS:  # The partial sums are large even where the total cancels.
                squares = [x.abs().square() if isinstance(x, Tensor) else x for x in args]
                spread = func(*squares, **kwargs).abs().div(count if operator is _aten.mean else 1).sqrt()
                error = error + spread.copysign(error)
            return y + (_STEP * count**0.5 * error).nan_to_num(0, 0, 0)

        return tree_map_only(Tensor, rounded, result)


class _Truncating(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (first := _PRODUCTS.get(func.overloadpacket)) is not None:
            args = *args[:first], *map(truncated_to_tf32, args[first : first + 2]), *args[first + 2 :]
        return func(*args, **(kwargs or {}))
