"""PolyNorm in PyTorch operations, a few rows at a time, so that its temporaries stay small."""

from collections.abc import Iterator

import torch
from torch import Tensor


def forward(x: Tensor, weight: Tensor, bias: Tensor, y: Tensor, r: Tensor, eps: float) -> None:
    weight, bias = weight.flip(0).to(r.dtype), bias.to(r.dtype)
    for x_rows, y_rows, r_rows in _in_blocks(x, y, r):
        x_1 = x_rows.to(r.dtype)
        x_2 = x_1 * x_1
        squares = torch.stack([x_2.sum(-1), x_2.square().sum(-1), (x_2 * x_1).square_().sum(-1)], -1)
        r_rows.copy_((squares / x.shape[-1] + eps).rsqrt())
        c_1, c_2, c_3 = (weight * r_rows).split(1, -1)
        y_rows.copy_((c_3 * x_1).add_(c_2).mul_(x_1).add_(c_1).mul_(x_1).add_(bias))


def backward(x: Tensor, weight: Tensor, r: Tensor, dy: Tensor, dx: Tensor, dweight: Tensor, dbias: Tensor) -> None:
    slopes = weight.flip(0).to(r.dtype) * torch.arange(1, 4, device=x.device)
    totals = []
    for x_rows, r_rows, dy_rows, dx_rows in _in_blocks(x, r, dy, dx):
        x_1, g = x_rows.to(r.dtype), dy_rows.to(r.dtype)
        term = g * x_1
        sums = torch.stack([g.sum(-1), term.sum(-1), term.mul_(x_1).sum(-1), term.mul_(x_1).sum(-1)], -1)
        sums[..., 1:] *= r_rows  # Σ dy, and Σ dy·z_p
        totals.append(sums.view(-1, 4).sum(0))
        c_1, c_2, c_3 = (slopes * r_rows).split(1, -1)
        k_1, k_2, k_3 = (sums[..., 1:] / x.shape[-1] * r_rows).split(1, -1)
        # dx = Σ_p c_p·x^(p-1)·(dy - k_p·x^p), by Horner's rule
        x_2 = x_1 * x_1
        total = (x_2 * x_1).mul_(-k_3).add_(g).mul_(c_3).mul_(x_1)
        total.addcmul_(x_2.mul_(-k_2).add_(g), c_2).mul_(x_1)
        dx_rows.copy_(total.addcmul_((x_1 * -k_1).add_(g), c_1))
    total = torch.stack(totals).sum(0)
    dweight.copy_(total[1:].flip(0))
    dbias.copy_(total[:1])


def _in_blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of the same rows of each tensor: what fits a CPU's cache, or enough to hide a GPU's launches."""
    x = tensors[0]
    limit = 1 << (17 if x.is_cpu else 24)
    if x.ndim == 1 or x.numel() <= limit:
        yield tensors
    elif step := limit // (x.numel() // len(x)):
        yield from zip(*(tensor.split(step) for tensor in tensors), strict=True)
    else:
        for slices in zip(*tensors, strict=True):
            yield from _in_blocks(*slices)
