"""HGRU's recurrence in plain PyTorch, around any scan."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from .._runtime.checks import state_dtype

Scan = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "relu": F.relu,
    "elu": F.elu,
    "sigmoid": torch.sigmoid,
    "exp": torch.exp,
    "leak": partial(F.leaky_relu, negative_slope=0.01),
    "1+elu": lambda x: 1 + F.elu(x),
    "2+elu": lambda x: 2 + F.elu(x),
    "none": lambda x: x,
}


def scan_terms(u: Tensor, z: Tensor, lower_bound: Tensor | float, theta: Tensor | None) -> tuple[Tensor, Tensor]:
    """The scan's a = λ·exp(iθ) and x = (1 - λ)·c, in at least 32 bits. Without θ they are real."""
    wide = state_dtype(z.dtype)
    z = z.to(wide)
    if isinstance(lower_bound, Tensor):
        lower_bound = lower_bound.to(wide)
    forget, admit = torch.sigmoid(z), torch.sigmoid(-z)
    if isinstance(lower_bound, Tensor) or lower_bound != 0:
        forget, admit = lower_bound + (1 - lower_bound) * forget, (1 - lower_bound) * admit
    if theta is None:
        return forget, admit * u
    theta = theta.to(wide).flatten()
    rotation = torch.stack((theta.cos(), theta.sin()), -1)
    a, x = forget[..., None] * rotation, admit[..., None] * u.unflatten(-1, (-1, 2))
    return torch.view_as_complex(a.contiguous()), torch.view_as_complex(x.contiguous())


def features(h: Tensor, dtype: torch.dtype) -> Tensor:
    """concat(Re h, Im h), or a real h itself."""
    return torch.view_as_real(h).to(dtype).transpose(-1, -2).flatten(-2) if h.is_complex() else h.to(dtype)


def recurrence(
    u: Tensor, z: Tensor, lower_bound: Tensor | float, thetas: Sequence[Tensor | None], scan: Scan
) -> Tensor:
    """The norm's input. `thetas` has an entry for each direction: forward, then perhaps reverse."""
    a, x = scan_terms(u, z, lower_bound, thetas[0])
    h = scan(a, x, None, False)
    if len(thetas) == 2:
        if thetas[1] is not thetas[0]:
            a, x = scan_terms(u, z, lower_bound, thetas[1])
        h = h + scan(a, x, None, True)
    return features(h, z.dtype)
