"""Relative shift (Dai et al., "Transformer-XL", 2019), on [B, Q, R].

(r, c) = divmod(i·R + j + Q, R + 1); y[b, i, j] = 0 if c == 0 else x[b, r, c - 1].
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._runtime import private
from .._runtime.autograd import needs_custom_op
from .._runtime.backend import Backend, choose_backend, path
from .._runtime.checks import REAL, check_tensors
from .._runtime.composite import is_backward_watched, why_composite

# The kernels only move values, so they take every dtype wherever they take this one.
_LIKE = torch.float32


def relative_shift(x: Tensor) -> Tensor:
    """Moves row i of each [Q, R] matrix left by Q - 1 - i, exactly. What wraps around carries a gradient too."""
    check_tensors(REAL, x=x)
    if x.ndim != 3:
        raise ValueError(f"x has shape {list(x.shape)}; expected [B, Q, R]")
    y: Tensor
    if private.is_plain_eager():
        y = _apply_to_plain(private.unwrap_if_dead(x), False)
    else:
        y = (_composite if why_composite() else _shift_op)(x, False)
    return y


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
    return choose_backend(device, _LIKE)


def _allocate(source: Tensor, backward: bool) -> Tensor:
    return source.new_empty(source.shape)


def _shifted(source: Tensor, backward: bool) -> Tensor:
    """y from x or, with `backward`, dx from dy."""
    shifted = path(__name__, source, _LIKE).shifted if source.numel() else _allocate
    return shifted(source, backward)


def _composite(source: Tensor, backward: bool) -> Tensor:
    B, Q, R = source.shape
    if backward:
        return F.pad(source.reshape(B, Q * R), (Q, 0)).reshape(B, Q, R + 1)[..., 1:]
    return F.pad(source, (1, 0)).reshape(B, Q * (R + 1))[:, Q:].reshape(B, Q, R).contiguous()


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    shift = _composite if is_backward_watched([grad]) else _shift_op if needs_custom_op() else _shifted
    return shift(grad, not ctx.is_backward), None


class _Shift(torch.autograd.Function):
    """Each direction is the other's gradient, and needs nothing saved.

    `differentiable` would save a stand-in for x, and make small calls slower than PyTorch's pad and slice.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, backward: bool) -> Tensor:
        ctx.is_backward = backward
        return _shifted(source, backward)

    backward = staticmethod(_gradient)


_apply_to_plain = private.apply_to_plain(_Shift)


def _keep_direction(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
    ctx.is_backward = inputs[1]


_shift_op = torch.library.custom_op("fastrnn::relative_shift", _shifted, mutates_args=())
_shift_op.register_fake(_allocate)
_shift_op.register_autograd(_gradient, setup_context=_keep_direction)
