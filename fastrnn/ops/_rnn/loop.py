"""One layer as a loop of PyTorch's operations. It is the kernels' composite, and serves `reset` where they cannot."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .._runtime.checks import state_dtype
from .padding import Padding


def layer(
    cell: str,
    x: Tensor,
    state: Sequence[Tensor] | None,
    weights: Sequence[Sequence[Tensor]],
    batch_sizes: Tensor | None = None,
    order: Tensor | None = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Like `written.layer`, but on any device and dtype."""
    padding = Padding(x, state, len(weights), batch_sizes, order, reset, on_kernels=False)
    y, *final = padded(cell, padding.pad(x), state, weights, padding.cut, padding.valid)
    return padding.pack(y), tuple(final)


def padded(
    cell: str,
    x: Tensor,
    state: Sequence[Tensor] | None,
    weights: Sequence[Sequence[Tensor]],
    cut: Tensor | None,
    valid: Tensor | None,
) -> list[Tensor]:
    """y and the final state, for x and the flags as a Padding has them."""
    if state is None:
        state = zero_state(cell, x, x.shape[1], weights)
    sweeps = [_sweep(cell, x, [part[way] for part in state], own, cut, valid, way) for way, own in enumerate(weights)]
    y, *final = zip(*sweeps, strict=True)
    return [torch.cat(y, -1), *[torch.stack(parts) for parts in final]]


def zero_state(cell: str, like: Tensor, batch: int, weights: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    gates, width = weights[0][1].shape
    widths = (width, gates // 4) if cell == "lstm" else (width,)
    return tuple([like.new_zeros(len(weights), batch, size) for size in widths])


def _sweep(
    cell: str,
    x: Tensor,
    state: list[Tensor],
    weights: Sequence[Tensor],
    cut: Tensor | None,
    valid: Tensor | None,
    way: int,
) -> list[Tensor]:
    """One direction's y and final state. Products are in x's dtype, and all else has at least 32 bits."""
    w_ih, w_hh = weights[:2]
    b_ih, b_hh = (weights[2], weights[3]) if len(weights) >= 4 else (None, None)
    wide, ys = state_dtype(x.dtype), []
    state, steps = [part.to(wide) for part in state], list(enumerate(F.linear(x, w_ih, b_ih).to(wide).unbind()))
    for t, of_x in reversed(steps) if way else steps:
        if cut is not None:
            state = [torch.where(cut[t, :, way, None], 0, part) for part in state]
        new = _step(cell, of_x, F.linear(state[0].to(x.dtype), w_hh, b_hh).to(wide), state)
        if len(weights) % 2:
            new[0] = F.linear(new[0].to(x.dtype), weights[-1]).to(wide)
        ys.append(new[0])
        if valid is not None:
            new = [torch.where(valid[t, :, way, None], *pair) for pair in zip(new, state, strict=True)]
        state = new
    return [result.to(x.dtype) for result in (torch.stack(ys[::-1] if way else ys), *state)]


def _step(cell: str, of_x: Tensor, of_h: Tensor, state: list[Tensor]) -> list[Tensor]:
    if cell == "lstm":
        i, f, g, o = (of_x + of_h).chunk(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return [o.sigmoid() * c.tanh(), c]
    if cell == "gru":
        (r_of_x, z_of_x, n_of_x), (r_of_h, z_of_h, n_of_h) = of_x.chunk(3, -1), of_h.chunk(3, -1)
        r, z = (r_of_x + r_of_h).sigmoid(), (z_of_x + z_of_h).sigmoid()
        return [(1 - z) * (n_of_x + r * n_of_h).tanh() + z * state[0]]
    return [(of_x + of_h).tanh() if cell == "rnn_tanh" else (of_x + of_h).relu()]
