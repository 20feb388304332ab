"""The loop h_t = a_t·h_{t-1} + x_t for references. It rounds as `scan_reference` does, and shares no code with it.

Its backward is written out, since autograd through 65,536 steps would take most of a verification's time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ._bundle import at_least_fp32


def stepwise_scan(a: Tensor, x: Tensor, initial_state: Tensor | None = None, reverse: bool = False) -> Tensor:
    """`a` has x's length, and broadcasts on the other axes."""
    if reverse:
        return stepwise_scan(a.flip(0), x.flip(0), initial_state).flip(0)
    dtype = torch.promote_types(a.dtype, x.dtype)
    a, x = a.to(at_least_fp32(dtype)), x.to(at_least_fp32(dtype))
    return _Steps.apply(a, x, torch.zeros_like(x[0]) if initial_state is None else initial_state).to(dtype)


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, x: Tensor, initial: Tensor) -> Tensor:
        h, before = x.clone(memory_format=torch.contiguous_format), initial
        for a_t, h_t in zip(a.unbind(), h.unbind(), strict=True):
            before = h_t.add_(a_t * before)
        ctx.save_for_backward(a, initial, h)
        return h

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        a, initial, h = ctx.saved_tensors
        dx, carried = dh.clone(memory_format=torch.contiguous_format), torch.zeros_like(initial)
        for a_t, dx_t in zip(a.conj().resolve_conj().unbind()[::-1], dx.unbind()[::-1], strict=True):
            carried = a_t * dx_t.add_(carried)
        before = torch.cat([initial[None], h[:-1]])
        return before.conj_physical_().mul_(dx).sum_to_size(a.shape), dx, carried


def checkpointed(function: Callable[..., Any], elements: int) -> Callable[..., Any]:
    """Where a reference's tensors have many `elements`. The first checkpoint takes a second to load."""
    return partial(checkpoint, function, use_reentrant=False) if elements > 2**24 else function
