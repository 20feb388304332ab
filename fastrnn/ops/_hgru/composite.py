"""HGRU's operations in differentiable steps. Complex numbers are pairs on a last axis, since ONNX has none."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .._runtime.checks import state_dtype
from .._runtime.composite import why_composite
from .._scan import composite, linear_scan
from .reference import ACTIVATIONS


def recurrence(
    u: Tensor, z: Tensor, headroom: Tensor | None, theta: Tensor | None, reverse: bool, initial: Tensor | None = None
) -> list[Tensor]:
    """concat(Re h, Im h), in at least 32 bits. `initial` is such an h."""
    wide = state_dtype(z.dtype)
    u, z = u.to(wide), z.to(wide)
    forget, admit = z.sigmoid(), (-z).sigmoid()
    if headroom is not None:
        forget, admit = 1 - headroom + headroom * forget, headroom * admit
    if theta is None:
        return [linear_scan(forget, admit * u, initial, reverse)]
    theta = theta.to(wide).flatten()
    a = forget[..., None] * torch.stack((theta.cos(), theta.sin()), -1)
    x = admit[..., None] * torch.stack((u[..., 0::2], u[..., 1::2]), -1)
    first = None if initial is None else torch.stack(initial.chunk(2, -1), -1)
    if why_composite():
        h = composite.scan(a, x, first, reverse, _times)
    else:
        h = torch.view_as_real(
            linear_scan(_complex(a), _complex(x), first if first is None else _complex(first), reverse)
        )
    return [torch.cat(h.unbind(-1), -1)]


def mix(
    projected: Tensor,
    bias: Tensor,
    headroom: Tensor,
    theta: Tensor | None,
    theta_reverse: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor,
    act: str,
    causal: bool,
    eps: float,
) -> list[Tensor]:
    wide, width = state_dtype(projected.dtype), int(norm_weight.shape[0])
    u, z, gate = (projected.to(wide) + bias.to(wide)).split([width, int(headroom.shape[0]), width], -1)
    u = ACTIVATIONS[act](u)
    (h,) = recurrence(u, z, headroom, theta, False)
    if not causal:
        h = h + recurrence(u, z, headroom, theta_reverse, True)[0]
    normed = F.layer_norm(h, [width], norm_weight.to(wide), norm_bias.to(wide), eps)
    return [(normed * ACTIVATIONS[act](gate)).to(projected.dtype)]


def _times(a: Tensor, b: Tensor) -> Tensor:
    (a_real, a_imag), (b_real, b_imag) = a.unbind(-1), b.unbind(-1)
    return torch.stack((a_real * b_real - a_imag * b_imag, a_real * b_imag + a_imag * b_real), -1)


def _complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.contiguous())
