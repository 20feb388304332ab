"""Relative shift (Dai et al., "Transformer-XL", 2019), on [B, Q, R].

(r, c) = divmod(i·R + j + Q, R + 1); y[b, i, j] = 0 if c == 0 else x[b, r, c - 1].
"""

import functools
from types import ModuleType

import torch
from torch import Tensor

from .._autograd import differentiable
from .._backend import Backend, choose_backend
from .._checks import REAL, check_tensors
from . import vectorised


def relative_shift(x: Tensor) -> Tensor:
    """Moves row i of each [Q, R] matrix left by Q - 1 - i, exactly. What wraps around carries a gradient too."""
    check_tensors(REAL, x=x)
    if x.ndim != 3:
        raise ValueError(f"x has shape {list(x.shape)}; expected [B, Q, R]")
    return _shift(x)[0]


class RelativeShiftFunction:
    """`relative_shift` for code that calls it as an autograd.Function with layout flags."""

    @staticmethod
    def apply(x: Tensor, batch_first: bool = True, emb_last: bool = False) -> Tensor:
        if not batch_first:
            raise ValueError(f"batch_first is {batch_first!r}; expected True, with x as [B, Q, R]")
        if emb_last:
            raise ValueError(f"emb_last is {emb_last!r}; expected False, with x as [B, Q, R]")
        return relative_shift(x)


def backend(device: torch.device) -> Backend:
    """The kernel does no arithmetic, so it takes every dtype wherever it takes fp32."""
    return choose_backend(device, torch.float32)


@functools.cache
def _launchers() -> ModuleType:
    from . import launch

    return launch


def _path(x: Tensor) -> ModuleType:
    return _launchers() if backend(x.device).kernels else vectorised


def _allocate(x: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape)]


def _forward(x: Tensor) -> list[Tensor]:
    return [_path(x).shifted(x, False)] if x.numel() else _allocate(x)


def _backward(grads: list[Tensor], results: list[Tensor], x: Tensor) -> list[Tensor]:
    return [_path(x).shifted(grads[0], True)] if x.numel() else _allocate(x)


_shift = differentiable(
    "relative_shift",
    "Tensor x",
    outputs=1,
    forward=_forward,
    backward=_backward,
    allocate=_allocate,
    # One element stands in for x, so that attention scores are not kept alive.
    keep=lambda tensors, results: (tensors[0].new_empty_strided(tensors[0].shape, (0, 0, 0)),),
)
