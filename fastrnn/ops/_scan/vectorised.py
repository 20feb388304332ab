"""The scan in PyTorch: about sqrt(T) chunks advance together, so Python takes O(sqrt(T)) steps."""

import math

import torch
from torch import Tensor

from .._checks import state_dtype

# From this many channels on, one step outweighs a Python call, and chunking only adds passes over memory.
_WIDE = 8192


def forward(a: Tensor, x: Tensor, initial: Tensor | None, reverse: bool) -> Tensor:
    wide = state_dtype(x.dtype)
    h = x.new_empty(x.shape, dtype=wide)
    _scan_into(h, a.to(wide), x.to(wide), h.new_zeros(x.shape[1:]) if initial is None else initial, reverse)
    return h.to(x.dtype)


def backward(a: Tensor, h: Tensor, dh: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    """da and dx for a zero initial state."""
    wide = state_dtype(h.dtype)
    earlier, later = (slice(1, None), slice(None, -1)) if reverse else (slice(None, -1), slice(1, None))
    first, last = (-1, 0) if reverse else (0, -1)
    da, delta = h.new_empty(h.shape, dtype=wide), h.new_empty(h.shape, dtype=wide)
    delta[last] = dh[last]
    _scan_into(delta[earlier], a[later].to(wide).conj_physical(), dh[earlier].to(wide), delta[last], not reverse)
    da[first] = 0
    torch.mul(delta[later], h[earlier].conj_physical(), out=da[later])
    return da.to(h.dtype), delta.to(h.dtype)


def _scan_into(h: Tensor, a: Tensor, x: Tensor, state: Tensor, reverse: bool) -> None:
    steps = len(x)
    span = math.isqrt(steps)
    if span < 4 or state.numel() >= _WIDE:
        _step_into(h, a, x, state, reverse)
        return
    spare = steps % span
    whole, rest = (slice(spare, None), slice(spare)) if reverse else (slice(steps - spare), slice(steps - spare, None))
    h_chunks, a_chunks, x_chunks = (t[whole].unflatten(0, (-1, span)).transpose(0, 1) for t in (h, a, x))

    decay, local = torch.ones_like(x_chunks[0]), torch.zeros_like(x_chunks[0])
    for t in _order(span, reverse):
        decay *= a_chunks[t]
        torch.addcmul(x_chunks[t], a_chunks[t], local, out=local)
    ends = torch.empty_like(local)
    last = _step_into(ends, decay, local, state, reverse)
    starts = torch.cat((ends[1:], state[None]) if reverse else (state[None], ends[:-1]))
    _step_into(h_chunks, a_chunks, x_chunks, starts, reverse)
    _step_into(h[rest], a[rest], x[rest], last, reverse)


def _step_into(h: Tensor, a: Tensor, x: Tensor, state: Tensor, reverse: bool) -> Tensor:
    for t in _order(len(x), reverse):
        state = torch.addcmul(x[t], a[t], state, out=h[t])
    return state


def _order(steps: int, reverse: bool) -> range:
    return range(steps)[:: -1 if reverse else 1]
