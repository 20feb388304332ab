"""h_t = a_t·h_{t-1} + x_t, one step at a time."""

import torch
from torch import Tensor

from .._runtime.checks import state_dtype


def scan_reference(a: Tensor, x: Tensor, initial_state: Tensor | None = None, reverse: bool = False) -> Tensor:
    dtype = torch.promote_types(a.dtype, x.dtype)
    a, x = (tensor.to(state_dtype(dtype)) for tensor in torch.broadcast_tensors(a, x))
    h = torch.zeros_like(x[0]) if initial_state is None else initial_state.to(x.dtype)
    steps = list(zip(a.unbind(), x.unbind(), strict=True))
    states = []
    for a_t, x_t in reversed(steps) if reverse else steps:
        h = a_t * h + x_t
        states.append(h)
    return torch.stack(states[::-1] if reverse else states).to(dtype)
