"""The scan by doubling: after the round with shift s, each step holds the effect of the last 2s steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime.checks import state_dtype
from .._runtime.composite import is_fixed

_MOST_STEPS = 1 << 31  # Of a recording that leaves the length open


def scan(
    a: Tensor, x: Tensor, initial: Tensor | None, reverse: bool, times: Callable[[Tensor, Tensor], Tensor] = torch.mul
) -> Tensor:
    """`a` has x's axes and length. `times` serves complex numbers that are held as pairs."""
    dtype, steps = x.dtype, x.shape[0]
    a, x = a.to(state_dtype(dtype)), x.to(state_dtype(dtype))
    t = torch.arange(steps, device=x.device)
    done = (t.flip(0) if reverse else t).reshape(-1, *[1] * (x.ndim - 1))  # How many steps come before each
    if initial is not None:
        x = torch.where(done == 0, times(torch.where(done == 0, a, 0), initial) + x, x)
    shift, longest = 1, steps if is_fixed(steps) else _MOST_STEPS
    while shift < longest:
        has_more, earlier = done >= shift, torch.where(done.flatten() >= shift, t + (shift if reverse else -shift), t)
        # Steps that are finished take no part, since their products might overflow, and spoil the gradients.
        factor = torch.where(has_more, a, 0)
        x = x + times(factor, torch.where(has_more, x.index_select(0, earlier), 0))
        a, shift = times(factor, a.index_select(0, earlier)), 2 * shift
    return x.to(dtype)
