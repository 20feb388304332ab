"""PolyNorm (Zhuo et al., "Polynomial Composition Activations", 2024), over the last axis.

r_p = (mean(x^2p) + eps)^(-1/2); z_p = x^p·r_p; y = weight[0]·z_3 + weight[1]·z_2 + weight[2]·z_1 + bias.
Backward: dx = Σ_p weight[3-p]·p·x^(p-1)·r_p·(dy - z_p·mean(dy·z_p)); dweight[3-p] = Σ dy·z_p; dbias = Σ dy.
"""

import math
from numbers import Real

import torch
from torch import Tensor

from .._runtime.autograd import differentiable
from .._runtime.backend import Backend, choose_backend, fallback, path
from .._runtime.checks import REAL, check_shape, check_tensors, state_dtype
from .._runtime.composite import why_composite
from .._runtime.memory import stored
from .reference import poly_norm_reference


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    """Returns weight[0]·z_3 + weight[1]·z_2 + weight[2]·z_1 + bias, where z_p is x^p over its RMS on the last axis.

    Powers and sums have at least 32 bits. The result has x's dtype, which the parameters need not share.
    """
    check_tensors(REAL, x=x, weight=weight, bias=bias)
    if x.ndim == 0:
        raise ValueError("x has no axes; expected shape [..., width]")
    check_shape("weight", weight, (3,), "the weights of x³, x² and x")
    check_shape("bias", bias, (1,), "one for all features")
    return _poly_norm(x, weight, bias, checked_eps(eps))[0]


def checked_eps(eps: float) -> float:
    if not isinstance(eps, (float, Real)):
        raise TypeError(f"eps must be a number, got {type(eps).__name__}")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}; expected a finite number of at least 0")
    return float(eps)


def backend(x: Tensor) -> Backend:
    return fallback(reason) if (reason := why_composite()) else choose_backend(x.device, x.dtype)


def _empty(like: Tensor) -> Tensor:
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def _allocate(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> list[Tensor]:
    """y, and r_1, r_2 and r_3 for each row."""
    return [_empty(x), x.new_empty((*x.shape[:-1], 3), dtype=state_dtype(x.dtype))]


def _forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> list[Tensor]:
    results = _allocate(x, weight, bias, eps)
    if x.numel():
        path(__name__, x, x.dtype).forward(stored(x), stored(weight), stored(bias), *results, eps)
    return results


def _backward(
    grads: list[Tensor], results: list[Tensor], x: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    gradients = [_empty(x), _empty(weight), _empty(bias)]
    if not x.numel():
        return [gradient.zero_() for gradient in gradients]
    path(__name__, x, x.dtype).backward(stored(x), stored(weight), results[0], stored(grads[0]), *gradients)
    return gradients


_poly_norm = differentiable(
    "poly_norm",
    "Tensor x, Tensor weight, Tensor bias, float eps",
    outputs=1,
    forward=_forward,
    backward=_backward,
    allocate=_allocate,
    keep=lambda tensors, results: (*tensors, results[1]),
    composite=lambda *args: [poly_norm_reference(*args)],
)
