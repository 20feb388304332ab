"""One direction of HGRU's recurrence in PyTorch. Its backward is written out, at about half of autograd's passes."""

import torch
from torch import Tensor

from .._runtime.checks import state_dtype
from .._scan.vectorised import positions, scan_into


def allocate(u: Tensor, z: Tensor, headroom: Tensor | None, theta: Tensor | None, reverse: bool) -> list[Tensor]:
    """concat(Re h, Im h), and h laid out as u, both in at least 32 bits."""
    return [u.new_empty(u.shape, dtype=state_dtype(z.dtype)) for _ in range(2)]


def forward(u: Tensor, z: Tensor, headroom: Tensor | None, theta: Tensor | None, reverse: bool) -> list[Tensor]:
    features, pairs = allocate(u, z, headroom, theta, reverse)
    c, h = _numbers(u, z), _numbers(pairs, z)
    _, _, forget, admit = _gates(z, headroom)
    torch.mul(c, admit, out=h)
    scan_into(h, _decay(forget, theta), h, h.new_zeros(h.shape[1:]), reverse)
    torch.cat((h,) if theta is None else (h.real, h.imag), -1, out=features)
    return [features, pairs]


def backward(
    grads: list[Tensor],
    results: list[Tensor],
    u: Tensor,
    z: Tensor,
    headroom: Tensor | None,
    theta: Tensor | None,
    reverse: bool,
) -> list[Tensor]:
    if not u.numel():
        return [tensor.new_zeros(tensor.shape) for tensor in (u, z, headroom, theta) if tensor is not None]
    first, earlier, later, last = positions(reverse)
    c, h = _numbers(u, z), _numbers(results[0], z)
    on, off, forget, admit = _gates(z, headroom)
    du = torch.empty_like(results[0])

    # conj(δ) follows the forward pass's own a, which saves conjugating a, h and c.
    adjoint = _numbers(du, z)
    if theta is None:
        adjoint.copy_(grads[0])
    else:
        real, imag = grads[0].chunk(2, -1)
        torch.complex(real, -imag, out=adjoint)
    scratch = _decay(forget, theta)
    scan_into(adjoint[earlier], scratch[later], adjoint[earlier], adjoint[last], not reverse)

    scratch[first] = 0
    torch.mul(adjoint[later], h[earlier], out=scratch[later])
    d_theta = []
    if theta is not None:
        scratch *= _rotation(theta, forget.dtype)
        d_theta = [(forget * scratch.imag).sum((0, 1)).neg_().reshape(theta.shape).to(theta.dtype)]
    d_forget = scratch.addcmul_(adjoint, c, value=-1).real
    d_headroom = [] if headroom is None else [(d_forget * off).sum_to_size(headroom.shape).neg_().contiguous()]
    adjoint.conj_physical_().mul_(admit)
    return [du.to(u.dtype), on.mul_(admit).mul_(d_forget).to(z.dtype).contiguous(), *d_headroom, *d_theta]


def _gates(z: Tensor, headroom: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """sigmoid(z), sigmoid(-z), λ and 1 - λ."""
    z = z.to(state_dtype(z.dtype))
    on, off = z.sigmoid(), z.neg().sigmoid_()
    return (
        (on, off, on, off) if headroom is None else (on, off, torch.addcmul(1 - headroom, headroom, on), headroom * off)
    )


def _decay(forget: Tensor, theta: Tensor | None) -> Tensor:
    if theta is None:
        return forget.clone()
    rotation = _rotation(theta, forget.dtype)
    return forget.to(rotation.dtype).mul_(rotation)


def _rotation(theta: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.exp(1j * theta.to(dtype))


def _numbers(pairs: Tensor, z: Tensor) -> Tensor:
    """Complex numbers if `pairs` is twice as wide as z."""
    pairs = pairs.to(state_dtype(z.dtype)).contiguous()
    return pairs if pairs.shape == z.shape else torch.view_as_complex(pairs.unflatten(-1, (-1, 2)))
