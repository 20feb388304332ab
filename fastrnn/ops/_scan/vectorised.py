"""The scan in PyTorch: many chunks of time advance together, so Python takes few, large steps."""

import math

import torch
from torch import Tensor

from .._runtime.checks import state_dtype

# From this many channels on, one step outweighs a Python call, and chunking only adds passes over memory.
_WIDE = 8192
# PyTorch shares an operation among threads in pieces of 32,768 elements.
_STEP_ELEMENTS = 65536
_SHORTEST_CHUNK = 8


def forward(a: Tensor, x: Tensor, initial: Tensor | None, reverse: bool) -> Tensor:
    wide = state_dtype(x.dtype)
    h = x.new_empty(x.shape, dtype=wide)
    scan_into(h, a.to(wide), x.to(wide), h.new_zeros(x.shape[1:]) if initial is None else initial, reverse)
    return h.to(x.dtype)


def backward(a: Tensor, h: Tensor, dh: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    """da and dx for a zero initial state."""
    wide = state_dtype(h.dtype)
    first, earlier, later, last = positions(reverse)
    da, delta = h.new_empty(h.shape, dtype=wide), h.new_empty(h.shape, dtype=wide)
    delta[last] = dh[last]
    scan_into(delta[earlier], a[later].to(wide).conj_physical(), dh[earlier].to(wide), delta[last], not reverse)
    da[first] = 0
    torch.mul(delta[later], h[earlier].conj_physical(), out=da[later])
    return da.to(h.dtype), delta.to(h.dtype)


def positions(reverse: bool) -> tuple[int, slice, slice, int]:
    """In the scan's own order: the first step, all but the last, all but the first, and the last."""
    return (-1, slice(1, None), slice(-1), 0) if reverse else (0, slice(-1), slice(1, None), -1)


def scan_into(h: Tensor, a: Tensor, x: Tensor, state: Tensor, reverse: bool) -> None:
    """`h` may be `x`."""
    steps = len(x)
    if steps <= 4 * _SHORTEST_CHUNK or state.numel() >= _WIDE:
        _step_into(h, a, x, state, reverse)
        return
    span = max(_SHORTEST_CHUNK, min(math.isqrt(steps), x.numel() // _STEP_ELEMENTS))
    spare = steps % span
    whole, rest = (slice(spare, None), slice(spare)) if reverse else (slice(steps - spare), slice(steps - spare, None))
    h_chunks, a_chunks, x_chunks = (t[whole].unflatten(0, (-1, span)).transpose(0, 1) for t in (h, a, x))

    (decay, ends), *others = _in_order(reverse, a_chunks, x_chunks)
    decay, ends = decay.clone(), ends.clone()
    for a_t, x_t in others:
        decay *= a_t
        torch.addcmul(x_t, a_t, ends, out=ends)
    scan_into(ends, decay, ends, state, reverse)
    starts = torch.cat((ends[1:], state[None]) if reverse else (state[None], ends[:-1]))
    _step_into(h_chunks, a_chunks, x_chunks, starts, reverse)
    _step_into(h[rest], a[rest], x[rest], ends[0 if reverse else -1], reverse)


def _step_into(h: Tensor, a: Tensor, x: Tensor, state: Tensor, reverse: bool) -> None:
    for h_t, a_t, x_t in _in_order(reverse, h, a, x):
        state = torch.addcmul(x_t, a_t, state, out=h_t)


def _in_order(reverse: bool, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.unbind() for tensor in tensors), strict=True))[:: -1 if reverse else 1]
