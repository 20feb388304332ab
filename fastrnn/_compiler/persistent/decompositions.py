"""Breaks operations down into those of rules.py, while a step is traced."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..passes.graphs import aten

# PyTorch's own serve for these, and for their backward.
_COMPOSITE = """
    addcdiv addcmul addmv celu elu frac gelu glu hardshrink hardsigmoid hardswish hardtanh heaviside leaky_relu lerp
    logaddexp logit logsumexp mish mv nan_to_num silu softplus softshrink threshold xlogy _prelu_kernel
    _softmax _log_softmax native_layer_norm _fused_rms_norm
    cudnn_batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
"""


def table() -> dict[Any, Callable[..., Any]]:
    """A function that returns NotImplemented leaves its operation as it is."""
    names = [f"{operation}{end}" for operation in _COMPOSITE.split() for end in ("", "_backward", "_backward_data")]
    return {
        **internals.decompositions([*names, "sigmoid_backward", "tanh_backward", "native_dropout_backward"]),
        aten.max.dim: functools.partial(_extreme, torch.amax),
        aten.min.dim: functools.partial(_extreme, torch.amin),
        aten.scatter.src: _scatter,
        aten.index_put.default: _index_put,
        aten.addmm.default: _addmm,
        aten.isposinf.default: lambda x: x == math.inf,
        aten.isneginf.default: lambda x: x == -math.inf,
    }


def _places(x: Tensor, axis: int) -> Tensor:
    return torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _extreme(reduce: Callable[..., Tensor], x: Tensor, axis: int, keepdim: bool = False) -> Any:
    """The place is the first one's. It is found in float32, in which the kernels reduce."""
    if not x.ndim or not x.is_floating_point() or x.shape[axis] > 1 << 24:
        return NotImplemented
    value = reduce(x, axis, True)
    place = torch.where((x == value) | x.isnan(), _places(x, axis).float(), math.inf).amin(axis, keepdim)
    return value if keepdim else value.squeeze(axis), place.long()


def _scatter(x: Tensor, axis: int, index: Tensor, source: Tensor) -> Any:
    """The backward of the above. Any other might have an index out of range, which must raise."""
    if not x.ndim or not internals.in_backward() or not index.shape == source.shape == x.narrow(axis, 0, 1).shape:
        return NotImplemented
    return torch.where(index == _places(x, axis), source, x)


def _index_put(x: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool = False) -> Any:
    """x[mask] = number"""
    mask, *others = indices
    if others or mask is None or mask.dtype != torch.bool or mask.device != x.device or value.ndim or accumulate:
        return NotImplemented
    return torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), value, x)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    return NotImplemented if beta == 0 or beta == alpha == 1 else alpha * (a @ b) + beta * bias
