"""y = weight[0]·z_3 + weight[1]·z_2 + weight[2]·z_1 + bias, with z_p = x^p·(mean(x^2p) + eps)^(-1/2)."""

import torch
from torch import Tensor

from .._runtime.checks import state_dtype


def poly_norm_reference(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    dtype = x.dtype
    x, weight, bias = (tensor.to(state_dtype(dtype)) for tensor in (x, weight, bias))
    z_1, z_2, z_3 = (power * torch.rsqrt(power.square().mean(-1, keepdim=True) + eps) for power in (x, x**2, x**3))
    return (weight[0] * z_3 + weight[1] * z_2 + weight[2] * z_1 + bias).to(dtype)
