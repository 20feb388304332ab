"""Linear scan: h_t = a_t·h_{t-1} + x_t, elementwise, real or complex.

Backward: δ_t = dh_t + conj(a_{t+1})·δ_{t+1}; dx_t = δ_t; da_t = δ_t·conj(h_{t-1}).
"""

import torch
from torch import Tensor

from .._runtime.autograd import differentiable
from .._runtime.backend import path
from .._runtime.checks import COMPLEX, REAL, check_broadcasts, check_tensors, given, state_dtype
from .._runtime.private import is_transformed
from . import composite


def linear_scan(a: Tensor, x: Tensor, initial_state: Tensor | None = None, reverse: bool = False) -> Tensor:
    """Returns every h_t = a_t·h_{t-1} + x_t, with time on the first axis.

    `a` broadcasts against `x`, and `initial_state` (default 0) to one step of the result. With `reverse` the scan
    starts at the last step and still uses a_t at step t. The state is kept in at least 32 bits.
    """
    check_tensors(REAL + COMPLEX, x=x, a=a, **given(initial_state=initial_state))
    if x.ndim == 0:
        raise ValueError("x has no axes; expected shape [T, ...]")
    is_alike = a.ndim == x.ndim and a.shape == x.shape  # Comparing unlike axes would tie torch.export's sizes.
    if not is_alike:
        if any(m != n and m != 1 and n != 1 for m, n in zip(a.shape[::-1], x.shape[::-1], strict=False)):
            raise ValueError(f"a has shape {list(a.shape)}; expected one that broadcasts against x's {list(x.shape)}")
        if a.ndim > x.ndim:
            raise ValueError(f"a has shape {list(a.shape)}; expected no more axes than x's {list(x.shape)}")
    dtype = torch.promote_types(a.dtype, x.dtype)
    if initial_state is not None and initial_state.is_complex():
        dtype = torch.promote_types(dtype, torch.complex64)
    if not (a.dtype == x.dtype == dtype and is_alike):
        a, x = torch.broadcast_tensors(a.to(dtype), x.to(dtype))
    if initial_state is not None:
        check_broadcasts("initial_state", initial_state, x.shape[1:], "one step of x")
        initial_state = initial_state.to(state_dtype(dtype)).expand(x.shape[1:])
    # Inductor does not see that a complex tensor and its real view share memory. If the caller's backward needs the
    # view, it is recycled while ours still needs h, so ours keeps a copy.
    keep_copy = torch.compiler.is_compiling() and dtype.is_complex and torch.is_grad_enabled()
    return _scan(a, x, initial_state, bool(reverse), keep_copy)[0]


def _allocate(a: Tensor, x: Tensor, initial: Tensor | None, reverse: bool, keep_copy: bool) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 + keep_copy)]


def _forward(a: Tensor, x: Tensor, initial: Tensor | None, reverse: bool, keep_copy: bool) -> list[Tensor]:
    h = path(__name__, x, x.dtype).forward(a, x, initial, reverse) if x.numel() else x.new_empty(x.shape)
    return [h, h.clone()] if keep_copy else [h]


def _backward(
    grads: list[Tensor], results: list[Tensor], a: Tensor, x: Tensor, initial: Tensor | None, reverse: bool, _: bool
) -> list[Tensor]:
    if not x.numel():
        return [tensor.new_zeros(tensor.shape) for tensor in (a, x, initial) if tensor is not None]
    da, dx = path(__name__, x, x.dtype).backward(a, results[0], grads[0], reverse)
    if initial is None:
        return [da, dx]
    first = -1 if reverse else 0
    delta = dx[first].to(initial.dtype)
    da[first] = delta * initial.conj_physical()
    return [da, dx, (delta * a[first].conj_physical()).contiguous()]


def _composite_backward(
    grads: list[Tensor], results: list[Tensor], a: Tensor, x: Tensor, initial: Tensor | None, reverse: bool, _: bool
) -> list[Tensor]:
    """Another scan, since x was not saved."""

    def shifted(values: Tensor, edge: Tensor, onward: bool) -> Tensor:
        return torch.cat((edge[None], values))[:-1] if onward else torch.cat((values, edge[None]))[1:]

    if not x.numel():
        return _backward(grads, results, a, x, initial, reverse, _)
    zeros = x.new_zeros(x.shape[1:])
    scan = composite.scan if is_transformed(grads[0]) else linear_scan
    delta = scan(shifted(a, zeros, reverse).conj(), grads[0], None, not reverse)
    da = delta * shifted(results[0], zeros if initial is None else initial.to(x.dtype), not reverse).conj()
    first = -1 if reverse else 0
    return [da, delta] if initial is None else [da, delta, delta[first].to(initial.dtype) * a[first].conj()]


_scan = differentiable(
    "linear_scan",
    "Tensor a, Tensor x, Tensor? initial, bool reverse, bool keep_copy",
    outputs=1,
    forward=_forward,
    backward=_backward,
    allocate=_allocate,
    keep=lambda tensors, results: (tensors[0], tensors[0], tensors[2], results[-1]),  # a stands in for x
    composite=lambda a, x, initial, reverse, _: [composite.scan(a, x, initial, reverse)],
    composite_backward=_composite_backward,
    replays=True,
)
